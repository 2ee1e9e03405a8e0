"""The nvidia module taking a card and letting go of it."""

from pathlib import Path

from hack.sim import cards, files, health, kernel, mps, processes, sysfs
from hack.sim.state import Card, Host, State

DRIVER = "nvidia"
_SESSION = 3  # MARK_SESSION in c/marks.h


def attach(root: Path, state: State, host: Host, slot: int, *, returning: bool = False) -> None:
    """`host` is the locked record."""
    with state.change_card(slot) as card:
        card.bound = 1
        health.reset(card)
        if returning:
            card.minor, card.spare_minor = card.spare_minor, card.minor
    host.counter += 1
    host.binding[slot] = host.counter
    host.leaving[slot] = 0
    sysfs.add_drm(root / "sys", host, card)
    kernel.create_card_nodes(root, host, card)
    sysfs.set_driver(root / "sys", card.pci.decode(), DRIVER)


def detach(root: Path, state: State, slot: int) -> None:
    """Whatever still runs on the card ends."""
    with state.change_host() as host:
        host.binding[slot] = 0
    with state.change_card(slot) as card:
        processes.hide(root, card.monitor, *cards.end_processes(card))
        cards.unbind(state, card)
    sysfs.remove_drm(root / "sys", card.pci.decode())
    kernel.remove_card_nodes(root, host, card)
    driver = root / "proc/driver/nvidia"
    files.remove(driver / "gpus" / card.pci.decode(), driver / f"capabilities/gpu{card.minor}")


def holders(root: Path, state: State, card: Card) -> list[str]:
    """What keeps the card's usage count above zero."""
    found = {
        "a process": any(process.pid for process in card.processes) or any(card.openers),
        "a monitor": card.monitor,
        "persistence mode": card.legacy_persistence,
        "nvidia-persistenced": card.persistenced == processes.HOLDS,
        "an MPS server": mps.count(state, card.slot, mps.SERVER),
        "nvidia_drm": sysfs.has_modeset(root / "sys"),
        "an NVML session": state.has_client(card.slot),
    }
    return [name for name, holds in found.items() if holds and card.bound]


def module_clients(root: Path, state: State) -> list[str]:
    """Who has the driver open. A real process is named by its pid in its own namespace."""
    generation = state.host().generation
    found = {f"an NVML session ({mark.pid})" for mark in state.marks(0, _SESSION) if mark.tag == generation}
    pids = {processes.PERSISTENCED_PID}
    for card in state.cards():
        pids |= {card.monitor, *card.openers, *(process.pid for process in card.processes)}
        if mps.count(state, card.slot, mps.DAEMON):
            found.add(f"an MPS daemon on {card.pci.decode()}")
    found |= {f"{name} ({pid})" for pid in pids if (name := processes.name_of(root, pid))}
    return sorted(found)
