"""Names a card that no driver can describe, from the host's PCI id database."""

import contextlib
import functools
from pathlib import Path

from partition.cards import PciDevice
from partition.host import Host

_DATABASES = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids", "/usr/share/pci.ids")


@functools.lru_cache(maxsize=64)
def product_name(host: Host, vendor: str, device: PciDevice) -> str:
    paths = (host.local(root + path) for root in (host.driver_root, "/") for path in _DATABASES)
    names = (_look_up(path, device) for path in paths)
    return f"{vendor} {next(filter(None, names), f'{device.vendor_id:04x}:{device.device_id:04x}')}"


def _look_up(path: Path, device: PciDevice) -> str | None:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as lines:
        in_vendor = False
        for line in lines:
            if line[0] not in "\t#\n":
                in_vendor = line.startswith(f"{device.vendor_id:04x} ")
            elif in_vendor and line.startswith(f"\t{device.device_id:04x} "):
                return line[5:].strip()
    return None
