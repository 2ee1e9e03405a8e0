"""The controls for passthrough: the PCI bus, its drivers and the IOMMU."""

from contextlib import AbstractContextManager

from hack.sim import processes, sysfs, vfio, writes
from hack.sim.controls import Controls
from hack.sim.errors import SimError
from hack.sim.rules import Held


class BusControls(Controls):
    """`pci` is the address of a card, and `address` that of any function."""

    def kernel(self) -> AbstractContextManager[None]:
        """Serves the writes to sysfs until the block ends. Needs root."""
        return writes.served(self.root)

    # Looking

    def driver_of(self, address: str) -> str | None:
        return sysfs.driver_of(self.root / "sys", address.lower())

    def override_of(self, address: str) -> str | None:
        with self._bus() as bus:
            return bus.facts.overrides.get(address.lower())

    def writes(self) -> list[str]:
        """Every "unbind <address>", "probe <address>" and "bind <address>" so far, as it arrived."""
        return self._state.log("writes")

    # The platform

    def disable_iommu(self) -> None:
        with self._bus() as bus:
            if any(bus.sys.glob("class/vfio/*")):
                raise SimError("a function is on vfio, which needs the IOMMU")
            sysfs.remove_groups(bus.sys)

    def remove_vfio_module(self) -> None:
        """modprobe finds no vfio module. One that is loaded stays until a reboot."""
        vfio.uninstall(self.root)

    def use_iommufd(self) -> None:
        with self._bus():
            vfio.use_iommufd(self.root, self._state.host())

    def use_variant_driver(self, pci: str) -> None:
        """Of the vfio drivers, only nvgrace_gpu_vfio_pci takes this card."""
        with self._bus() as bus:
            vfio.install_variant(self.root, bus.require(pci))

    def add_audio(self, pci: str) -> str:
        return self._add_neighbour(pci, "00.1", sysfs.AUDIO, "snd_hda_intel")

    def add_to_group(self, pci: str) -> str:
        """A network card that the IOMMU cannot tell from this one."""
        return self._add_neighbour(pci, "01.0", sysfs.NETWORK, "mlx5_core")

    def _add_neighbour(self, pci: str, position: str, kind: sysfs.Kind, driver: str) -> str:
        with self._bus() as bus:
            card = bus.require(pci)
            address = f"{card.rpartition(':')[0]}:{position}"
            if bus.has(address):
                raise SimError(f"there is already a function at {address}")
            sysfs.add_neighbour(bus.sys, card, address, kind)
            sysfs.add_driver(bus.sys, driver)
            bus.facts.usual_drivers[address] = driver
            bus.bind(address, driver)
        return address

    def set_vfs(self, pci: str, n: int) -> None:
        with self._bus() as bus:
            if sysfs.virtual_functions(bus.sys, bus.require(pci)) is None:
                raise SimError(f"{pci} has no SR-IOV")
            sysfs.set_virtual_functions(bus.sys, pci.lower(), n)

    def set_modeset(self, on: bool) -> None:
        """With modeset, nvidia_drm holds every card from inside the kernel."""
        with self._bus() as bus:
            bus.facts.modeset = on
            if self._state.host().driver:
                sysfs.set_modeset(bus.sys, on)

    def set_driver(self, address: str, driver: str | None) -> None:
        """As if so since boot. A vfio driver is loaded, and set as the override."""
        with self._bus() as bus:
            address = bus.require(address)
            if driver in vfio.DRIVERS:
                vfio.load(self.root, driver)
            if driver and not (sysfs.has_driver(bus.sys, driver) and bus.accepts(address, driver)):
                raise SimError(f"{driver} is not loaded or does not take {address}")
            bus.facts.overrides.pop(address, None)
            bus.release(address)
            if driver in vfio.DRIVERS:
                bus.facts.overrides[address] = driver
            if driver:
                bus.bind(address, driver)

    def unplug(self, pci: str) -> None:
        with self._bus() as bus:
            bus.unplug(bus.require(pci))

    def plug(self, pci: str) -> None:
        with self._bus() as bus:
            if pci.lower() not in bus.facts.unplugged:
                raise SimError(f"{pci} is not unplugged")
            bus.plug(pci.lower())

    # Holders and faults

    def start_vm(self, pci: str) -> int:
        """Holds the node of the card's group, which must be viable. Returns the pid."""
        with self._bus() as bus:
            if bus.driver_of(bus.require(pci)) not in vfio.DRIVERS:
                raise SimError(f"{pci} is not on vfio")
            group = sysfs.group_of(bus.sys, pci.lower())
            for member in sysfs.group_members(bus.sys, group):
                if bus.driver_of(member) not in (None, *vfio.DRIVERS) and not sysfs.is_bridge(
                    bus.sys, member
                ):
                    raise SimError(f"group {group} is not viable: {member} is on {bus.driver_of(member)}")
            pid = processes.new_pid(self._state)
            bus.facts.vms[str(pid)] = group
            nodes = self.root / "dev/vfio"
            processes.show(self.root, pid, "qemu-system-x86_64", nodes / "vfio", nodes / str(group))
        return pid

    def fail_probe(self, address: str, driver: str, times: int = 1) -> None:
        """The next `times` probes by that driver bind nothing. `times=0` takes it back."""
        with self._bus() as bus:
            bus.facts.failing_probes[f"{bus.require(address)} {driver}"] = times

    def hold_write(self, kind: str, address: str) -> AbstractContextManager[Held]:
        """An "unbind" blocks after the link has gone, a "probe" before it has any effect."""
        with self._bus() as bus:
            return writes.hold(self.root, kind, bus.require(address))
