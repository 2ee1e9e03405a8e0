"""MetaX cards: the module's files, libmxsml (c/mxsml.c) and the controls of both."""

import ctypes
import fcntl
import functools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char, c_int32, c_uint32
from pathlib import Path
from typing import Any

from hack.sim import build, files, processes
from hack.sim.errors import SimError
from hack.sim.rules import Held
from hack.sim.state import State

# The kernel deals no major between 255 and 383, so these open no real device.
CHARACTER_MAJORS = {"mxcd": 380, "sgpu": 381}
LIBRARY = "opt/mxdriver/lib/libmxsml.so"
MEMORY_MIB = 65536
DRIVER = "3.10.33"
SCHEDULING = ("best-effort", "fixed-share", "burst-share")
_VIRTUALIZATION = ("none", "pf", "vf")
_MAX_CARDS = 32


def _numbers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_uint32) for name in names.split()]


class _Sgpu(ctypes.Structure):
    _fields_ = (*_numbers("exists minor compute memory"), ("alias", c_char * 32))


class _User(ctypes.Structure):
    _fields_ = (("pid", c_uint32), ("sgpu", c_int32))


class _Board(ctypes.Structure):
    _fields_ = (
        ("pci", c_char * 16),
        ("uuid", c_char * 48),
        *_numbers("memory quota_memory has_sgpu virtualization enabled scheduling"),
        ("sgpus", _Sgpu * 16),
        ("users", _User * 128),
    )


class _Node(ctypes.Structure):
    _fields_ = (("driver", c_char * 32), *_numbers("sgpu_major count"), ("boards", _Board * _MAX_CARDS))


@functools.cache
def _compiled() -> Path:
    """Beside the other artefacts, but only once a host has such a card."""
    library = build.artefacts() / "libmxsml.so"
    if not library.exists():
        draft = library.with_name(f"libmxsml.{os.getpid()}")
        build._compile(draft, *build._SHARED, "-fvisibility=hidden", "mxsml.c", "files.c", "-ldl")
        draft.replace(library)
    return library


def _own(root: Path) -> Path:
    return root / ".sim/metax"


def _read(root: Path) -> _Node:
    try:
        return _Node.from_buffer_copy((_own(root) / "state").read_bytes())
    except FileNotFoundError:
        return _Node()


def _slot(node: _Node, pci: str) -> int:
    for slot in range(node.count):
        if node.boards[slot].pci.decode() == pci:
            return slot
    raise SimError(f"{pci} is no MetaX card")


@contextmanager
def _change(root: Path, pci: str) -> Iterator[_Board]:
    slot = _slot(_read(root), pci)
    with (_own(root) / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        node = _read(root)
        yield node.boards[slot]
        files.write(_own(root) / "state", bytes(node))


def install(root: Path, addresses: list[str]) -> None:
    """The functions at these addresses are on the metax driver already."""
    if not addresses:
        return
    if len(addresses) > _MAX_CARDS:
        raise SimError(f"a host has at most {_MAX_CARDS} MetaX cards")
    node = _Node(DRIVER.encode(), CHARACTER_MAJORS["sgpu"], len(addresses))
    for slot, pci in enumerate(addresses):
        name = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'metax {pci}')}"
        node.boards[slot] = _Board(pci.encode(), name.encode(), MEMORY_MIB, MEMORY_MIB, has_sgpu=1)
    for name, content in (("lock", b""), ("harm", b""), ("state", bytes(node))):
        files.write(_own(root) / name, content)
    files.write(root / LIBRARY, _compiled().read_bytes(), 0o755)
    _show_module(root)


def _show_module(root: Path) -> None:
    files.write(root / "sys/module/metax/version", f"{DRIVER}\n")
    files.write(root / "sys/class/mxcd/mxcd/dev", f"{CHARACTER_MAJORS['mxcd']}:0\n")
    files.make_node(root / "dev/mxcd", CHARACTER_MAJORS["mxcd"], 0)


def reboot(root: Path) -> None:
    """Ends every process and instance, and turns sGPU mode off."""
    addresses = [card["pci"] for card in report(root)["cards"]]
    for pci in addresses:
        with _change(root, pci) as board:
            processes.hide(root, *(user.pid for user in board.users))
            empty = _Board()
            board.users, board.sgpus, board.enabled, board.scheduling = empty.users, empty.sgpus, 0, 0
        files.remove(root / "sys/bus/pci/devices" / pci / "sgpu")
    if addresses:
        files.remove(*root.glob("dev/sgpu*"), root / "sys/class/mxcd")
        _show_module(root)


def report(root: Path) -> dict[str, Any]:
    node = _read(root)
    cards = [
        {
            "pci": board.pci.decode(),
            "sgpuEnabled": bool(board.enabled),
            "sgpus": [
                {
                    "id": number,
                    "minor": sgpu.minor,
                    "alias": sgpu.alias.decode(errors="replace"),
                    "compute": sgpu.compute,
                    "memoryMiB": sgpu.memory,
                }
                for number, sgpu in enumerate(board.sgpus)
                if sgpu.exists
            ],
        }
        for board in node.boards[: node.count]
    ]
    return {"cards": cards, "harm": (_own(root) / "harm").read_text().splitlines() if cards else []}


def scheduling(root: Path, pci: str) -> str:
    node = _read(root)
    return SCHEDULING[int(node.boards[_slot(node, pci)].scheduling)]


def set_platform(
    root: Path, pci: str, *, has_sgpu: bool = True, sriov: str = "none", quota_mib: int = MEMORY_MIB
) -> None:
    """`sriov` is none, pf or vf. `quota_mib` is what all of the card's instances may add up to."""
    with _change(root, pci) as board:
        board.has_sgpu, board.quota_memory = has_sgpu, quota_mib
        board.virtualization = _VIRTUALIZATION.index(sriov)


def enable(root: Path, pci: str, scheduling: str = "best-effort") -> None:
    with _change(root, pci) as board:
        if any(user.pid for user in board.users):
            raise SimError(f"a process runs on {pci}")
        board.enabled, board.scheduling = 1, SCHEDULING.index(scheduling)


def make_quota(root: Path, pci: str, compute: int, memory_mib: int, alias: str | None = None) -> int:
    """As another program would, on a card in sGPU mode. Returns its id."""
    made = c_uint32()
    create = ctypes.CDLL(str(_compiled())).sim_create
    if create(os.fsencode(root), _slot(_read(root), pci), memory_mib, compute, ctypes.byref(made)):
        raise SimError(f"{pci} is not in sGPU mode, or cannot take {compute}% and {memory_mib} MiB")
    if alias is not None:
        with _change(root, pci) as board:
            board.sgpus[made.value].alias = alias.encode()
    return made.value


def start_process(root: Path, pci: str, sgpu: int | None = None) -> int:
    """On the instance with that id, or on the whole card. Returns its pid."""
    pid = processes.new_pid(State(root))
    with _change(root, pci) as board:
        ids = [number for number, made in enumerate(board.sgpus) if made.exists] if board.enabled else [None]
        if sgpu not in ids:
            raise SimError(f"{pci} has no {'whole card in sGPU mode' if sgpu is None else f'sGPU {sgpu}'}")
        user = next((user for user in board.users if not user.pid), None)
        if user is None:
            raise SimError(f"a card has at most {len(board.users)} processes")
        user.pid, user.sgpu = pid, -1 if sgpu is None else sgpu
        processes.show(root, pid, "python", root / "dev/mxcd")
    return pid


def end_process(root: Path, pci: str, pid: int) -> None:
    with _change(root, pci) as board:
        user = next((user for user in board.users if user.pid == pid), None)
        if user is None:
            raise SimError(f"no process {pid} runs on {pci}")
        user.pid = 0
        processes.hide(root, pid)


def _rule(root: Path, kind: str, call: str) -> Path:
    if f"\nAPI int {call}(" not in (build.SOURCES / "mxsml.c").read_text() or not call.startswith("mxSml"):
        raise SimError(f"the simulated libmxsml has no call {call!r} that can fail")
    return _own(root) / f"{kind}.{call}"


def fail(root: Path, call: str, code: int = 1, times: int = 1) -> None:
    """The next calls of that name, on any card, return `code` and do nothing."""
    files.write(_rule(root, "fail", call), bytes([code]) * times)


@contextmanager
def hold(root: Path, call: str) -> Iterator[Held]:
    """Calls of that name wait, before they take effect, until the block ends."""
    path = _rule(root, "hold", call)
    draft = path.with_name(f"new.{path.name}")
    with draft.open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        draft.rename(path)
        try:
            yield Held(call, path)
        finally:
            path.unlink()
            fcntl.flock(gate, fcntl.LOCK_UN)
