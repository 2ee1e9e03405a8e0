"""What is known of vendors and their display functions by PCI id. No I/O."""

from dataclasses import dataclass

from partition.cards import PciDevice


@dataclass(frozen=True)
class Maker:
    name: str  # the `vendor` attribute
    title: str  # as product names begin
    vendor_id: int | None  # None for any
    virtual: bool = False  # a hypervisor emulates its cards


AMD = Maker("amd", "AMD", 0x1002)
# In order: the last takes what is left.
OTHERS = (
    Maker("intel", "Intel", 0x8086),
    Maker("virtio", "Virtio", 0x1AF4, virtual=True),
    Maker("vmware", "VMware", 0x15AD, virtual=True),
    Maker("qemu", "QEMU", 0x1B36, virtual=True),
    Maker("virtualbox", "VirtualBox", 0x80EE, virtual=True),
    Maker("parallels", "Parallels", 0x1AB8, virtual=True),
    Maker("loongson", "Loongson", 0x0014),
    Maker("moorethreads", "Moore Threads", 0x1ED5),
    Maker("zhaoxin", "Zhaoxin", 0x1D17),
    Maker("other", "GPU", None),
)

# ASPEED, Matrox and Huawei make servers' consoles. Microsoft's are Hyper-V's display and WSL2's bus.
_NO_GPU_VENDORS = (0x1A03, 0x102B, 0x19E5, 0x1414)
_NO_GPUS = ((0x1002, 0x515E), (0x1002, 0x4752))  # ATI's ES1000 and Rage XL, the consoles of old servers
_VAAPI_DRIVERS = ("amdgpu", "radeon", "i915", "xe")
_INTEL_MAX = (0x0B69, 0x0B6E, *range(0x0BD0, 0x0BDC))  # Data Center GPU Max, which has no encoder


def is_no_gpu(device: PciDevice) -> bool:
    return device.vendor_id in _NO_GPU_VENDORS or (device.vendor_id, device.device_id) in _NO_GPUS


def video_encode(device: PciDevice) -> str:
    lacks_encoder = device.vendor_id == 0x8086 and device.device_id in _INTEL_MAX
    return "vaapi" if device.driver in _VAAPI_DRIVERS and not lacks_encoder else "none"
