"""The kernel's PCI core: which driver has which function. The `driver` links in sysfs are the record."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from hack.sim import drm, files, nvidia, processes, sysfs, vfio
from hack.sim.errors import SimError
from hack.sim.state import State


@dataclass
class Facts:
    """What sysfs does not show. Keys are addresses, unless they are said to be something else."""

    overrides: dict[str, str] = field(default_factory=dict)
    usual_drivers: dict[str, str] = field(default_factory=dict)  # of the functions that are no NVIDIA cards
    failing_probes: dict[str, int] = field(default_factory=dict)  # by "<address> <driver>"
    unplugged: dict[str, str] = field(default_factory=dict)  # where below sys each was
    vms: dict[str, int | None] = field(default_factory=dict)  # the group that each pid holds
    modeset: bool = False
    drm_turn: int = 0  # how far the minors of other vendors' cards have been rotated


class Bus:
    """Good only inside the block of `locked`, whose lock comes before the host's and the cards'."""

    def __init__(self, root: Path, facts: Facts) -> None:
        self.root, self.sys, self.facts = root, root / "sys", facts
        self._state = State(root)
        self._slots = self._state.slots()
        self._drm_cards = drm.cards(self._state)

    def has(self, address: str) -> bool:
        return address in os.listdir(self.sys / "bus/pci/devices")

    def require(self, address: str) -> str:
        if not self.has(address.lower()):
            raise SimError(f"no function at {address} is on the bus")
        return address.lower()

    def driver_of(self, address: str) -> str | None:
        return sysfs.driver_of(self.sys, address)

    def match(self, address: str) -> str | None:
        """The loaded driver that a probe would try."""
        driver = self.facts.overrides.get(address) or self._usual_driver(address)
        return driver if driver in os.listdir(self.sys / "bus/pci/drivers") else None

    def _usual_driver(self, address: str) -> str | None:
        return nvidia.DRIVER if address in self._slots else self.facts.usual_drivers.get(address)

    def accepts(self, address: str, driver: str) -> bool:
        if driver not in vfio.DRIVERS:
            return driver == self._usual_driver(address) and not self._has_vm(address)
        return (
            driver == vfio.driver_for(self.root, address)
            and sysfs.group_of(self.sys, address) is not None
            and not sysfs.is_bridge(self.sys, address)
            and not sysfs.virtual_functions(self.sys, address)
        )

    def probe(self, address: str) -> None:
        driver = self.match(address)
        if driver is None or self.driver_of(address):
            return
        if self.facts.failing_probes.get(key := f"{address} {driver}"):
            self.facts.failing_probes[key] -= 1
        elif self.accepts(address, driver):
            self.bind(address, driver, returning=True)

    def bind(self, address: str, driver: str, *, returning: bool = False) -> None:
        self.release(address)  # an unbind may have been cut short
        if driver == nvidia.DRIVER:
            with self._state.change_host() as host:
                nvidia.attach(self.root, self._state, host, self._slots[address], returning=returning)
            return
        if driver in vfio.DRIVERS and (group := sysfs.group_of(self.sys, address)) is not None:
            vfio.attach(self.root, self._state.host(), address, group)
        elif address in self._drm_cards:
            drm.attach(self.root, self._state, address, self.facts.drm_turn)
        sysfs.set_driver(self.sys, address, driver)

    def begin_unbind(self, address: str) -> None:
        """The link goes first. The driver then keeps the function for as long as it has holders."""
        driver = self.driver_of(address)
        sysfs.set_driver(self.sys, address, None)
        if address in self._slots:
            with self._state.change_host() as host:
                host.leaving[self._slots[address]] = 1
        if holders := self.holders(address):
            self._state.append("harm", f"{address}: unbound from {driver} while held by {', '.join(holders)}")

    def holders(self, address: str) -> list[str]:
        if vfio.is_attached(self.root, address):
            return ["a VM"] if self._has_vm(address) else []
        if address in self._slots:
            return nvidia.holders(self.root, self._state, self._state.card(self._slots[address]))
        return []

    def _has_vm(self, address: str) -> bool:
        return sysfs.group_of(self.sys, address) in self.facts.vms.values()

    def release(self, address: str) -> None:
        """Takes the function from its driver at once, and ends its holders."""
        sysfs.set_driver(self.sys, address, None)
        if vfio.is_attached(self.root, address):
            group = sysfs.group_of(self.sys, address)
            for pid in [pid for pid, held in self.facts.vms.items() if held == group]:
                self.end_vm(int(pid))
            vfio.detach(self.root, address)
        elif address in self._slots and self._state.card(self._slots[address]).bound:
            nvidia.detach(self.root, self._state, self._slots[address])
        elif address in self._drm_cards:
            drm.detach(self.root, address)

    def end_vm(self, pid: int) -> None:
        self.facts.vms.pop(str(pid), None)
        processes.hide(self.root, pid)

    def forget_runtime_changes(self) -> None:
        """What a reboot does, apart from loading the nvidia module again."""
        self.facts.overrides.clear()
        for address in filter(self.has, [*self._slots, *self.facts.usual_drivers]):
            self.release(address)
            if sysfs.virtual_functions(self.sys, address):
                sysfs.set_virtual_functions(self.sys, address, 0)
        for address in os.listdir(self.sys / "bus/pci/devices"):
            if vfio.is_attached(self.root, address):
                self.release(address)
        vfio.unload(self.root)
        for address in filter(self.has, self.facts.usual_drivers):
            self.bind(address, self.facts.usual_drivers[address])

    def unplug(self, address: str) -> None:
        self.release(address)
        self.facts.overrides.pop(address, None)
        self.facts.unplugged[address] = sysfs.unplug(self.sys, address, self._state.directory / address)

    def plug(self, address: str) -> None:
        sysfs.plug(self.sys, self.facts.unplugged.pop(address), self._state.directory / address)
        self.probe(address)


@contextmanager
def locked(root: Path) -> Iterator[Bus]:
    """Commits the facts unless the block raises."""
    directory = State(root).directory
    path = directory / "bus.json"
    with (directory / "bus.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            before = path.read_text() if path.exists() else "{}"
            bus = Bus(root, Facts(**json.loads(before)))
            yield bus
            if (after := json.dumps(asdict(bus.facts))) != before:
                files.write(path, after)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child forked meanwhile would keep it past our close
