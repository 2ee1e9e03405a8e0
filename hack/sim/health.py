"""A card's events, and the counters that tell of its health."""

import time
from pathlib import Path

from hack.sim.state import NO_ID, Card, Event

XID_FELL_OFF_THE_BUS = 79
_DOUBLE_BIT_ECC, _XID = 0x2, 0x8
_RESET, _REBOOT = 1, 2
# From NVIDIA's Xid catalog.
_ACTIONS = {
    **dict.fromkeys((46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158), _RESET),
    **dict.fromkeys((XID_FELL_OFF_THE_BUS, 151), _REBOOT),
}
_UNCORRECTABLE = (48, 94, 95)
_DAY_MILLISECONDS = 24 * 3600 * 1000


def age(card: Card) -> None:
    """Adds a day's energy, so that the counter reads lower after a reset however slowly a test runs."""
    card.up_since -= _DAY_MILLISECONDS


def _add_event(card: Card, event: Event) -> None:
    card.events[card.event_count % len(card.events)] = event
    card.event_count += 1
    age(card)


def raise_xid(root: Path, card: Card, xid: int, gi: int = NO_ID) -> None:
    where = card.pci.decode().rpartition(".")[0] + ("" if gi == NO_ID else f" GPU-I:{gi:02d}")
    with (root / "dev/kmsg").open("a") as kernel_log:
        kernel_log.write(f"4,{card.event_count},0,-;NVRM: Xid (PCI:{where}): {xid}, pid=1, name=trainer\n")
    _add_event(card, Event(_XID, xid, gi))
    if xid in _UNCORRECTABLE:
        _count_memory_error(card)
    if gi == NO_ID:
        card.recovery_action = max(card.recovery_action, _ACTIONS.get(xid, 0))


def raise_ecc(card: Card) -> None:
    _add_event(card, Event(_DOUBLE_BIT_ECC, 0, NO_ID))
    _count_memory_error(card)


def _count_memory_error(card: Card) -> None:
    card.ecc_volatile += 1
    card.ecc_aggregate += 1


def reset(card: Card) -> None:
    card.lost = card.recovery_action = card.ecc_volatile = 0
    card.first_event = card.event_count
    card.up_since = time.time_ns() // 1_000_000
