"""Runs in the guest: asks and changes the kernel directly, with none of the product's code."""

import ctypes
import fcntl
import mmap
import os
import signal
import stat
import struct
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

PCI = Path("/sys/bus/pci")

# From linux/vfio.h.
_SET_IOMMU, _GROUP_GET_STATUS, _GROUP_SET_CONTAINER, _GROUP_GET_DEVICE_FD = 0x3B66, 0x3B67, 0x3B68, 0x3B6A
_VIABLE, _TYPE1V2 = 1, 3
_DRM_VERSION = 0xC0406400  # from drm/drm.h
_NOBODY = 65534


def driver(address):
    link = PCI / "devices" / address / "driver"
    return link.readlink().name if link.is_symlink() else None


def drivers(addresses):
    return {address: driver(address) for address in addresses}


def overrides(addresses):
    texts = {address: (PCI / "devices" / address / "driver_override").read_text() for address in addresses}
    return {address: text.strip() for address, text in texts.items() if text != "(null)\n"}


def group(address):
    return (PCI / "devices" / address / "iommu_group").readlink().name


def is_present(address):
    return (PCI / "devices" / address).exists()


def event_listeners():
    """How many netlink sockets get the kernel's device events: protocol 15, group 1."""
    rows = [line.split() for line in Path("/proc/net/netlink").read_text().splitlines()]
    return sum(row[1] == "15" and row[3] == "00000001" for row in rows)


def is_loaded(module):
    return Path("/sys/module", module).exists()


def load(module):
    subprocess.run(["modprobe", module], check=True)


def drm_driver_as_nobody(major, minor, mode):
    """Makes a node as a container runtime would, and asks it for its driver's name as a user in no group."""
    with tempfile.TemporaryDirectory(dir="/dev") as folder:
        os.chmod(folder, 0o755)
        os.mknod(path := f"{folder}/node", stat.S_IFCHR, os.makedev(major, minor))
        os.chmod(path, mode)
        groups = os.getgroups()
        try:
            os.setgroups([])
            os.setegid(_NOBODY)
            os.seteuid(_NOBODY)
            with open(path, "r+b", buffering=0) as node:
                name = ctypes.create_string_buffer(64)
                request = struct.pack("3iNPNPNP", 0, 0, 0, len(name) - 1, ctypes.addressof(name), 0, 0, 0, 0)
                fcntl.ioctl(node, _DRM_VERSION, request)
                return name.value.decode()
        finally:
            os.seteuid(0)
            os.setegid(0)
            os.setgroups(groups)


def unload(module):
    subprocess.run(["modprobe", "--remove", module], check=True)


def move(address, target):
    """To a driver, or to none. Leaves no override."""
    override = PCI / "devices" / address / "driver_override"
    if driver(address) not in (None, target):
        (PCI / "devices" / address / "driver/unbind").write_text(address)
    if driver(address) != target:
        if not (PCI / "drivers" / target).exists():
            subprocess.run(["modprobe", target], check=True)
        override.write_text(target)
        (PCI / "drivers_probe").write_text(address)
    override.write_text("\n")
    assert driver(address) == target


def nodes_in(*patterns):
    """The character devices that the kernel itself has made in /dev."""
    found = {str(path): path.stat() for pattern in patterns for path in Path("/dev").glob(pattern)}
    return {
        path: (os.major(facts.st_rdev), os.minor(facts.st_rdev))
        for path, facts in found.items()
        if stat.S_ISCHR(facts.st_mode)
    }


def _open(numbers):
    """Through a node of its own, as in a container."""
    with tempfile.TemporaryDirectory(dir="/dev") as folder:
        os.mknod(f"{folder}/node", stat.S_IFCHR | 0o600, os.makedev(*numbers))
        return open(f"{folder}/node", "r+b", buffering=0)


def is_viable(group_numbers):
    with _open(group_numbers) as node:
        _, flags = struct.unpack("II", fcntl.ioctl(node, _GROUP_GET_STATUS, struct.pack("II", 8, 0)))
    return bool(flags & _VIABLE)


def hold(address, keep):
    """Opens the device as a virtual machine does. Returns the pid of a new process that is left with
    "everything", the device's "descriptor" or a "mapping" of it."""
    numbers = nodes_in("vfio/*")
    with ExitStack() as of_group, ExitStack() as of_device, ExitStack() as of_mapping:
        container = of_group.enter_context(_open(numbers["/dev/vfio/vfio"]))
        node = of_group.enter_context(_open(numbers[f"/dev/vfio/{group(address)}"]))
        fcntl.ioctl(node, _GROUP_SET_CONTAINER, struct.pack("i", container.fileno()))
        fcntl.ioctl(container, _SET_IOMMU, _TYPE1V2)
        device = fcntl.ioctl(node, _GROUP_GET_DEVICE_FD, bytearray(f"{address}\0".encode()))
        of_device.callback(os.close, device)
        if keep != "everything":
            of_group.close()
        if keep == "mapping":
            of_mapping.enter_context(_mapped(device))
            of_device.close()
        if not (pid := os.fork()):
            while True:
                signal.pause()
    return pid


@contextmanager
def _mapped(device):
    """Through libc, because Python's mmap keeps a descriptor."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(mmap.PAGESIZE)
    libc.mmap.restype = ctypes.c_long
    start = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, device, ctypes.c_long(0))
    assert start != -1
    yield
    libc.munmap(ctypes.c_long(start), size)


def end(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def programs():
    """The pids that run a program: no kernel threads, no zombies."""
    return {int(link.parent.name) for link in Path("/proc").glob("[0-9]*/exe") if os.path.exists(link)}
