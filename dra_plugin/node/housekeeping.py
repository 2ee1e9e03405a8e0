"""Mends what no call from the kubelet will: unfinished releases, orphaned records and stale CDI specs."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from dra_plugin.model.claims import still_holds
from dra_plugin.model.names import placement_named
from dra_plugin.model.refusal import Refusal
from dra_plugin.node.parts import Parts
from dra_plugin.node.records import ClaimRecord
from dra_plugin.node.release import release
from dra_plugin.threads import Deadline
from partition.errors import HardwareError, Unreachable

log = logging.getLogger(__name__)

_PATIENCE_S = 2.0  # whatever is busy is tried again in the next round
_RESTORE_EVERY_S = 60.0  # on Ampere each attempt is a reset


class Housekeeping:
    def __init__(self, parts: Parts, grace_s: float, now: Callable[[], float] = time.monotonic) -> None:
        self._parts = parts
        self._grace_s = grace_s
        self._now = now
        self._orphaned_since: dict[ClaimRecord, float] = {}
        self._next_check: dict[ClaimRecord, float] = {}
        self._next_restore: dict[str, float] = {}
        self._specs_written_for: dict[ClaimRecord, object] = {}
        self._complaints: set[str] = set()

    def run_once(self) -> None:
        records = self._parts.ledger.records()
        for notes in (self._orphaned_since, self._next_check, self._specs_written_for):
            for gone in notes.keys() - set(records):
                del notes[gone]
        complaints: set[str] = set()

        @contextlib.contextmanager
        def tolerating(what: str) -> Iterator[None]:
            try:
                yield
            except (Refusal, HardwareError, OSError) as error:
                complaints.add(f"Could not {what} yet: {error}")

        drivers: dict[object, object] = {}
        for record in records:
            if not record.leaving and record.boot_id == self._parts.hardware.boot_id:
                with tolerating(f"refresh the CDI spec of claim {record.ref}"):
                    self._refresh_spec(record, drivers)
        for record in records:
            with tolerating(f"check on or release claim {record.ref}"):
                self._release_if_due(record)
        for slot in self._parts.inventory.slots():
            with tolerating(f"restore the mode of card {slot.pci.address}"):
                self._restore(slot.pci.address)

        for complaint in sorted(complaints - self._complaints):
            log.warning("%s", complaint)
        self._complaints = complaints

    def _refresh_spec(self, record: ClaimRecord, drivers: dict[object, object]) -> None:
        """A container that restarts reads its spec again, and paths and numbers change with the driver."""
        parts = self._parts
        slots = [parts.inventory.slot(address) for address in record.cards]
        with parts.claim_locks.hold([record.uid], Deadline(_PATIENCE_S)):
            cards = {s.pci.address: (s.vendor, s.card) for s in slots if s and s.card and not s.problem}
            if parts.ledger.get(record.uid) != record or len(cards) != len(slots):
                return
            for vendor, _ in cards.values():
                if vendor not in drivers:
                    drivers[vendor] = vendor.driver_edits()
            inputs = [(drivers[vendor], card) for vendor, card in cards.values()]
            if self._specs_written_for.get(record) != inputs:
                try:
                    parts.specs.write(record, cards)
                except HardwareError:
                    # Its partition is gone, and the old numbers may come to open someone else's.
                    parts.specs.remove(record.uid)
                    raise
                self._specs_written_for[record] = inputs

    def _release_if_due(self, record: ClaimRecord) -> None:
        parts, now = self._parts, self._now()
        rebooted = record.boot_id != parts.hardware.boot_id
        if not record.leaving and now < self._next_check.setdefault(
            record, now + self._grace_s / 2 * (not rebooted)
        ):
            return
        deadline = Deadline(_PATIENCE_S)
        with parts.claim_locks.hold([record.uid], deadline):
            if parts.ledger.get(record.uid) != record:
                return
            if not record.leaving:
                claim = parts.cluster.claim(record.ref, deadline)
                self._next_check[record] = now + self._grace_s / 2
                if still_holds(record.ref, claim, parts.pool, record.holdings):
                    self._orphaned_since.pop(record, None)
                    return
                # The kubelet gets time to stop the pod, unless a reboot already has.
                if not rebooted and now < self._orphaned_since.setdefault(record, now) + self._grace_s:
                    return
            pinned = parts.cluster.terms(deadline).policy.pinned
            with parts.inventory.locks.hold(record.cards, deadline):
                if record.leaving and self._card_is_silent(record):
                    return
                if not record.leaving:
                    if not rebooted and self._is_in_use(record):
                        return
                    log.warning("Claim %s is gone and was never unprepared; releasing it", record.ref)
                release(parts, record, pinned, deadline)

    def _card_is_silent(self, record: ClaimRecord) -> bool:
        """Whether asking would only wait for a deadline. The card's own poll finds out when it is back."""
        slots = (self._parts.inventory.slot(address) for address in record.cards)
        return all(s and s.pci.driver and isinstance(s.problem, Unreachable) for s in slots)

    def _is_in_use(self, record: ClaimRecord) -> bool:
        for holding in record.holdings:
            slot = self._parts.inventory.slot(holding.card)
            if slot and not slot.problem and not holding.admin:
                card = self._parts.inventory.read(slot)
                if card.pids_on(placement_named(card, holding.device) or card.whole):
                    return True
        return False

    def _restore(self, address: str) -> None:
        parts, now = self._parts, self._now()
        slot = parts.inventory.slot(address)
        if not slot or not slot.card or slot.problem or slot.card.instances:
            return
        if now < self._next_restore.get(address, now) or not parts.hardware.owes_restore(slot.card):
            return
        deadline = Deadline(_PATIENCE_S)
        pinned = parts.cluster.terms(deadline).policy.pinned
        with parts.inventory.locks.hold([address], deadline):
            self._next_restore[address] = now + _RESTORE_EVERY_S
            parts.hardware.converge(slot, parts.inventory.read(slot), set(), pinned, deadline)
