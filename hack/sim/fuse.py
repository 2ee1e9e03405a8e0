"""Just enough of the FUSE protocol for a flat directory of files that act like sysfs attributes."""

import ctypes
import errno
import itertools
import os
import stat
import struct
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hack.sim.errors import SimError

_LOOKUP, _GETATTR, _SETATTR, _OPEN, _WRITE, _STATFS, _RELEASE = 1, 3, 4, 14, 16, 17, 18
_INIT, _OPENDIR, _READDIR, _RELEASEDIR = 26, 27, 28, 29
# Forget, interrupt and batch forget take no reply. Ignoring an interrupt keeps even a killed writer waiting.
_UNANSWERED = (2, 36, 42)
_REQUEST = struct.Struct("=IIQQ16x")  # length, operation, id, node
_WRITE_HEADER_SIZE = 40
_ROOT, _PAGE, _DIRECT_IO, _MNT_DETACH = 1, 4096, 1, 2
_NAME_BITS = 20

_libc = ctypes.CDLL(None, use_errno=True)

Store = Callable[[str, bytes], None]


def mount(directory: Path) -> int:
    """Returns the connection. When it closes, the kernel fails every waiting write."""
    try:
        connection = os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        raise SimError(f"writes to sysfs need root and /dev/fuse: {error.strerror}") from None
    directory.mkdir(exist_ok=True)
    options = f"fd={connection},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
    if _libc.mount(b"gpu-sim", os.fsencode(directory), b"fuse", ctypes.c_ulong(0), options.encode()):
        raise SimError(f"cannot mount {directory}: {os.strerror(ctypes.get_errno())}")
    return connection


def unmount(directory: Path) -> None:
    """The directory goes too, or a write through a link would make a plain file there."""
    _libc.umount2(os.fsencode(directory), _MNT_DETACH)
    with suppress(FileNotFoundError):
        directory.rmdir()


def _attributes(node: int) -> bytes:
    mode = stat.S_IFDIR | 0o755 if node == _ROOT else stat.S_IFREG | 0o200
    return struct.pack("=6Q10I", node, _PAGE, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, _PAGE, 0)


class Server:
    """Every name exists. `store` gets each write in a thread of its own, and fails it by an OSError."""

    def __init__(self, connection: int, store: Store) -> None:
        self._connection, self._store = connection, store
        self._names: list[str] = []
        self._lookups = itertools.count(1)

    def run(self) -> None:
        while True:
            try:
                request = os.read(self._connection, 16 * _PAGE)
            except OSError as error:
                if error.errno == errno.ENODEV:  # unmounted
                    return
                raise
            _, operation, number, node = _REQUEST.unpack_from(request)
            body = request[_REQUEST.size :]
            if operation == _WRITE:
                arguments = (number, self._names[node % (1 << _NAME_BITS)], body[_WRITE_HEADER_SIZE:])
                threading.Thread(target=self._write, args=arguments, daemon=True).start()
            elif operation not in _UNANSWERED:
                self._reply(number, self._answer(operation, node, body))

    def _answer(self, operation: int, node: int, body: bytes) -> bytes | int:
        if operation == _INIT:
            return struct.pack("=4I2HI", 7, 22, 0, 0, 0, 0, _PAGE)
        if operation == _LOOKUP:
            new = self._new_node(os.fsdecode(body.rstrip(b"\0")))
            return struct.pack("=Q32x", new) + _attributes(new)
        if operation in (_GETATTR, _SETATTR):  # truncating means nothing, as in sysfs
            return bytes(16) + _attributes(node)
        if operation in (_OPEN, _OPENDIR):
            return struct.pack("=QI4x", 0, _DIRECT_IO if operation == _OPEN else 0)
        if operation in (_RELEASE, _RELEASEDIR, _READDIR):
            return b""
        return bytes(80) if operation == _STATFS else errno.ENOSYS

    def _new_node(self, name: str) -> int:
        """FUSE lets one writer at a time into an inode, and sysfs does not. So each look-up gets its own."""
        if name not in self._names:
            self._names.append(name)
        return next(self._lookups) << _NAME_BITS | self._names.index(name)

    def _write(self, number: int, name: str, data: bytes) -> None:
        try:
            self._store(name, data)
        except Exception as error:
            deliberate = error.errno if isinstance(error, OSError) and error.filename is None else None
            if not deliberate:
                traceback.print_exc()
            self._reply(number, deliberate or errno.EIO)
        else:
            self._reply(number, struct.pack("=I4x", len(data)))

    def _reply(self, number: int, answer: bytes | int) -> None:
        error, body = (answer, b"") if isinstance(answer, int) else (0, answer)
        with suppress(FileNotFoundError):  # the kernel has dropped the request
            os.write(self._connection, struct.pack("=IiQ", 16 + len(body), -error, number) + body)
