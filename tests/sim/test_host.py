"""The files of the simulated host, and what reboots and driver changes do to them."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import pytest

from hack.sim import SimError, Simulator
from tests.sim import support
from tests.sim.support import FIRST, LIBRARIES, SECOND, Connect, Create, layout, majors, refused, run


@pytest.mark.parametrize(
    ("gpus", "message"),
    [("H9", "unknown GPU model 'H9'"), ("T4:0", "positive"), ("T4:x", "positive"), ("T4:33", "at most 32")],
)
def test_a_bad_card_list_is_explained(create: Create, gpus: str, message: str) -> None:
    with pytest.raises(SimError, match=message):
        create(gpus)


def test_misuse_of_the_controls_is_explained(create: Create, tmp_path: Path) -> None:
    sim = create("H100-80GB,T4")
    misuses: list[tuple[Callable[[], object], str]] = [
        (lambda: Simulator(tmp_path), "no usable simulator"),
        (create, "already holds"),
        (lambda: sim.details("0000:00:00.0"), "no card at"),
        (lambda: sim.fault(FIRST, "melt"), "unknown fault"),
        (lambda: sim.fault(FIRST, "xid"), "takes a number"),
        (lambda: sim.fail("nvmlTypo", 1), "no call"),
        (lambda: sim.set_mig(SECOND, True), "has no MIG"),
        (lambda: sim.make_instance(FIRST, "1g.10gb", 0), "MIG is off"),
        (lambda: sim.remove_instance(FIRST, 0), "no instance"),
        (lambda: sim.load_driver("new"), "not a driver version"),
    ]
    for misuse, message in misuses:
        with pytest.raises(SimError, match=message):
            misuse()


def test_a_reopened_simulator_reports_its_cards(create: Create) -> None:
    sim = create(mig=True)
    sim.make_instance(FIRST, "3g.40gb", 4)
    card = {"pci": FIRST, "driver": "nvidia", "migEnabled": True, "computeMode": "DEFAULT", "mpsDaemons": 0}
    instances = [{"profile": "3g.40gb", "start": 4}]
    assert Simulator(sim.root).report() == {"cards": [{**card, "instances": instances}], "harm": []}


def test_the_bus_has_the_cards_and_decoys_under_any_prefix(create: Create, tmp_path: Path) -> None:
    sim = create("T4:32")
    assert sim.addresses == sorted(set(sim.addresses))
    devices = sim.root.rename(tmp_path / "moved") / "sys/bus/pci/devices"
    kinds = {
        d.name: ((d / "vendor").read_text() + (d / "class").read_text()).split() for d in devices.iterdir()
    }
    assert sorted(pci for pci, kind in kinds.items() if kind == ["0x10de", "0x030200"]) == sim.addresses
    assert ["0x1a03", "0x030000"] in kinds.values()
    assert ["0x10de", "0x068000"] in kinds.values()
    assert (devices / FIRST).resolve().match("devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0")
    assert (devices / FIRST / "driver").resolve(strict=True).name == "nvidia"
    assert (devices / FIRST / "drm/renderD128/dev").read_text().endswith(":128\n")


def test_cards_wait_on_the_bus_for_a_driver(create: Create, connect: Connect) -> None:
    sim = create(driver=None, vm=True)
    assert "hypervisor" in (sim.root / "proc/cpuinfo").read_text()
    assert sim.report()["cards"][0]["driver"] is None
    for absent in (
        "usr/bin",
        "sys/module/nvidia",
        "proc/driver/nvidia",
        f"sys/bus/pci/devices/{FIRST}/driver",
    ):
        assert not (sim.root / absent).exists()
    sim.load_driver("570.1")
    nvml = connect(sim)
    assert nvml.SystemGetDriverVersion() == "570.1"
    assert nvml.DeviceGetVirtualizationMode(nvml.card()) == 1


def test_libraries_carry_their_sonames(create: Create) -> None:
    libraries = create().root / LIBRARIES
    sonames = {
        soname
        for library in libraries.rglob("*.so.580.65.06")
        for soname in re.findall(r"soname: \[(.*)\]", run("readelf", "-d", library).stdout)
        if library.with_name(soname).samefile(library)
    }
    assert sonames == {
        *("libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4"),
        *("libnvidia-gpucomp.so.580.65.06", "libvdpau_nvidia.so.1"),
    }


def test_a_loaded_library_does_not_follow_the_driver(create: Create, connect: Connect) -> None:
    sim = create()
    old = connect(sim)
    sim.unload_driver()
    with refused(support.DRIVER_NOT_LOADED):
        old.DeviceGetCount()
    sim.load_driver("590.44.01")
    old.Shutdown()
    with refused(support.VERSION_MISMATCH):
        old.Init()
    assert not list(sim.root.rglob("*580.65.06*"))
    assert connect(sim).SystemGetDriverVersion() == "590.44.01"


def test_a_reboot_keeps_only_the_ampere_mode(create: Create, connect: Connect) -> None:
    sim = create("H100-80GB,A30", mig=True)
    sim.make_instance(SECOND, "1g.6gb", 0)
    pid = sim.start_process(SECOND, 0)
    boot_id = sim.root / "proc/sys/kernel/random/boot_id"
    old_id, old_majors, nvml = boot_id.read_text(), majors(sim), connect(sim)
    sim.reboot()
    assert [card["migEnabled"] for card in sim.report()["cards"]] == [False, True]
    assert layout(sim, SECOND) == []
    assert not (sim.root / f"proc/{pid}").exists()
    assert boot_id.read_text() != old_id
    assert all(majors(sim)[name] != old_majors[name] for name in ("nvidia-caps", "nvidia-uvm"))
    with refused(support.DRIVER_NOT_LOADED):
        nvml.DeviceGetCount()


def test_a_shuffle_moves_indices_and_minors_but_not_identity(create: Create, connect: Connect) -> None:
    sim = create("T4:3")
    before = [sim.details(pci) for pci in sim.addresses]
    sim.reboot(shuffle=True)
    nvml = connect(sim)
    for index, (pci, old) in enumerate(zip(sim.addresses, before, strict=True)):
        card = nvml.card(pci)
        minor = nvml.DeviceGetMinorNumber(card)
        assert nvml.DeviceGetUUID(card) == old["uuid"]
        assert minor != old["minor"]
        assert nvml.DeviceGetIndex(card) not in (index, minor)
        assert f"Minor: \t {minor}\n" in (sim.root / f"proc/driver/nvidia/gpus/{pci}/information").read_text()


def test_modprobe_loads_uvm(create: Create) -> None:
    sim = create()
    before = (sim.root / "proc/devices").read_text()
    sim.unload_uvm()
    assert "nvidia-uvm" not in majors(sim)
    for _ in range(2):
        assert run(sim.root / "usr/bin/nvidia-modprobe", "-u", "-c=0").returncode == 0
        assert (sim.root / "proc/devices").read_text() == before


@pytest.mark.root
def test_device_nodes_come_and_go(create: Create) -> None:
    sim = create(mig=True)
    dev = sim.root / "dev"
    sim.make_instance(FIRST, "7g.80gb", 0)
    assert not (dev / "nvidia-caps").exists()
    capability = "/proc/driver/nvidia/capabilities/gpu0/mig/gi0/access"
    assert run("chroot", sim.root, "/usr/bin/nvidia-modprobe", "-f", capability).returncode == 0
    assert (dev / "nvidia-caps/nvidia-cap3").stat().st_rdev == os.makedev(majors(sim)["nvidia-caps"], 3)
    sim.remove_device_nodes()
    assert not list(dev.glob("nvidia*"))
    sim.create_device_nodes()
    assert (dev / "nvidiactl").stat().st_rdev == os.makedev(majors(sim)["nvidia"], 255)
    assert (dev / f"dri/by-path/pci-{FIRST}-render").is_char_device()


@pytest.mark.root
def test_an_ampere_reset_moves_the_device_node(create: Create) -> None:
    sim = create("A30")
    support.smi(sim, "-mig 1")
    assert [(n.name, os.minor(n.stat().st_rdev)) for n in sim.root.glob("dev/nvidia[0-9]")] == [
        ("nvidia1", 1)
    ]
