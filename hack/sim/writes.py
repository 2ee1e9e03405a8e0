"""Serves the writes to sysfs that move a function between drivers. They can fail and they can hang.

The attributes are links into a FUSE mount, whose names are "probe", "override:<address>",
"bind:<driver>" and "unbind:<driver>".
"""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hack.sim import bus, fuse, sysfs
from hack.sim.errors import SimError
from hack.sim.rules import Held
from hack.sim.state import State

_POLL_SECONDS = 0.01


def _failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _gate(root: Path, kind: str, address: str) -> Path:
    return State(root).directory / f"hold-{kind}-{address}"


@contextmanager
def hold(root: Path, kind: str, address: str) -> Iterator[Held]:
    if kind not in ("unbind", "probe"):
        raise SimError(f"the writes that can be held are unbind and probe, not {kind!r}")
    path = _gate(root, kind, address)
    draft = path.with_name(f"{path.name}.new")
    with draft.open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        draft.replace(path)
        try:
            yield Held(f"{kind} on {address}", path)
        finally:
            path.unlink(missing_ok=True)
            fcntl.flock(gate, fcntl.LOCK_UN)


class _Attributes:
    def __init__(self, root: Path) -> None:
        self._root = root
        # As in the kernel, a write that hangs blocks every other write about the same function.
        self._device_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def store(self, name: str, data: bytes) -> None:
        kind, _, subject = name.partition(":")
        text = data.decode(errors="replace")
        address = subject if kind == "override" else text.removesuffix("\n")
        with bus.locked(self._root) as pci:
            if not pci.has(address):
                raise _failure(errno.ENODEV)
        if kind != "override":
            State(self._root).append("writes", f"{kind} {address}")
        with self._device_locks[address]:
            if kind == "override":
                self._override(address, text.partition("\n")[0])
            elif kind == "unbind":
                self._unbind(address, subject)
            else:
                self._probe(address, subject if kind == "bind" else None)

    def _override(self, address: str, driver: str) -> None:
        with bus.locked(self._root) as pci:
            pci.facts.overrides.pop(address, None)
            if driver:
                pci.facts.overrides[address] = driver

    def _unbind(self, address: str, driver: str) -> None:
        with bus.locked(self._root) as pci:
            if pci.driver_of(address) != driver:
                raise _failure(errno.ENODEV)
            pci.begin_unbind(address)
        self._wait_if_held("unbind", address)
        while True:
            with bus.locked(self._root) as pci:
                if not pci.has(address) or pci.driver_of(address):  # a reboot or the like has overtaken us
                    return
                if not pci.holders(address):
                    pci.release(address)
                    return
            time.sleep(_POLL_SECONDS)

    def _probe(self, address: str, driver: str | None) -> None:
        """Only `bind`, which names its driver, tells of a failure."""
        self._wait_if_held("probe", address)
        with bus.locked(self._root) as pci:
            if not pci.has(address) or (driver and pci.match(address) != driver):
                raise _failure(errno.ENODEV)
            if driver and pci.driver_of(address):
                raise _failure(errno.EBUSY)
            pci.probe(address)
            bound = pci.driver_of(address)
        if driver and not bound:
            raise _failure(errno.EINVAL)

    def _wait_if_held(self, kind: str, address: str) -> None:
        with suppress(FileNotFoundError), _gate(self._root, kind, address).open("r+b", buffering=0) as gate:
            gate.write(b".")
            fcntl.flock(gate, fcntl.LOCK_SH)


def mount_point(root: Path) -> Path:
    return root / "sys" / sysfs.WRITES_DIR


def command(root: Path, *options: str) -> list[str]:
    """Starts the server. Whoever kills it calls `clean_up`."""
    code = (
        "import sys; sys.path.insert(0, sys.argv[1]); from hack.sim.writes import main; main(*sys.argv[2:])"
    )
    return [sys.executable, "-I", "-c", code, str(Path(__file__).parents[2]), str(root), *options]


def clean_up(root: Path) -> None:
    fuse.unmount(mount_point(root))


@contextmanager
def served(root: Path) -> Iterator[None]:
    """In a process of its own, so that a writer in this one can never hold up its server."""
    if mount_point(root).is_mount():
        raise SimError(f"the writes to {root}/sys are already being served")
    with subprocess.Popen(command(root, "--tied"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            if not (server.stdout and server.stdout.read(1)):
                raise SimError("the simulated kernel did not start; it needs root and /dev/fuse")
            yield
        finally:
            try:
                with bus.locked(root):  # not halfway through a change
                    server.kill()
            finally:
                server.kill()
                server.wait()
                clean_up(root)


def main(directory: str, *options: str) -> None:
    root = Path(directory)
    State(root).host()  # loads the C code before any writer waits for it
    server = fuse.Server(fuse.mount(mount_point(root)), _Attributes(root).store)
    if "--tied" not in options:
        server.run()
        return
    threading.Thread(target=server.run, daemon=True).start()
    os.write(1, b".")
    os.read(0, 1)  # ends when the parent dies
    clean_up(root)
    os._exit(0)
