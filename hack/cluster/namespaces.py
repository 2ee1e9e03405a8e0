"""The namespaces that are the lab's node: made, entered and ended as one.

They live as long as their first process, an idle `sleep`. Killing it ends every process, mount and
network device inside, however far a start had come.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from hack.cluster import cgroups, layout, linux
from hack.cluster.errors import LabError

_INIT = layout.STATE / "init.json"
_CGROUPS = layout.STATE / "cgroups.json"
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80
_NOT_UP = "the lab is not up; start it with `hack/lab up`"

Action = Callable[[], object]


class _Init(NamedTuple):
    pid: int
    birth: str


def _recorded_init() -> _Init | None:
    try:
        return _Init(*json.loads(_INIT.read_text()))
    except (FileNotFoundError, ValueError):
        return None


def _recorded_cgroups() -> list[Path]:
    try:
        return [Path(path) for path in json.loads(_CGROUPS.read_text())]
    except (FileNotFoundError, ValueError):
        return []


def _living_init() -> _Init | None:
    init = _recorded_init()
    return init if init and linux.birth(init.pid) == init.birth else None


def first_pid() -> int:
    """As the caller sees it."""
    if is_inside():
        return 1
    if init := _living_init():
        return init.pid
    raise LabError(_NOT_UP)


def is_inside() -> bool:
    init = _recorded_init()
    return init is not None and linux.birth(1) == init.birth


def exist() -> bool:
    return is_inside() or _living_init() is not None


def require() -> None:
    if not exist():
        raise LabError(_NOT_UP)


def create(name: str, furnish: Action) -> int:
    """`furnish` runs as the first process of the new namespaces. Returns an exit status."""
    subtrees = cgroups.choose(name)
    _CGROUPS.write_text(json.dumps([str(subtree) for subtree in subtrees]))
    cgroups.create(subtrees)

    def become_init() -> None:
        # /proc is still the host's, so this is the id that the host knows.
        pid = int(os.readlink("/proc/self"))
        _INIT.write_text(json.dumps([pid, linux.birth(pid)]))
        os.setsid()
        furnish()
        os.chdir("/")
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(null, descriptor)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps orphans for us
        os.write(ready_to_write, b".")
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.execvpe("sleep", ["sleep", "infinity"], {"PATH": layout.SYSTEM_PATH})

    def launch() -> None:
        cgroups.join(subtrees)  # these become the roots of the cgroup namespace
        linux.unshare("cgroup")
        cgroups.join(subtree / cgroups.SERVICES for subtree in subtrees)
        linux.unshare("pid", "ipc", "uts", "net", "mnt")
        if os.fork() == 0:
            _finish(become_init)

    ready, ready_to_write = os.pipe()
    status = in_child(launch)
    os.close(ready_to_write)
    with open(ready, "rb") as pipe:
        return status or (0 if pipe.read() else 1)


def inside(action: Action, starts_services: bool = False) -> int:
    """Runs the action on the node, in a child process. Returns its exit status."""
    if is_inside():
        if starts_services:
            cgroups.join(each.mount_point / cgroups.SERVICES for each in cgroups.hierarchies())
        return in_child(action)
    init = _living_init()
    if init is None:
        raise LabError(_NOT_UP)
    handles = {kind: os.open(f"/proc/{init.pid}/ns/{kind}", os.O_RDONLY) for kind in linux.NAMESPACES}
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)

    def enter_and_act() -> None:
        if starts_services:
            cgroups.join(subtree / cgroups.SERVICES for subtree in _recorded_cgroups())
        for kind in linux.NAMESPACES.keys() - {"pid"}:
            linux.setns(handles[kind])
        action()

    linux.setns(handles["pid"])  # takes effect in children only
    try:
        return in_child(enter_and_act)
    finally:
        linux.setns(own_pids)
        for descriptor in (own_pids, *handles.values()):
            os.close(descriptor)


def destroy() -> None:
    if init := _living_init():
        with contextlib.suppress(ProcessLookupError):
            os.kill(init.pid, signal.SIGKILL)
        deadline = time.monotonic() + 60
        while _living_init():  # it is the last in its namespace to end
            if time.monotonic() > deadline:
                raise LabError(f"the lab's first process, {init.pid}, does not end")
            time.sleep(0.02)
    cgroups.destroy(_recorded_cgroups())


def in_child(action: Action) -> int:
    """Forks, passes signals on, and returns the exit status as a shell would give it."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def act() -> None:
        linux.die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        action()

    child = os.fork()
    if child == 0:
        _finish(act)
    try:
        while True:
            received = signal.sigwaitinfo(awaited)
            if received.si_signo == signal.SIGCHLD:
                ended, status = os.waitpid(child, os.WNOHANG)
                if ended:
                    code = os.waitstatus_to_exitcode(status)
                    return code if code >= 0 else 128 - code
            elif received.si_code != _SI_KERNEL:  # a terminal's signals reach the child by themselves
                os.kill(child, received.si_signo)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _finish(action: Action) -> NoReturn:
    """The whole life of a forked child, which must never return into its parent's code."""
    status = 1
    try:
        action()
        sys.stdout.flush()
        status = 0
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
    except (KeyboardInterrupt, BrokenPipeError):
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)
