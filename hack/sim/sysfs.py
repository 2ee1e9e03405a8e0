"""The PCI bus and the DMI tables as sysfs shows them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from hack.sim import files
from hack.sim.models import DrmModel, Model
from hack.sim.state import Card, Host


class Kind(NamedTuple):
    vendor: int
    device: int
    pci_class: int


WRITES_DIR = ".writes"  # where writes.py mounts the attributes that act; c/state.h has it too
CGROUP_CONTROLLERS = "cpuset cpu io memory hugetlb pids rdma misc\n"
_NVIDIA = 0x10DE
AUDIO = Kind(_NVIDIA, 0x22BA, 0x040300)
NETWORK = Kind(0x15B3, 0x1017, 0x020000)
_BRIDGE = Kind(0x8086, 0x347A, 0x060400)
_DISPLAY = "0000:03:00.0"
_SWITCH = "0000:05:00.0"
_FIRST_CARD_GROUP = 100  # above any number that a vfio device gets
_MODESET = "module/nvidia_drm/parameters/modeset"


def _root_bus(position: int) -> int:
    return 0x3A + 0x0C * (position // 2)  # two cards to a root complex


def address(position: int) -> str:
    return f"0000:{_root_bus(position) + 1 + position % 2:02x}:00.0"


def device(sys: Path, pci: str) -> Path:
    return (sys / "bus/pci/devices" / pci).resolve()


def _add_function(sys: Path, path: Path, kind: Kind, numa: int, group: int | None) -> None:
    vendor, number, pci_class = kind
    codes = "bc{:02X}sc{:02X}i{:02X}".format(*pci_class.to_bytes(3))
    attributes = {
        "vendor": f"0x{vendor:04x}",
        "device": f"0x{number:04x}",
        "class": f"0x{pci_class:06x}",
        "numa_node": numa,
        "modalias": f"pci:v{vendor:08X}d{number:08X}sv{vendor:08X}sd00000000{codes}",
        "uevent": f"PCI_CLASS={pci_class:X}\nPCI_ID={vendor:04X}:{number:04X}\nPCI_SLOT_NAME={path.name}",
    }
    for name, value in attributes.items():
        files.write(path / name, f"{value}\n")
    files.link(path / "subsystem", sys / "bus/pci")
    files.link(path / "driver_override", sys / WRITES_DIR / f"override:{path.name}")
    if group is not None:
        files.link(path / "iommu_group", sys / f"kernel/iommu_groups/{group}")
        files.link(sys / f"kernel/iommu_groups/{group}/devices" / path.name, path)
    files.link(sys / "bus/pci/devices" / path.name, path)


def _add_bridge(sys: Path, bus: int, number: int, numa: int, group: int) -> Path:
    bridge = sys / f"devices/pci0000:{bus:02x}/0000:{bus:02x}:{number:02x}.0"
    _add_function(sys, bridge, _BRIDGE, numa, group)
    set_driver(sys, bridge.name, "pcieport")
    return bridge


def add_hyperv_function(sys: Path, domain: int, kind: Kind, driver: str) -> None:
    """Hyper-V gives each function a PCI domain of its own."""
    pci = f"{domain:04x}:00:00.0"
    _add_function(sys, sys / f"devices/pci{domain:04x}:00" / pci, kind, -1, None)
    set_driver(sys, pci, driver)


def add_neighbour(sys: Path, card: str, pci: str, kind: Kind) -> None:
    """Behind the card's bridge, and so in its group."""
    path = device(sys, card)
    _add_function(sys, path.with_name(pci), kind, int((path / "numa_node").read_text()), group_of(sys, card))


def unplug(sys: Path, pci: str, shelf: Path) -> str:
    """Moves the function's files to `shelf`, and returns where they were."""
    path = device(sys, pci)
    files.remove(sys / "bus/pci/devices" / pci, path / "iommu_group/devices" / pci)
    path.rename(shelf)
    return str(path.relative_to(sys))


def plug(sys: Path, place: str, shelf: Path) -> None:
    path = shelf.rename(sys / place)
    if (path / "iommu_group").exists():
        files.link((path / "iommu_group/devices").resolve() / path.name, path)
    else:  # the IOMMU has been turned off meanwhile
        files.remove(path / "iommu_group")
    files.link(sys / "bus/pci/devices" / path.name, path)


def is_bridge(sys: Path, pci: str) -> bool:
    return (device(sys, pci) / "class").read_text().startswith("0x0604")


def set_subsystem(sys: Path, pci: str, number: int) -> None:
    modalias = device(sys, pci) / "modalias"
    files.write(modalias, re.sub(r"sd\w{8}", f"sd{number:08X}", modalias.read_text()))


def virtual_functions(sys: Path, pci: str) -> int | None:
    """None without SR-IOV."""
    path = device(sys, pci) / "sriov_numvfs"
    return int(path.read_text()) if path.exists() else None


def set_virtual_functions(sys: Path, pci: str, count: int) -> None:
    files.write(device(sys, pci) / "sriov_numvfs", f"{count}\n")


def _link_name(path: Path) -> str | None:
    try:
        return path.readlink().name
    except FileNotFoundError:
        return None


def group_of(sys: Path, pci: str) -> int | None:
    name = _link_name(sys / "bus/pci/devices" / pci / "iommu_group")
    return int(name) if name else None


def group_members(sys: Path, group: int | None) -> list[str]:
    return [] if group is None else os.listdir(sys / f"kernel/iommu_groups/{group}/devices")


def remove_groups(sys: Path) -> None:
    files.remove(*sys.glob("bus/pci/devices/*/iommu_group"), *sys.glob("kernel/iommu_groups/*"))


def add_driver(sys: Path, driver: str) -> None:
    """c/modules.c does the same for the vfio drivers."""
    directory = sys / "bus/pci/drivers" / driver
    for name in ("bind", "unbind"):
        files.link(directory / name, sys / WRITES_DIR / f"{name}:{driver}")
    module = sys / "module" / driver.replace("-", "_")
    files.link(directory / "module", module)
    files.link(module / f"drivers/pci:{driver}", directory)


def has_driver(sys: Path, driver: str) -> bool:
    return (sys / "bus/pci/drivers" / driver).exists()


def remove_driver(sys: Path, driver: str) -> None:
    files.remove(sys / "module" / driver.replace("-", "_"), sys / "bus/pci/drivers" / driver)


def driver_of(sys: Path, pci: str) -> str | None:
    return _link_name(sys / "bus/pci/devices" / pci / "driver")


def set_driver(sys: Path, pci: str, driver: str | None) -> None:
    path = device(sys, pci)
    facts = [line for line in (path / "uevent").read_text().splitlines() if not line.startswith("DRIVER=")]
    if old := driver_of(sys, pci):
        entry, gone = sys / "bus/pci/drivers" / old / pci, sys.parent / ".unbound"
        if entry.is_symlink():  # kept, because sysfs gives no later entry the same inode
            files.make_directory(gone)
            entry.rename(gone / str(entry.lstat().st_ino))
        files.remove(path / "driver")
    if driver:
        facts.insert(0, f"DRIVER={driver}")
        files.link(sys / "bus/pci/drivers" / driver / pci, path)
        files.link(path / "driver", sys / "bus/pci/drivers" / driver)
    files.write(path / "uevent", "\n".join(facts) + "\n")


def add_drm_minors(sys: Path, path: Path, major: int, minors: dict[str, int]) -> None:
    for name, minor in minors.items():
        node = path / "drm" / name
        files.write(node / "dev", f"{major}:{minor}\n")
        files.write(node / "uevent", f"MAJOR={major}\nMINOR={minor}\nDEVNAME=dri/{name}\nDEVTYPE=drm_minor\n")
        files.link(node / "device", path)
        files.link(node / "subsystem", sys / "class/drm")
        files.link(sys / "class/drm" / name, node)


def drm_minors(host: Host, card: Card) -> dict[str, int]:
    """Card 0 is the management display, so no number here equals the card's index or minor."""
    index = host.slot_at_index[: host.cards].index(card.slot)
    return {f"card{index + 1}": index + 1, f"renderD{128 + index}": 128 + index}


def add_drm(sys: Path, host: Host, card: Card) -> None:
    add_drm_minors(sys, device(sys, card.pci.decode()), host.drm_major, drm_minors(host, card))


def remove_drm(sys: Path, pci: str) -> None:
    path = device(sys, pci)
    files.remove(*(sys / "class/drm" / node.name for node in path.glob("drm/*")), path / "drm")


def populate(sys: Path, host: Host, models: list[Model | DrmModel]) -> None:
    """What is there with or without NVIDIA's driver."""
    vendor, product = ("QEMU", "Standard PC (Q35 + ICH9, 2009)") if host.vm else ("Supermicro", "SYS-821GE")
    files.write(sys / "class/dmi/id/sys_vendor", vendor + "\n")
    files.write(sys / "class/dmi/id/product_name", product + "\n")
    files.link(sys / "bus/pci/drivers_probe", sys / WRITES_DIR / "probe")
    add_driver(sys, "pcieport")
    add_driver(sys, "ast")
    files.write(sys / "fs/cgroup/cgroup.controllers", CGROUP_CONTROLLERS)

    # Two decoys: a display that is no accelerator, and an NVIDIA function that is no GPU (an NVSwitch).
    numa = -1 if host.vm else 0
    display = _add_bridge(sys, 0, 0x1C, numa, 1) / _DISPLAY
    _add_function(sys, display, Kind(0x1A03, 0x2000, 0x030000), numa, 1)
    set_driver(sys, _DISPLAY, "ast")
    add_drm_minors(sys, display, host.drm_major, {"card0": 0})
    _add_function(sys, _add_bridge(sys, 0, 0x1D, numa, 2) / _SWITCH, Kind(_NVIDIA, 0x22A3, 0x068000), numa, 2)

    complexes = (len(models) + 1) // 2
    for position, model in enumerate(models):
        numa = -1 if host.vm else position // 2 * 2 // complexes
        pci, group = address(position), _FIRST_CARD_GROUP + position
        path = _add_bridge(sys, _root_bus(position), position % 2, numa, group) / pci
        if isinstance(model, DrmModel):
            _add_function(sys, path, Kind(model.vendor_id, model.device_id, model.pci_class), numa, group)
            continue
        _add_function(sys, path, Kind(_NVIDIA, model.device_id, 0x030200), numa, group)
        if model.architecture != "Volta":  # the last without SR-IOV
            set_virtual_functions(sys, pci, 0)


def use_cgroup_v1(sys: Path) -> None:
    files.remove(sys / "fs/cgroup/cgroup.controllers")
    for controller in ("cpu", "devices", "memory"):
        files.make_directory(sys / "fs/cgroup" / controller)


def add_nvidia_modules(sys: Path, host: Host, *, modeset: bool) -> None:
    for module in ("nvidia", "nvidia_uvm"):
        files.write(sys / "module" / module / "version", host.driver + b"\n")
    set_modeset(sys, modeset)
    add_driver(sys, "nvidia")


def remove_nvidia_modules(sys: Path) -> None:
    remove_driver(sys, "nvidia")
    files.remove(sys / "module/nvidia_uvm", sys / "module/nvidia_drm")


def set_modeset(sys: Path, on: bool) -> None:
    files.write(sys / _MODESET, "Y\n" if on else "N\n")


def has_modeset(sys: Path) -> bool:
    return (sys / _MODESET).exists() and (sys / _MODESET).read_text() == "Y\n"
