"""Gives a claim its devices: check the rules, record the intent, converge the cards, write the spec."""

import logging
from dataclasses import dataclass, replace

from dra_plugin.model.claims import still_holds
from dra_plugin.model.names import placement_named
from dra_plugin.model.refusal import Reason, Refusal, quoted
from dra_plugin.model.rules import Conflict, Entry, first_conflict
from dra_plugin.node.inventory import Slot
from dra_plugin.node.parts import Parts
from dra_plugin.node.records import ClaimRecord
from dra_plugin.node.release import release
from dra_plugin.threads import Deadline, in_parallel
from partition.cards import Card, Placement
from partition.converge import check_available
from partition.errors import HardwareError
from partition.vendor import Edits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stake:
    """What a claim has of one card."""

    slot: Slot
    card: Card
    placements: set[Placement]


def prepare(parts: Parts, record: ClaimRecord, pinned: bool, deadline: Deadline) -> ClaimRecord:
    """The caller holds the claim's lock. Returns the record that stands."""
    earlier = parts.ledger.get(record.uid)
    if earlier and (earlier.leaving or _allocation(earlier) != _allocation(record)):
        # A claim keeps its UID when it is allocated again.
        with parts.inventory.locks.hold(earlier.cards, deadline):
            release(parts, earlier, pinned, deadline)
    elif earlier and parts.is_running(earlier):
        # Its pods may be running: their processes are not foreign, and a failure undoes nothing.
        with parts.inventory.locks.hold(earlier.cards, deadline):
            stakes = _read(parts, earlier)
            _provide(parts, earlier, stakes, _driver_edits(stakes), pinned, deadline)
        return earlier

    while True:
        revision = parts.ledger.revision
        with parts.inventory.locks.hold(record.cards, deadline):
            stakes = _read(parts, record)
            conflict = _conflict(parts, record, stakes)
            if conflict is None:
                _prepare_new(parts, record, stakes, pinned, deadline)
                return record
        _wait_out(parts, conflict, revision, deadline)


def _read(parts: Parts, record: ClaimRecord) -> list[_Stake]:
    def read(address: str) -> _Stake:
        holdings = [holding for holding in record.holdings if holding.card == address]
        slot = parts.inventory.slot(address)
        if slot is None:
            device = quoted(holdings[0].device)
            raise Refusal(Reason.UNKNOWN_DEVICE, f"this node has no card {address} for device {device}")
        card = parts.inventory.read(slot)
        placements = set()
        for holding in holdings:
            placement = placement_named(card, holding.device)
            if placement is None:
                device = quoted(holding.device)
                raise Refusal(Reason.UNKNOWN_DEVICE, f"the {card.product_name} has no device {device}")
            if not holding.admin:
                placements.add(placement)
        return _Stake(slot, card, placements)

    return in_parallel(read, record.cards)


def _conflict(parts: Parts, record: ClaimRecord, stakes: list[_Stake]) -> Conflict | None:
    prepared = [entry for entry in parts.ledger.entries() if entry.uid != record.uid]
    new = [Entry(record.uid, holding) for holding in record.holdings]
    return next(filter(None, (first_conflict(stake.card, prepared, new) for stake in stakes)), None)


def _wait_out(parts: Parts, conflict: Conflict, revision: int, deadline: Deadline) -> None:
    """Wait for a predecessor that is on its way out; refuse at once for one that is staying.

    A force-deleted pod's claim is deallocated, and its successor bound, before it is unprepared.
    """
    for winner in conflict.winners:
        if winner.uid == conflict.loser.uid:
            raise conflict.refusal()
        other = parts.ledger.get(winner.uid)
        if other and not other.leaving:
            claim = parts.cluster.claim(other.ref, deadline)
            if still_holds(other.ref, claim, parts.pool, [winner.holding]):
                log.warning("%s is held by claim %s", winner.holding.device, other.ref)
                raise conflict.refusal()
    if not deadline.left or not parts.ledger.wait_for_change(revision, deadline.left):
        raise Refusal(
            Reason.DEVICE_CONFLICT,
            f"{conflict.loser.holding.device} is still being released by an earlier claim; "
            "the kubelet will try again",
        )


def _prepare_new(
    parts: Parts, record: ClaimRecord, stakes: list[_Stake], pinned: bool, deadline: Deadline
) -> None:
    for stake in stakes:
        goal = parts.hardware.goal(stake.card, pinned)
        for placement in stake.placements:
            check_available(stake.card, placement, goal)
    drivers = _driver_edits(stakes)  # first, so that no card is changed for a claim that lacks them
    parts.ledger.put(record)
    try:
        _provide(parts, record, stakes, drivers, pinned, deadline)
    except (HardwareError, OSError):
        _undo(parts, record, pinned, deadline)
        raise


def _driver_edits(stakes: list[_Stake]) -> list[Edits]:
    return [vendor.driver_edits() for vendor in dict.fromkeys(stake.slot.vendor for stake in stakes)]


def _provide(
    parts: Parts,
    record: ClaimRecord,
    stakes: list[_Stake],
    drivers: list[Edits],
    pinned: bool,
    deadline: Deadline,
) -> None:
    def provide(stake: _Stake) -> _Stake:
        if not stake.placements:  # an observer changes nothing
            return stake
        outcome = parts.hardware.converge(stake.slot, stake.card, stake.placements, pinned, deadline)
        for placement in stake.placements & outcome.failures.keys():
            raise outcome.failures[placement]
        return replace(stake, card=outcome.card)

    done = in_parallel(provide, stakes)
    parts.specs.write(
        record, {stake.card.address: (stake.slot.vendor, stake.card) for stake in done}, drivers
    )
    parts.ledger.mark_complete(record.uid)


def _undo(parts: Parts, record: ClaimRecord, pinned: bool, deadline: Deadline) -> None:
    try:
        release(parts, record, pinned, deadline)
    except (Refusal, OSError) as error:
        log.warning("The failed prepare of claim %s is not undone yet: %s", record.ref, error)


def _allocation(record: ClaimRecord) -> list[tuple[str, str, bool]]:
    return [(holding.request, holding.device, holding.admin) for holding in record.holdings]
