"""The node's cards and their latest readings. Each has a polling thread, so a slow one delays no other."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from dra_plugin import metrics
from dra_plugin.model.refusal import Refusal
from dra_plugin.node.card_records import CardRecords
from dra_plugin.node.locks import Locks
from dra_plugin.threads import Deadline, Loops
from partition.cards import Card, PciDevice
from partition.discovery import Bus
from partition.errors import HardwareError, Hung, Interrupted, NoDriver
from partition.vendor import Vendor

log = logging.getLogger(__name__)

_REST_AFTER_HANG_S = 60.0  # each hang costs a worker, and holds the card's lock for a whole deadline


@dataclass
class Slot:
    """One card on the bus. Written under the card's lock; readable at any time."""

    pci: PciDevice
    vendor: Vendor
    card: Card | None = None  # the last good reading
    problem: HardwareError | None = None
    tried: threading.Event = field(default_factory=threading.Event)

    @property
    def state(self) -> str:
        if isinstance(self.problem, NoDriver):
            return "no_driver"
        return "ready" if self.card and not self.problem else "unreachable"


class Inventory:
    def __init__(
        self, bus: Bus, vendors: Sequence[Vendor], records: CardRecords, changed: Callable[[], None]
    ) -> None:
        self.locks = Locks("card")
        self._bus = bus
        self._vendors = vendors
        self._records = records
        self._changed = changed
        self._slots: dict[str, Slot] = {}
        for state in ("ready", "no_driver", "unreachable"):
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

        self._bus.watch(wake.set)
        scan()
        if not self._slots:
            log.info("No GPU found on this node; nothing is published until one appears")
        loops.start("bus", follow)

    def read(self, slot: Slot) -> Card:
        """A fresh reading. The caller holds the card's lock."""
        try:
            try:
                card = slot.vendor.read(slot.pci)
            except Interrupted:  # says nothing about this card
                card = slot.vendor.read(slot.pci)
        except HardwareError as error:
            if str(error) != str(slot.problem):
                log.warning("Card %s is not offered: %s", slot.pci.address, error)
                slot.problem = error
                self._changed()
            raise
        return self.note(slot, card)

    def note(self, slot: Slot, card: Card) -> Card:
        """Take a new reading as the card's state, with what its record adds."""
        card = replace(card, mode_fixed=card.mode_fixed or self._records.get(card).mode_fixed)
        if slot.problem or not slot.card or slot.card.driver_version != card.driver_version:
            self._records.doubt_time_slice(card)
            log.info("Card %s is ready: %s, driver %s", card.address, card.product_name, card.driver_version)
        if slot.problem or card != slot.card:
            slot.card, slot.problem = card, None
            self._changed()
        return card

    def _scan(self) -> list[Slot]:
        """Bring the slots in line with the bus, and return the new ones."""
        slots = {}
        for device in self._bus.scan():
            if vendor := next((v for v in self._vendors if v.recognises(device)), None):
                slots[device.address] = self._slots.get(device.address) or Slot(device, vendor)
                slots[device.address].pci = device
        before, self._slots = self._slots, slots
        for address in before.keys() - slots.keys():
            log.warning("Card %s has left the PCI bus", address)
            self._changed()
        return [slot for address, slot in slots.items() if address not in before]

    def _start_polling(self, slot: Slot, loops: Loops, interval: float) -> None:
        address = slot.pci.address

        def poll() -> None:
            while self.slot(address) is slot:
                try:
                    with self.locks.hold([address], Deadline(interval)):
                        self.read(slot)
                except (HardwareError, Refusal):
                    pass  # noted in the slot; or the card is being worked on, which reads it too
                if not slot.tried.is_set():
                    slot.tried.set()
                    self._changed()
                if loops.stopping.wait(_REST_AFTER_HANG_S if isinstance(slot.problem, Hung) else interval):
                    return

        loops.start(f"card {address}", poll)

    def _counter(self, state: str) -> Callable[[], float]:
        return lambda: sum(slot.state == state for slot in self.slots())
