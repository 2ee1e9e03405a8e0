"""The PCI bus, its drivers, and the writes that move a function between them."""

import errno
import os
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hack.sim import MODELS, SimError, Simulator
from tests.sim import support
from tests.sim.support import FIRST, SECOND, Connect, Create, majors, refused, run
from tests.support.waiting import eventually

VARIANT = "nvgrace_gpu_vfio_pci"


def device(sim: Simulator, address: str = FIRST) -> Path:
    return sim.root / "sys/bus/pci/devices" / address


def modprobe(sim: Simulator, *arguments: str) -> subprocess.CompletedProcess[str]:
    return run((sim.root / "proc/sys/kernel/modprobe").read_text().strip(), *arguments)


def unbind(sim: Simulator, address: str = FIRST) -> None:
    (device(sim, address) / "driver/unbind").write_text(address)


def probe(sim: Simulator, address: str = FIRST) -> None:
    (sim.root / "sys/bus/pci/drivers_probe").write_text(address)


def move(sim: Simulator, override: str, address: str = FIRST) -> str | None:
    (device(sim, address) / "driver_override").write_text(f"{override}\n")
    if sim.driver_of(address):
        unbind(sim, address)
    probe(sim, address)
    return sim.driver_of(address)


def number(dev: Path) -> int:
    return os.makedev(*map(int, dev.read_text().split(":")))


def holds(sim: Simulator, pid: int, rdev: int) -> bool:
    return any(fd.stat().st_rdev == rdev for fd in sim.root.glob(f"proc/{pid}/fd/*"))


@pytest.fixture
def pool() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor() as executor:
        yield executor


@pytest.fixture
def sim(create: Create, pool: ThreadPoolExecutor) -> Iterator[Simulator]:
    """It ends before the pool, and so frees any writer in it."""
    sim = create("H100-80GB,T4")
    with sim.kernel():
        yield sim


def test_groups_neighbours_and_virtual_functions(create: Create) -> None:
    sim = create("T4,V100-16GB")
    audio, network = sim.add_audio(FIRST), sim.add_to_group(FIRST)
    members = sorted(os.listdir(device(sim) / "iommu_group/devices"))
    assert members == ["0000:3a:00.0", FIRST, audio, network]
    assert [sim.driver_of(each) for each in members] == ["pcieport", "nvidia", "snd_hda_intel", "mlx5_core"]
    sim.set_vfs(FIRST, 4)
    assert (device(sim) / "sriov_numvfs").read_text() == "4\n"
    assert not (device(sim, SECOND) / "sriov_numvfs").exists()
    with pytest.raises(FileNotFoundError):  # nothing serves it
        probe(sim)
    sim.disable_iommu()
    assert not os.listdir(sim.root / "sys/kernel/iommu_groups")
    assert not (device(sim) / "iommu_group").is_symlink()


def test_every_model_has_a_name_without_the_driver(create: Create) -> None:
    names = (create(driver=None).root / "usr/share/misc/pci.ids").read_text()
    assert all(f"\n\t{model.device_id:04x}  " in names for model in MODELS.values())


def test_modprobe_resolves_and_loads_until_a_reboot(create: Create) -> None:
    sim = create("H100-80GB:2")
    sim.use_variant_driver(SECOND)
    aliases = [f"vfio_{(device(sim, pci) / 'modalias').read_text().strip()}" for pci in sim.addresses]
    found = [modprobe(sim, "--resolve-alias", alias).stdout.split() for alias in aliases]
    assert found == [["vfio_pci"], ["vfio_pci", VARIANT]]
    for module, driver in (("vfio_pci", "vfio-pci"), (VARIANT, VARIANT)):
        link = sim.root / f"sys/module/{module}/drivers/pci:{driver}"
        assert not link.exists()
        assert modprobe(sim, module).returncode == 0
        assert link.samefile(sim.root / "sys/bus/pci/drivers" / driver)
    sim.reboot()
    assert not list(sim.root.glob("sys/*/*vfio*")) + list(sim.root.glob("sys/class/misc/vfio"))
    sim.remove_vfio_module()
    assert "not found" in modprobe(sim, "vfio_pci").stderr


@pytest.mark.root
def test_modprobe_works_in_a_read_only_chroot(create: Create, tmp_path: Path) -> None:
    sim = create()
    script = 'mount --bind -o ro "$0" "$0" && chroot "$0" /root/usr/sbin/modprobe vfio-pci'
    assert run("unshare", "--mount", "sh", "-c", script, tmp_path).returncode == 0
    assert (sim.root / "dev/vfio/vfio").stat().st_rdev == number(sim.root / "sys/class/misc/vfio/dev")


def test_a_driver_load_leaves_a_card_on_vfio_but_a_reboot_does_not(create: Create) -> None:
    sim = create("T4:2")
    sim.set_driver(FIRST, "vfio-pci")
    sim.start_vm(FIRST)
    sim.load_driver("590.44.01")
    assert [card["driver"] for card in sim.report()["cards"]] == ["vfio-pci", "nvidia"]
    sim.reboot()
    assert (sim.driver_of(FIRST), sim.override_of(FIRST)) == ("nvidia", None)
    assert not list(sim.root.glob("proc/[0-9]*"))


def test_only_a_new_session_sees_a_card_that_was_unplugged(create: Create, connect: Connect) -> None:
    sim = create("T4:2")
    old = connect(sim)
    card = old.card()
    sim.unplug(FIRST)
    assert not device(sim).is_symlink()
    assert old.DeviceGetIndex(old.card(SECOND)) == 0
    sim.plug(FIRST)
    assert (device(sim) / "iommu_group/devices" / FIRST).samefile(device(sim))
    with refused(support.GPU_IS_LOST):
        old.DeviceGetName(card)
    with refused(support.NOT_FOUND):
        old.card()
    assert (old.DeviceGetCount(), connect(sim).DeviceGetCount()) == (1, 2)


@pytest.mark.root
def test_a_card_goes_to_vfio_and_comes_back_at_its_defaults(sim: Simulator, connect: Connect) -> None:
    sim.set_compute_mode(FIRST, "PROHIBITED")
    sim.use_iommufd()
    assert move(sim, "vfio-pci") is None  # the module is not loaded
    modprobe(sim, "vfio_pci")
    probe(sim)
    assert (sim.driver_of(FIRST), sim.override_of(FIRST)) == ("vfio-pci", "vfio-pci")
    group = (device(sim) / "iommu_group").resolve().name
    nodes = {
        f"vfio/{group}": sim.root / f"sys/class/vfio/{group}/dev",
        "vfio/devices/vfio0": device(sim) / "vfio-dev/vfio0/dev",
        "iommu": sim.root / "sys/class/misc/iommu/dev",
    }
    assert all((sim.root / "dev" / node).stat().st_rdev == number(dev) for node, dev in nodes.items())
    for gone in (
        f"proc/driver/nvidia/gpus/{FIRST}",
        "dev/dri/renderD128",
        f"sys/bus/pci/drivers/nvidia/{FIRST}",
    ):
        assert not (sim.root / gone).exists()
    nvml = connect(sim)
    assert nvml.DeviceGetCount() == 1

    assert move(sim, "") == "nvidia"
    assert not (sim.root / f"dev/vfio/{group}").exists()
    with refused(support.NOT_FOUND):
        nvml.card()
    nvml.Shutdown()
    nvml.Init()
    assert (nvml.DeviceGetMinorNumber(nvml.card()), nvml.DeviceGetComputeMode(nvml.card())) == (2, 0)
    assert (sim.root / "dev/nvidia2").is_char_device()
    assert sim.writes() == [f"{kind} {FIRST}" for kind in ("unbind", "probe", "probe", "unbind", "probe")]
    assert sim.report()["harm"] == []


@pytest.mark.root
def test_writes_fail_and_probes_bind_nothing(sim: Simulator) -> None:
    modprobe(sim, "vfio_pci")
    for name, address, code in (
        ("drivers_probe", "0000:ff:00.0", errno.ENODEV),
        ("drivers/vfio-pci/unbind", FIRST, errno.ENODEV),
        ("drivers/vfio-pci/bind", FIRST, errno.ENODEV),
        ("drivers/nvidia/bind", FIRST, errno.EBUSY),
    ):
        with pytest.raises(OSError, match=os.strerror(code)):
            (sim.root / "sys/bus/pci" / name).write_text(address)
    sim.fail_probe(FIRST, "vfio-pci")
    assert [move(sim, "vfio-pci") for _ in range(2)] == [None, "vfio-pci"]
    (device(sim) / "driver_override").write_text("")
    assert sim.override_of(FIRST) == "vfio-pci"

    sim.set_vfs(SECOND, 1)
    assert move(sim, "vfio-pci", SECOND) is None
    sim.set_vfs(SECOND, 0)
    sim.use_variant_driver(SECOND)
    modprobe(sim, VARIANT)
    assert [move(sim, driver, SECOND) for driver in ("vfio-pci", VARIANT)] == [None, VARIANT]


@pytest.mark.root
def test_an_unbind_hangs_for_each_holder(sim: Simulator, pool: ThreadPoolExecutor, connect: Connect) -> None:
    def hangs_until(holder: str, let_go: Callable[[], object]) -> None:
        before = len(sim.report()["harm"])
        write = pool.submit(unbind, sim)
        eventually(lambda: len(sim.report()["harm"]) > before)
        assert sim.report()["harm"][-1].endswith(f"held by {holder}")
        assert sim.driver_of(FIRST) is None
        assert not write.done()
        let_go()
        write.result()
        probe(sim)

    sim.fault(FIRST, "busy")
    hangs_until("a process", lambda: sim.fault(FIRST, "idle"))
    pid = sim.open_card(FIRST, "Xorg")
    hangs_until("a process", lambda: sim.end_process(pid))
    sim.set_monitor(FIRST, True)
    hangs_until("a monitor", lambda: sim.set_monitor(FIRST, False))
    for daemon, holder in ((False, "persistence mode"), (True, "nvidia-persistenced")):
        sim.set_persistence(FIRST, True, daemon)
        hangs_until(holder, lambda: sim.set_persistence(FIRST, False))
    sim.set_modeset(True)
    hangs_until("nvidia_drm", lambda: sim.set_modeset(False))
    hangs_until("an NVML session", connect(sim).kill)
    sim.set_driver(FIRST, "vfio-pci")
    vm = sim.start_vm(FIRST)
    hangs_until("a VM", lambda: sim.end_process(vm))


@pytest.mark.root
def test_a_killed_writer_cancels_nothing_and_delays_no_other_card(sim: Simulator) -> None:
    with sim.hold_write("unbind", FIRST) as held:
        writer = subprocess.Popen(["sh", "-c", 'echo $0 >"$1"', FIRST, device(sim) / "driver/unbind"])
        held.wait_reached()
        writer.kill()
        assert move(sim, "", SECOND) == "nvidia"
        assert (sim.driver_of(FIRST), writer.poll()) == (None, None)
    writer.wait()
    assert not (device(sim) / "drm").exists()
    assert sim.report()["harm"] == []


@pytest.mark.root
def test_the_kernel_leaves_nothing_behind_a_hanging_write(create: Create, pool: ThreadPoolExecutor) -> None:
    sim = create()
    sim.set_monitor(FIRST, True)
    with sim.kernel():
        write = pool.submit(unbind, sim)
        eventually(lambda: sim.report()["harm"])
    assert isinstance(write.exception(), OSError)
    assert str(sim.root) not in Path("/proc/self/mountinfo").read_text()
    sim.reboot()
    assert sim.driver_of(FIRST) == "nvidia"


@pytest.mark.root
def test_holders_show_in_procfs(create: Create) -> None:
    sim = create("T4:2")
    pids = [sim.start_process(FIRST), sim.open_card(FIRST, "a"), sim.open_card(FIRST, "b", in_container=True)]
    assert all(holds(sim, pid, os.makedev(majors(sim)["nvidia"], 0)) for pid in pids)
    assert not (sim.root / f"proc/{pids[2]}/fd/3").samefile(sim.root / "dev/nvidia0")

    audio = sim.add_audio(SECOND)
    sim.set_driver(SECOND, "vfio-pci")
    with pytest.raises(SimError, match="not viable"):
        sim.start_vm(SECOND)
    sim.set_driver(audio, None)
    (group,) = sim.root.glob("sys/class/vfio/*/dev")
    assert holds(sim, sim.start_vm(SECOND), number(group))
