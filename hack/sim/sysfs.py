"""The PCI bus and the DMI tables as sysfs shows them."""

from pathlib import Path

from hack.sim import files
from hack.sim.state import Card, Host

_NVIDIA = 0x10DE
_DISPLAY = "0000:03:00.0"
_SWITCH = "0000:05:00.0"


def _root_bus(slot: int) -> int:
    return 0x3A + 0x0C * (slot // 2)  # two cards to a root complex


def address(slot: int) -> str:
    return f"0000:{_root_bus(slot) + 1 + slot % 2:02x}:00.0"


def _device(sys: Path, pci: str) -> Path:
    return (sys / "bus/pci/devices" / pci).resolve()


def _add_function(sys: Path, path: Path, vendor: int, device: int, pci_class: int, numa: int) -> None:
    attributes = {
        "vendor": f"0x{vendor:04x}",
        "device": f"0x{device:04x}",
        "class": f"0x{pci_class:06x}",
        "numa_node": numa,
        "uevent": f"PCI_CLASS={pci_class:X}\nPCI_ID={vendor:04X}:{device:04X}\nPCI_SLOT_NAME={path.name}",
    }
    for name, value in attributes.items():
        files.write(path / name, f"{value}\n")
    files.link(path / "subsystem", sys / "bus/pci")
    files.link(sys / "bus/pci/devices" / path.name, path)


def _add_bridge(sys: Path, bus: int, number: int, numa: int) -> Path:
    bridge = sys / f"devices/pci0000:{bus:02x}/0000:{bus:02x}:{number:02x}.0"
    _add_function(sys, bridge, 0x8086, 0x347A, 0x060400, numa)
    return bridge


def _set_driver(sys: Path, device: Path, driver: str | None) -> None:
    facts = [line for line in (device / "uevent").read_text().splitlines() if not line.startswith("DRIVER=")]
    files.remove(device / "driver")
    if driver:
        facts.insert(0, f"DRIVER={driver}")
        files.link(sys / "bus/pci/drivers" / driver / device.name, device)
        files.link(device / "driver", sys / "bus/pci/drivers" / driver)
    files.write(device / "uevent", "\n".join(facts) + "\n")


def _add_drm(sys: Path, device: Path, major: int, minors: dict[str, int]) -> None:
    for name, minor in minors.items():
        node = device / "drm" / name
        files.write(node / "dev", f"{major}:{minor}\n")
        files.write(node / "uevent", f"MAJOR={major}\nMINOR={minor}\nDEVNAME=dri/{name}\nDEVTYPE=drm_minor\n")
        files.link(node / "device", device)
        files.link(node / "subsystem", sys / "class/drm")
        files.link(sys / "class/drm" / name, node)


def drm_minors(host: Host, card: Card) -> dict[str, int]:
    """Card 0 is the management display, so no number here equals the card's index or minor."""
    index = host.slot_at_index[: host.cards].index(card.slot)
    return {f"card{index + 1}": index + 1, f"renderD{128 + index}": 128 + index}


def populate(sys: Path, host: Host, cards: list[Card]) -> None:
    """What is there with or without NVIDIA's driver."""
    vendor, product = ("QEMU", "Standard PC (Q35 + ICH9, 2009)") if host.vm else ("Supermicro", "SYS-821GE")
    files.write(sys / "class/dmi/id/sys_vendor", vendor + "\n")
    files.write(sys / "class/dmi/id/product_name", product + "\n")
    files.make_directory(sys / "module")
    files.write(sys / "fs/cgroup/cgroup.controllers", "cpuset cpu io memory hugetlb pids rdma misc\n")

    # Two decoys: a display that is no accelerator, and an NVIDIA function that is no GPU (an NVSwitch).
    numa = -1 if host.vm else 0
    display = _add_bridge(sys, 0, 0x1C, numa) / _DISPLAY
    _add_function(sys, display, 0x1A03, 0x2000, 0x030000, numa)
    _set_driver(sys, display, "ast")
    _add_drm(sys, display, host.drm_major, {"card0": 0})
    _add_function(sys, _add_bridge(sys, 0, 0x1D, numa) / _SWITCH, _NVIDIA, 0x22A3, 0x068000, numa)

    complexes = (len(cards) + 1) // 2
    for card in cards:
        numa = -1 if host.vm else card.slot // 2 * 2 // complexes
        bridge = _add_bridge(sys, _root_bus(card.slot), card.slot % 2, numa)
        _add_function(sys, bridge / card.pci.decode(), _NVIDIA, card.device_id, 0x030200, numa)


def use_cgroup_v1(sys: Path) -> None:
    files.remove(sys / "fs/cgroup/cgroup.controllers")
    for controller in ("cpu", "devices", "memory"):
        files.make_directory(sys / "fs/cgroup" / controller)


def bind(sys: Path, host: Host, cards: list[Card]) -> None:
    for module in ("nvidia", "nvidia_uvm"):
        files.write(sys / "module" / module / "version", host.driver + b"\n")
    for card in cards:
        device = _device(sys, card.pci.decode())
        _set_driver(sys, device, "nvidia")
        _add_drm(sys, device, host.drm_major, drm_minors(host, card))


def unbind(sys: Path, cards: list[Card]) -> None:
    for card in cards:
        device = _device(sys, card.pci.decode())
        files.remove(*(sys / "class/drm" / node.name for node in device.glob("drm/*")), device / "drm")
        _set_driver(sys, device, None)
    files.remove(sys / "bus/pci/drivers/nvidia", sys / "module/nvidia", sys / "module/nvidia_uvm")
