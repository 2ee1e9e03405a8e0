"""The CDI hook, and the simulator as a workload and the plugin's pod see it. A chroot is the container."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from hack.sim import Simulator, hook_binary
from tests.sim.support import FIRST, LIBRARIES, SECOND, Create, majors, run


@pytest.fixture
def rootfs(tmp_path: Path) -> Path:
    bundle = tmp_path / "a&b"
    (bundle / "rootfs").mkdir(parents=True)
    config = {
        "process": {"env": ['x="root":{']},
        "hooks": {"root": {"path": "no"}},
        "root": {"path": "rootfs"},
    }
    (bundle / "config.json").write_text(json.dumps(config))
    return bundle / "rootfs"


def hook(rootfs: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    state = json.dumps({"id": "c", "bundle": str(rootfs.parent)}).replace("&", "\\u0026")
    return run(hook_binary(), *arguments, stdin=state)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def install_smi(sim: Simulator, rootfs: Path) -> None:
    copy(sim.root / "usr/bin/nvidia-smi", rootfs / "usr/bin/nvidia-smi")
    for library in re.findall(r"(/\S+) \(0x", run("ldd", sim.root / "usr/bin/nvidia-smi").stdout):
        if "nvidia" not in Path(library).name:
            copy(Path(library), rootfs / library.lstrip("/"))
    (rootfs / ".gpu-sim").mkdir()


def give_node(rootfs: Path, name: str, major: int, minor: int) -> None:
    node = rootfs / "dev" / name
    node.parent.mkdir(parents=True, exist_ok=True)
    node.unlink(missing_ok=True)
    os.mknod(node, stat.S_IFCHR, os.makedev(major, minor))
    node.chmod(0o666)


def in_namespace(script: str, *arguments: Path) -> subprocess.CompletedProcess[str]:
    return run("unshare", "--mount", "sh", "-ec", script, "sh", *arguments)


def test_links_are_made_inside_the_container(rootfs: Path, tmp_path: Path) -> None:
    libraries = tmp_path / "libraries"  # the image's absolute link names a path that the host has too
    libraries.mkdir()
    inside = rootfs / libraries.relative_to("/")
    inside.mkdir(parents=True)
    (inside / "libcuda.so").touch()
    (rootfs / "lib").symlink_to(libraries)
    result = hook(
        rootfs, "create-symlinks", "--link", "libcuda.so.1::/lib/libcuda.so", "--link=../c::/dev/a/b"
    )
    assert result.returncode == 0, result.stderr
    assert (inside / "libcuda.so").readlink() == Path("libcuda.so.1")
    assert (rootfs / "dev/a/b").readlink() == Path("../c")
    assert not list(libraries.iterdir())


def test_compat_libraries_are_preferred_only_when_newer(rootfs: Path) -> None:
    (rootfs / "usr/local/cuda/compat").mkdir(parents=True)
    (rootfs / "usr/local/cuda/compat/libcuda.so.580.65.06").touch()
    for version, preferred in (("580.65.06", False), ("570.1", True)):
        assert hook(rootfs, "enable-cuda-compat", f"--host-driver-version={version}").returncode == 0
        assert bool(list(rootfs.glob("etc/ld.so.conf.d/00-compat-*.conf"))) == preferred


def test_the_hook_refuses_what_it_does_not_know(rootfs: Path) -> None:
    assert hook(rootfs, "disable-device-node-modification").returncode == 0
    for wrong in (
        "nope",
        "update-ldcache --fold /x",
        "update-ldcache --folder",
        "create-symlinks --link a:b",
    ):
        assert hook(rootfs, *wrong.split()).returncode == 1, wrong
    assert "container state" in run(hook_binary(), "update-ldcache", stdin="{").stderr


@pytest.mark.root
def test_a_workload_sees_only_what_it_was_given(create: Create, rootfs: Path) -> None:
    sim = create("H100-80GB:2", mig=True)
    sim.make_instance(SECOND, "3g.40gb", 0)
    sim.make_instance(SECOND, "1g.10gb", 4)
    nvidia, caps = majors(sim)["nvidia"], majors(sim)["nvidia-caps"]
    install_smi(sim, rootfs)

    def smi(arguments: str = "-L", user: int = 1234) -> str:
        # The bind of dev is there because the temporary directory may be mounted nodev.
        script = 'mount --bind "$1" "$2/.gpu-sim"; mount --bind "$2/dev" "$2/dev"; '
        script += 'mount -o remount,bind,dev "$2/dev"; '
        script += f'chroot --userspec={user}:{user} "$2" /usr/bin/nvidia-smi {arguments}'
        result = in_namespace(script, sim.root, rootfs)
        return result.stdout + result.stderr

    (rootfs / "dev").mkdir()
    assert "libnvidia-ml.so.1: cannot open" in smi()
    copy(sim.root / LIBRARIES / "libnvidia-ml.so.580.65.06", rootfs / "opt/gpu/libnvidia-ml.so.580.65.06")
    assert hook(rootfs, "update-ldcache", "--folder", "/opt/gpu").returncode == 0
    assert "couldn't communicate with the NVIDIA driver" in smi()
    give_node(rootfs, "nvidiactl", nvidia, 255)
    give_node(rootfs, "nvidia1", nvidia, 0)
    assert smi() == "No devices found.\n"

    give_node(rootfs, "nvidia1", nvidia, 1)
    card = f"GPU 0: NVIDIA H100 80GB HBM3 (UUID: {sim.details(SECOND)['uuid']})\n"
    minor = 3 + 135 * 1 + 9 * 11
    give_node(rootfs, f"nvidia-caps/nvidia-cap{minor}", caps, minor)
    assert smi() == card
    give_node(rootfs, f"nvidia-caps/nvidia-cap{minor + 1}", caps, minor + 1)
    assert re.fullmatch(r"  MIG 1g.10gb     Device  0: \(UUID: MIG-\S+\)\n", smi().removeprefix(card))
    assert "Insufficient Permissions" in smi("-mig 0", user=0)
    (rootfs / "dev/nvidia1").chmod(0o600)
    assert smi() == "No devices found.\n"


@pytest.mark.root
def test_hardware_can_be_changed_through_a_read_only_root(create: Create, rootfs: Path) -> None:
    sim = create("H100-80GB,T4")
    install_smi(sim, rootfs)
    (rootfs / "host").mkdir()
    read_only = 'mount --bind "$1" "$2/host"; mount -o remount,bind,ro "$2/host"; '
    fixed = 'mount --bind "$1" "$2/.gpu-sim"; '
    smi = f'LD_LIBRARY_PATH=/host/{LIBRARIES} chroot "$2" /usr/bin/nvidia-smi'
    assert "Tesla T4" in in_namespace(f"{read_only}{smi} -L", sim.root, rootfs).stdout
    assert (
        "Insufficient Permissions" in in_namespace(f"{read_only}{smi} -i 0 -mig 1", sim.root, rootfs).stdout
    )
    assert in_namespace(f"{read_only}{fixed}{smi} -i 0 -mig 1", sim.root, rootfs).returncode == 0
    assert sim.details(FIRST)["migEnabled"]

    sim.unload_uvm()
    result = in_namespace(f'{read_only}chroot "$2/host" /usr/bin/nvidia-modprobe -u -c=0', sim.root, rootfs)
    assert result.returncode == 0, result.stderr
    assert (sim.root / "dev/nvidia-uvm-tools").stat().st_rdev == os.makedev(majors(sim)["nvidia-uvm"], 1)
