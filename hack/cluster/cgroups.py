"""The lab's own subtree in each cgroup hierarchy, on v1, hybrid and v2 hosts."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hack.cluster.errors import LabError

ROOT = Path("/sys/fs/cgroup")
# Where the lab's own programs run: in v2 a cgroup with processes cannot give controllers to its children.
SERVICES = "services"
CONTAINERS = "k8s.io"  # containerd's choice when the kubelet names no parent


class Hierarchy(NamedTuple):
    mount_point: Path
    controllers: str  # as in /proc/self/cgroup; empty for v2
    current: Path  # this process's cgroup


def is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def hierarchies() -> list[Hierarchy]:
    mounts = []
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        root, mount_point = line.split()[3:5]
        kind, *_, options = line.partition(" - ")[2].split()
        if kind in ("cgroup", "cgroup2") and Path(mount_point).is_relative_to(ROOT):
            mounts.append(({""} if kind == "cgroup2" else set(options.split(",")), root, Path(mount_point)))
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for offered, root, at in mounts:
            if set(controllers.split(",")) <= offered:
                below = Path(path).relative_to(root) if Path(path).is_relative_to(root) else Path()
                found.append(Hierarchy(at, controllers, at / below))
                break
    return found


def choose(name: str) -> list[Path]:
    """Below the caller's cgroups, whose limits then hold; in v2 at the top, to be given controllers."""
    if not is_v2():
        return [hierarchy.current / name for hierarchy in hierarchies()]
    if missing := {"cpu", "memory", "pids"} - set((ROOT / "cgroup.subtree_control").read_text().split()):
        raise LabError(f"{ROOT}/cgroup.subtree_control lacks {' '.join(sorted(missing))}, which pods need")
    return [ROOT / name]


def create(subtrees: Iterable[Path]) -> None:
    for subtree in subtrees:
        for group in (subtree, subtree / SERVICES):
            group.mkdir(exist_ok=True)
            for setting in ("cpuset.cpus", "cpuset.mems"):  # a new v1 cpuset is empty and admits nobody
                if not is_v2() and (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())


def join(groups: Iterable[Path]) -> None:
    for group in groups:
        (group / "cgroup.procs").write_text("0")


def members(subtree: Path) -> set[int]:
    pids: set[int] = set()
    for group, _, _ in os.walk(subtree):
        with contextlib.suppress(OSError):  # removed meanwhile
            pids.update(map(int, Path(group, "cgroup.procs").read_text().split()))
    return pids - {0}  # v2 lists a process of another PID namespace as 0


def kill(subtrees: Iterable[Path]) -> None:
    for pid in {pid for subtree in subtrees for pid in members(subtree)}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def destroy(subtrees: Iterable[Path]) -> None:
    """Kills what runs in these cgroups and removes them."""
    deadline = time.monotonic() + 30
    for subtree in subtrees:
        while subtree.exists():
            kill([subtree])
            try:
                for group, _, _ in os.walk(subtree, topdown=False):
                    os.rmdir(group)
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.ENOENT) or time.monotonic() > deadline:
                    raise LabError(f"cannot remove the cgroup {error.filename}: {error.strerror}") from None
                time.sleep(0.02)
