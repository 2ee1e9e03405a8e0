"""Makes fresh namespaces look like a machine of their own: mounts, name and addresses."""

import os
import socket
import sys
from pathlib import Path

from hack.cluster import cgroups, layout, linux
from hack.cluster.steps import remove, run

_PRIVATE = (Path("/run"), Path("/var/lib"), Path("/var/log"))

# No namespace covers these, and the kubelet writes them unless they already read so.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def furnish() -> None:
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    _mount_kernel_views()
    _mount_private_directories()
    for name, value in _KUBELET_SYSCTLS.items():
        _cover(Path("/proc/sys", name), f"{value}\n")
    _cover(Path("/etc/resolv.conf"), "")
    _cover(Path("/etc/hosts"), f"127.0.0.1 localhost\n{layout.NODE_ADDRESS} {layout.NODE_NAME}\n")
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SHARED)  # for mount propagation to and from pods

    socket.sethostname(layout.NODE_NAME)
    # No link leads out. Holding the Service address here does the one job that we need of kube-proxy.
    addresses = [f"address add {address}/32 dev lo" for address in (layout.NODE_ADDRESS, layout.API_ADDRESS)]
    commands = "\n".join(["link set lo up", *addresses, ""])
    run("ip", "-batch", "-", stdin=commands, env={"PATH": layout.SYSTEM_PATH})


def _mount_kernel_views() -> None:
    hierarchies, is_v2 = cgroups.hierarchies(), cgroups.is_v2()
    aliases = {link: link.readlink() for link in cgroups.ROOT.iterdir() if link.is_symlink()}
    linux.mount("proc", "/proc", "proc")
    linux.detach("/sys")  # merely covered, the host's cgroup mounts would still mislead runc
    linux.mount("sysfs", "/sys", "sysfs")
    if not is_v2:
        linux.mount("tmpfs", cgroups.ROOT, "tmpfs", options="mode=755")
    for mount_point, controllers, _ in hierarchies:
        mount_point.mkdir(exist_ok=True)
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        linux.mount("cgroup", mount_point, "cgroup" if controllers else "cgroup2", options=options)
    for link, target in aliases.items():
        link.symlink_to(target)


def _mount_private_directories() -> None:
    # A checkout under /var/lib, as some CI systems have it, must stay in sight.
    needed = (layout.CHECKOUT, layout.CACHE, Path(sys.base_prefix))
    for directory in _PRIVATE:
        below = {path.relative_to(directory).parts[0] for path in needed if directory in path.parents}
        handles = {name: os.open(directory / name, os.O_PATH) for name in below}
        linux.mount("tmpfs", directory, "tmpfs", options="mode=755")
        for name, handle in handles.items():
            _bind(Path(f"/proc/self/fd/{handle}"), directory / name)
    # On disk, so that the plugin's durable writes cost what they really cost.
    (layout.STATE / "kubelet").mkdir()
    _bind(layout.STATE / "kubelet", layout.KUBELET_ROOT)


def _bind(source: Path, target: Path) -> None:
    target.mkdir()
    linux.mount(source, target, flags=linux.MS_BIND | linux.MS_REC)


def _cover(file: Path, content: str) -> None:
    if file.exists():
        cover = layout.CONFIG / f"cover-{file.name}"
        cover.write_text(content)
        linux.mount(cover, file, flags=linux.MS_BIND)


def lose_volatile_state() -> None:
    """What a power cut takes: the mounts made for pods and MPS daemons, and /run."""
    _unmount_below(Path("/var/lib/containerd"))
    _unmount_below(layout.KUBELET_ROOT)
    for mount_point in reversed(linux.mount_points(source="gpu-dra-mps")):  # wherever mps.dir is
        linux.detach(mount_point)
    for entry in Path("/run").iterdir():
        if not entry.is_mount():  # else it is the host's, kept in sight
            _unmount_below(entry)
            remove(entry)


def wipe_kubelet_root() -> None:
    _unmount_below(layout.KUBELET_ROOT)  # or deleting would reach through a pod's bind mount
    for entry in layout.KUBELET_ROOT.iterdir():
        remove(entry)


def _unmount_below(directory: Path) -> None:
    for mount_point in reversed(linux.mount_points()):
        if directory in mount_point.parents:
            linux.detach(mount_point)
