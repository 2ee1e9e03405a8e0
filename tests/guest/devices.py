"""The guest's PCI devices. QEMU's bridges get bus numbers in the order of their slots, so add at the end."""

CARD, AUDIO = "0000:01:00.0", "0000:01:00.1"
CROWDED, NEIGHBOUR = "0000:02:01.0", "0000:02:02.0"
PLUGGED = "0000:03:00.0"
VIRTIO = "0000:00:05.0"

DRIVERS = {CARD: "e1000e", AUDIO: "snd_hda_intel"}

DEVICES = [
    # Two functions in one IOMMU group, like a graphics card with its audio.
    "pcie-root-port,id=card,chassis=1,addr=02.0",
    "e1000e,bus=card,addr=00.0,multifunction=on,romfile=",
    "intel-hda,bus=card,addr=00.1",
    # The IOMMU cannot tell devices behind a conventional bridge apart.
    "pcie-pci-bridge,id=conventional,addr=03.0",
    "pci-testdev,bus=conventional,addr=01.0",
    "pci-testdev,bus=conventional,addr=02.0",
    # Empty, for hot-plug.
    "pcie-root-port,id=spare,chassis=2,addr=04.0",
    "virtio-gpu-pci,addr=05.0,romfile=",
]
