"""The system calls that Python 3.11 lacks."""

import ctypes
import os

NOSUID, NODEV, NOEXEC, REMOUNT = 0x2, 0x4, 0x8, 0x20
NOSYMFOLLOW = 0x100  # ignored before Linux 5.10
BIND, RECURSIVE, SLAVE = 0x1000, 0x4000, 0x80000
_CLONE_NEWNS = 0x20000
_DETACH, _NOFOLLOW = 0x2, 0x8

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), f"cannot mount on {target}")


def detach(target: str) -> None:
    """Unmounts even what is in use; the memory is freed when the last user lets go."""
    _check(_libc.umount2(os.fsencode(target), _DETACH | _NOFOLLOW), f"cannot unmount {target}")


def unshare_mounts() -> None:
    _check(_libc.unshare(_CLONE_NEWNS), "cannot make a mount namespace")


def _check(result: int, failure: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, f"{failure}: {os.strerror(number)}")
