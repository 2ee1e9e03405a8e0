"""The calls of libmxsml that the plugin makes. Only the worker loads it."""

import ctypes
import errno
import functools
import os
import threading
from ctypes import byref, c_char, c_int, c_long, c_uint, c_ulong
from typing import Any

from partition.errors import HardwareError, InUse, NoDriver

_NOT_SUPPORTED, _TOO_SMALL, _BUSY = 3, 10, 23
_WITH_ERRNO = (4, 5, 12)  # reading sysfs, writing it, an ioctl
_DRIVER_VERSION = 1
_USUAL_SGPU_COUNT = 16  # libraries that cannot be asked
_PROCESS_LIST_SIZES = (32, 512, 4096)
_SLACK = ("slack", c_char * 256)  # the structures have no version, and a later library may fill more
_loading = threading.Lock()


class NotSupported(HardwareError):
    pass


def _numbers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_uint) for name in names.split()]


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        *_numbers("index type"),
        ("address", c_char * 32),
        *_numbers("gpu_id node_id"),
        ("uuid", c_char * 96),
        *_numbers("brand virtualization"),
        ("name", c_char * 32),
        _SLACK,
    )


class SgpuInfo(ctypes.Structure):
    _fields_ = (
        *_numbers("parent id memory_mib software_priority percent minor device_priority"),
        ("uuid", c_char * 96),
        _SLACK,
    )


class MemoryInfo(ctypes.Structure):
    _fields_ = (("visible", c_long * 2), ("total_kib", c_long), ("rest", c_long * 3), _SLACK)


class AvailableQuota(ctypes.Structure):
    _fields_ = (*_numbers("total_mib free_mib free_percent"), _SLACK)


# These come in arrays, so their sizes are exact.
class _Use(ctypes.Structure):
    _fields_ = (("address", c_char * 32), ("gpu_id", c_uint), ("bytes", c_ulong))


class _UseV3(ctypes.Structure):
    _fields_ = (*_Use._fields_, ("die", c_uint), ("sgpu", c_int))


class _Process(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("name", c_char * 64), ("count", c_uint), ("uses", _Use * 64))


class _ProcessV3(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("name", c_char * 64), ("count", c_uint), ("uses", _UseV3 * 64))


def text(raw: bytes) -> str:
    return raw.decode(errors="replace").strip()


@functools.cache
def _load(path: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(path, use_errno=True)
        library.mxSmlGetErrorString.restype = ctypes.c_char_p
        code = library.mxSmlInit()
    except (OSError, AttributeError) as error:
        raise NoDriver(f"cannot load MetaX's library: {error}") from None
    if code:
        raise NoDriver(f"MetaX's library does not start: {_describe(library, code)}")
    return library


def _describe(library: ctypes.CDLL, code: int) -> str:
    return f"{text(library.mxSmlGetErrorString(code) or b'error')} (code {code})"


class Device:
    """One card. Its index is the library's own, so it is found by address."""

    def __init__(self, library: str, address: str) -> None:
        with _loading:
            self._library = _load(library)
        self.address = address
        for index in range(self._library.mxSmlGetDeviceCount()):
            self._index, self.info = index, DeviceInfo()
            # Another card's failure must not hide this one.
            failed = self._library.mxSmlGetDeviceInfo(index, byref(self.info))
            if not failed and text(self.info.address).lower() == address:
                return
        raise NoDriver(f"MetaX's library does not list card {address}")

    def call(self, name: str, *args: object) -> None:
        self._check(name, self._try(name, *args))

    def number(self, name: str, *args: object) -> int:
        """For calls whose last argument receives one."""
        value = c_uint()
        self.call(name, *args, byref(value))
        return value.value

    def fill(self, name: str, structure: ctypes.Structure, *args: object) -> Any:
        self.call(name, *args, byref(structure))
        return structure

    def string(self, name: str, *args: object) -> str:
        buffer = ctypes.create_string_buffer(256)
        self.call(name, *args, buffer, byref(c_uint(len(buffer) - 1)))
        return text(buffer.value)

    def driver_version(self) -> str:
        return self.string("mxSmlGetDeviceVersion", _DRIVER_VERSION)

    def max_sgpus(self) -> int:
        ask = getattr(self._library, "mxSmlGetMaxSgpuCount", None)
        return (ask and ask()) or _USUAL_SGPU_COUNT

    def processes(self) -> list[tuple[int, int | None]]:
        """Each pid with the id of its sGPU, or None where the library does not tell."""
        name = "mxSmlGetSingleGpuProcess_v3"
        entry: type[ctypes.Structure] = _ProcessV3
        if not hasattr(self._library, name):
            name, entry = "mxSmlGetSingleGpuProcess", _Process
        for size in _PROCESS_LIST_SIZES:  # a full list may have been cut
            found, count = (entry * size)(), c_uint(size)
            code = self._try(name, byref(count), found)
            if code != _TOO_SMALL:
                self._check(name, code)
                if count.value < size:
                    return [(p.pid, sgpu) for p in found[: count.value] for sgpu in self._sgpus_of(p)]
        raise HardwareError(f"card {self.address} has {_PROCESS_LIST_SIZES[-1]} processes or more")

    def _sgpus_of(self, process: Any) -> list[int | None]:
        uses = (use for use in process.uses[: process.count] if text(use.address).lower() == self.address)
        known: list[int | None] = [use.sgpu for use in uses if getattr(use, "sgpu", -1) >= 0]
        return known or [None]

    def _try(self, name: str, *args: object) -> int:
        function = getattr(self._library, name, None)
        ctypes.set_errno(0)
        return int(function(self._index, *args)) if function else _NOT_SUPPORTED

    def _check(self, name: str, code: int) -> None:
        if not code:
            return
        cause = ctypes.get_errno() if code in _WITH_ERRNO else 0
        message = f"{name} failed on card {self.address}: {_describe(self._library, code)}"
        if cause:
            message += f": {os.strerror(cause)}"
        if code == _BUSY or cause == errno.EBUSY:
            raise InUse(message)
        raise (NotSupported if code == _NOT_SUPPORTED else HardwareError)(message)
