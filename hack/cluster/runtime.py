"""containerd, with runc and the pods' network."""

import json
from pathlib import Path

from hack.cluster import api, cgroups, layout, packages, services
from hack.cluster.errors import log_tail
from hack.cluster.steps import run, wait_for

SANDBOX_IMAGE = "lab.local/workload:1"
_CONFIG = layout.CONFIG / "containerd.toml"
_BASE_SPEC = layout.CONFIG / "base-spec.json"
_CNI = layout.CONFIG / "cni"


def configure() -> None:
    _CONFIG.write_text(f"""\
version = 2
# The first would write to the host's /opt; the others only slow the start.
disabled_plugins = [
  "io.containerd.internal.v1.opt",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
]
imports = []

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{SANDBOX_IMAGE}"
enable_cdi = true
cdi_spec_dirs = ["{layout.CDI_DIR}"]
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true  # lowering it takes CAP_SYS_RESOURCE, which sandboxed machines lack

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {json.dumps(str(packages.TOOLS / "lib/cni"))}
conf_dir = {json.dumps(str(_CNI))}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = {json.dumps(str(_BASE_SPEC))}
options.BinaryName = {json.dumps(str(packages.program("runc")))}
""")
    _BASE_SPEC.write_text(json.dumps(_base_spec(), indent=2))
    addresses = {"type": "host-local", "subnet": layout.POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
    network = {"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam": addresses}]}
    _CNI.mkdir()
    (_CNI / "lab.conflist").write_text(json.dumps(network))


def _base_spec() -> dict[str, object]:
    """The usual OCI defaults, and the simulator: it stands for the kernel, which every container shares."""
    safe = "nosuid,noexec,nodev"
    mounts = [
        ("/proc", "proc", "proc", safe),
        ("/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
        ("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        ("/dev/mqueue", "mqueue", "mqueue", safe),
        ("/sys", "sysfs", "sysfs", f"{safe},ro"),
        ("/.gpu-sim", "bind", str(layout.SIM), "rbind,rw"),
    ]
    granted = (
        "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP"
        " NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE"
    )
    capabilities = [f"CAP_{name}" for name in granted.split()]
    return {
        "ociVersion": "1.1.0",
        "root": {"path": "rootfs"},
        "process": {
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "mounts": [
            {"destination": destination, "type": kind, "source": source, "options": options.split(",")}
            for destination, kind, source, options in mounts
        ],
        "linux": {
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
            "namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network")],
        },
    }


def start() -> None:
    # Its socket answers while it still recovers its containers, and a kubelet that calls then exits.
    before = _boots()
    services.start("containerd", "containerd", f"--config={_CONFIG}")
    wait_for("containerd", lambda: _boots() > before, lambda: log_tail("containerd"))


def _boots() -> int:
    log = layout.log_file("containerd")
    return log.read_bytes().count(b"containerd successfully booted") if log.exists() else 0


def kill_with_containers() -> None:
    services.kill("containerd")
    cgroups.kill(_container_parents())


def remove_containers() -> None:
    cgroups.destroy(_container_parents())


def _container_parents() -> list[Path]:
    return [hierarchy.mount_point / cgroups.CONTAINERS for hierarchy in cgroups.hierarchies()]


def container_pids(status: api.Object) -> set[int]:
    """The processes of an entry in a pod's containerStatuses; none once it has ended."""
    container = status.get("containerID", "").removeprefix("containerd://")
    return {
        pid for parent in _container_parents() if container for pid in cgroups.members(parent / container)
    }


def load(archive: Path, name: str) -> None:
    """Imports the image unless containerd has one of that name."""
    images = (packages.program("ctr"), "--namespace=k8s.io", "images")
    if name not in run(*images, "list", "--quiet").split():
        run(*images, "import", archive)
