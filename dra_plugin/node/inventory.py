"""The node's cards and their latest readings. Each has a polling thread, so a slow one delays no other."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from dra_plugin import metrics
from dra_plugin.model.faults import Fault
from dra_plugin.model.refusal import Refusal
from dra_plugin.model.withdrawals import Withdrawal
from dra_plugin.node.card_records import CardRecords
from dra_plugin.node.health import HealthLog
from dra_plugin.node.locks import Locks
from dra_plugin.node.withdrawals import Withdrawals
from dra_plugin.threads import Deadline, Loops
from partition.cards import Card, PciDevice, Placement
from partition.discovery import Bus
from partition.errors import HardwareError, Hung, Interrupted, NoDriver, Unreachable
from partition.host import Host
from partition.vendor import Vendor
from partition.vfio.functions import is_vfio
from partition.vfio.passthrough import Passthrough

log = logging.getLogger(__name__)

_REST_AFTER_HANG_S = 60.0  # each hang costs a worker, and holds the card's lock for a whole deadline
_STATES = ("ready", "passthrough", "unhealthy", "no_driver", "unreachable", "withdrawn")


@dataclass
class Slot:
    """One card on the bus. Written under the card's lock; readable at any time."""

    pci: PciDevice
    vendor: Vendor
    card: Card | None = None  # the last good reading
    problem: HardwareError | None = None
    faults: tuple[Fault, ...] = ()
    blockers: tuple[int, ...] = ()  # the processes that stopped its last change, while they live
    withdrawal: Withdrawal | None = None
    is_let_go: bool = False  # withdrawn and unheld, so closed; `card` is as it was last read
    tried: threading.Event = field(default_factory=threading.Event)
    wake: threading.Event = field(default_factory=threading.Event)  # to be read again at once

    @property
    def state(self) -> str:
        if self.is_let_go and not self.faults:
            return "withdrawn"
        if isinstance(self.problem, NoDriver):
            return "no_driver"
        if self.faults:
            return "unhealthy"
        if self.problem or not self.card:
            return "unreachable"
        return "passthrough" if self.card.passed_through else "ready"

    def faults_on(self, placement: Placement) -> list[Fault]:
        return [fault for fault in self.faults if self.card and fault.affects(self.card, placement)]


class Inventory:
    def __init__(
        self,
        host: Host,
        vendors: Sequence[Vendor],
        records: CardRecords,
        health: HealthLog,
        passthrough: Passthrough,
        changed: Callable[[], None],
        withdrawals: Withdrawals,
    ) -> None:
        self.locks = Locks("card")
        self._bus = Bus(host)
        self._is_running = host.is_running
        self._vendors = vendors
        self._records = records
        self._health = health
        self._passthrough = passthrough
        self._changed = changed
        self._withdrawals = withdrawals
        self._slots: dict[str, Slot] = {}
        for state in _STATES:
            metrics.CARDS.labels(state).set_function(self._counter(state))

    def slot(self, address: str) -> Slot | None:
        return self._slots.get(address)

    def slots(self) -> list[Slot]:
        return list(self._slots.values())

    def cards(self) -> dict[str, Card]:
        return {slot.pci.address: card for slot in self.slots() if (card := slot.card)}

    def start(self, loops: Loops, interval: float) -> None:
        """Scan the bus now, then follow it and its cards."""
        wake = threading.Event()

        def scan() -> None:
            for slot in self._scan():
                self._start_polling(slot, loops, interval)

        def follow() -> None:
            while not loops.stopping.is_set():
                wake.wait(interval)
                wake.clear()
                scan()

        def wake_at_stop() -> None:
            loops.stopping.wait()
            self._read_all_soon()

        self._bus.watch(wake.set)
        for vendor in self._vendors:
            vendor.watch(self._read_all_soon)
        loops.start("stop", wake_at_stop)
        scan()
        if not self._slots:
            log.info("No GPU found on this node; nothing is published until one appears")
        loops.start("bus", follow)

    def read(self, slot: Slot) -> Card:
        """A fresh reading, unless the card has been let go of. The caller holds the card's lock."""
        if slot.is_let_go and self._may_let_go(slot):
            return self._recall(slot)
        try:
            try:
                card = self._examine(slot)
            except Interrupted:  # says nothing about this card
                card = self._examine(slot)
        except HardwareError as error:
            if str(error) != str(slot.problem):
                log.warning("Card %s is not offered: %s", slot.pci.address, error)
                slot.problem = error
                self._changed()
            raise
        else:
            return self.note(slot, card)
        finally:
            if slot.is_let_go:  # only now, so that no offer opens on an old reading
                slot.is_let_go = False
                self._changed()

    def note(self, slot: Slot, card: Card) -> Card:
        """Take a new reading as the card's state, with what its record adds."""
        card = replace(card, mode_fixed=card.mode_fixed or self._records.get(card).mode_fixed)
        if slot.problem or not slot.card or slot.card.driver_version != card.driver_version:
            self._records.doubt_time_slice(card)
            log.info("Card %s is ready: %s, driver %s", card.address, card.product_name, card.driver_version)
        # A quota's processes are no part of its identity.
        if slot.problem or card != slot.card or card.pids_on(card.whole) != slot.card.pids_on(card.whole):
            slot.card, slot.problem = card, None
            self._changed()
        return card

    def note_blockers(self, slot: Slot, pids: tuple[int, ...]) -> None:
        if pids != slot.blockers:
            slot.blockers = pids
            self._changed()

    def withdrawal(self, slot: Slot) -> Withdrawal | None:
        """As it is now. The card's poll is woken to act on a change."""
        withdrawal = self._withdrawals.of(slot.vendor.name, slot.pci.address)
        if withdrawal != slot.withdrawal:
            slot.withdrawal = withdrawal
            slot.wake.set()
            self._changed()
        return withdrawal

    def _may_let_go(self, slot: Slot) -> bool:
        return self.withdrawal(slot) is not None and not self._withdrawals.is_held(slot.pci.address)

    def _poll(self, slot: Slot) -> None:
        if slot.tried.is_set() and not slot.is_let_go and self._may_let_go(slot):
            with slot.vendor.let_go():
                slot.is_let_go = True
            log.info("Card %s is closed, and is not read while it is withdrawn", slot.pci.address)
            self._changed()
        self.read(slot)

    def _recall(self, slot: Slot) -> Card:
        if self._look_at_bus(slot).driver is None and slot.card:
            self._health.note_no_driver(slot.card)
        if slot.problem or not slot.card:
            raise Unreachable(f"card {slot.pci.address} is not read while it is withdrawn")
        return slot.card

    def _look_at_bus(self, slot: Slot) -> PciDevice:
        if slot.pci.on_bus:
            slot.pci = replace(slot.pci, driver=self._bus.driver(slot.pci.address))
        return slot.pci

    def _examine(self, slot: Slot) -> Card:
        address, pci = slot.pci.address, self._look_at_bus(slot)
        if (blockers := tuple(filter(self._is_running, slot.blockers))) != slot.blockers:
            self.note_blockers(slot, blockers)
        record = self._records.of_this_boot(address)
        remembered = record.description if record and (record.is_away or record.condition.faults) else None
        if record and remembered and not slot.card:
            slot.card, slot.faults = remembered, record.condition.faults
        self._passthrough.check_not_stuck(address)
        if record and remembered and record.is_away and pci.driver != record.earlier_drivers.get(address):
            return replace(remembered, pci=pci, passed_through=True)
        if is_vfio(pci.driver):
            return slot.vendor.describe_unseen(pci)
        if slot.card and pci.driver is None:
            self._health.note_no_driver(slot.card)

        aside = bool(slot.card and slot.faults and self._health.awaits_reset(slot.card, slot.faults))
        card, health = slot.vendor.examine(pci, aside)
        if (known := card or slot.card) and (faults := self._health.note(known, health)) != slot.faults:
            slot.faults = faults
            self._changed()
        if card is None:
            raise health.error or Unreachable(f"card {address} gave no reading")
        return card

    def _read_all_soon(self) -> None:
        for slot in self.slots():
            slot.wake.set()

    def _scan(self) -> list[Slot]:
        """Bring the slots in line with the bus, and return the new ones."""
        slots = {}
        for device, vendor in self._bus.cards(self._vendors):
            slot = self._slots.get(device.address)
            if slot is None or slot.vendor is not vendor or replace(slot.pci, driver=device.driver) != device:
                slot = Slot(device, vendor)
            elif slot.pci.driver != device.driver:
                slot.wake.set()
            slots[device.address] = slot
        before, self._slots = self._slots, slots
        for address in before.keys() - slots.keys():
            log.warning("Card %s has left the PCI bus", address)
            self._changed()
        return [slot for address, slot in slots.items() if before.get(address) is not slot]

    def _start_polling(self, slot: Slot, loops: Loops, interval: float) -> None:
        address = slot.pci.address

        def poll() -> None:
            while self.slot(address) is slot and not loops.stopping.is_set():
                try:
                    with self.locks.hold([address], Deadline(interval)):
                        self._poll(slot)
                except (HardwareError, Refusal):
                    pass  # noted in the slot; or the card is being worked on, which reads it too
                if not slot.tried.is_set():
                    slot.tried.set()
                    self._changed()
                if isinstance(slot.problem, Hung):
                    loops.stopping.wait(_REST_AFTER_HANG_S)
                else:
                    slot.wake.wait(interval)
                slot.wake.clear()

        loops.start(f"card {address}", poll)

    def _counter(self, state: str) -> Callable[[], float]:
        return lambda: sum(slot.state == state for slot in self.slots())
