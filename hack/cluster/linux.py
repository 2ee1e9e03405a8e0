"""System calls that Python 3.11 lacks, and facts about processes."""

import ctypes
import os
import re
import signal
from pathlib import Path

from hack.cluster.errors import LabError

NAMESPACES = {
    "pid": 0x20000000,
    "cgroup": 0x02000000,
    "ipc": 0x08000000,
    "uts": 0x04000000,
    "net": 0x40000000,
    "mnt": 0x00020000,
}
MS_BIND, MS_REC, MS_PRIVATE, MS_SHARED = 0x1000, 0x4000, 0x40000, 0x100000
_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, action: str) -> None:
    if result:
        raise LabError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")


def unshare(*kinds: str) -> None:
    _check(_libc.unshare(sum(NAMESPACES[kind] for kind in kinds)), "create namespaces")


def setns(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "enter a namespace")


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _libc.mount(
        os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode()
    )
    _check(result, f"mount {source} on {target}")


def detach(target: str | Path) -> bool:
    return bool(_libc.umount2(os.fsencode(target), _MNT_DETACH) == 0)


def mount_points(source: str | None = None) -> list[Path]:
    rows = [line.split(" ") for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    escaped = [row[4] for row in rows if source in (None, row[-2])]
    return [Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), path)) for path in escaped]


def die_with_parent() -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)), "ask for a parent-death signal")


def _stat(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat from the state on; None once the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # A main thread shows as a zombie while other threads still hold the process's files and sockets.
    return None if fields[0] in "ZX" and int(fields[17]) <= 1 else fields


def birth(pid: int) -> str | None:
    """Tells a living process from any later one with the same id."""
    fields = _stat(pid)
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{fields[19]}" if fields else None


def parent(pid: int) -> int | None:
    fields = _stat(pid)
    return int(fields[1]) if fields else None


def has_pending(pid: int, number: int) -> bool:
    try:
        pending = re.search(r"^ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    except (FileNotFoundError, ProcessLookupError):
        return False
    return bool(pending and int(pending[1], 16) >> (number - 1) & 1)


def hangs_in_write(pid: int) -> bool:
    """Whether it waits for the simulated kernel, from which not even SIGKILL frees it."""
    try:
        return Path(f"/proc/{pid}/wchan").read_text().startswith(("request_wait_answer", "fuse_"))
    except (FileNotFoundError, ProcessLookupError):
        return False


def session_members(session: int) -> list[int]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if (fields := _stat(pid)) and int(fields[3]) == session]
