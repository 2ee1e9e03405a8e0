"""Becomes a control daemon, in a mount namespace of its own. Run as a program, with its plan in JSON.

The daemon gets a fresh /dev. Its /dev/shm must be the one that its clients mount, and a container's
/dev lacks the nodes of a driver or a partition that came after the container.
"""

import json
import os
import stat
import sys
from typing import Any

from partition import linux

_MEMORY_MAJOR = 1
_MEMORY_MINORS = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}


def _furnish(plan: dict[str, Any]) -> None:
    linux.unshare_mounts()
    # Not private: a driver container's unmount must still reach us.
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.SLAVE)
    linux.mount(plan["mark"], "/dev", "tmpfs", linux.NOSUID, "mode=755,size=1m")
    plain = [(f"/dev/{name}", _MEMORY_MAJOR, minor) for name, minor in _MEMORY_MINORS.items()]
    for path, major, minor in (*plain, *plan["nodes"]):
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(major, minor))
    os.symlink("/proc/self/fd", "/dev/fd")
    # Tenants write in these, and the daemon is root.
    guarded = linux.NOSUID | linux.NODEV | linux.NOEXEC | linux.NOSYMFOLLOW
    for target, source in plan["binds"].items():
        os.makedirs(target, 0o755, exist_ok=True)
        linux.mount(source, target, flags=linux.BIND)
        linux.mount("none", target, flags=linux.BIND | linux.REMOUNT | guarded)


def main() -> None:
    plan = json.loads(sys.argv[1])
    os.umask(0)  # clients of any uid must be able to open the daemon's sockets
    try:
        _furnish(plan)
        os.chdir("/")
        os.execve(plan["command"][0], plan["command"], plan["environment"])
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
