"""The driver's rules for MIG, through the real pynvml."""

import pytest

from tests.sim import support
from tests.sim.support import FIRST, IN_USE, RESET_REQUIRED, SECOND, Connect, Create, layout, refused


def test_an_instance_lives_with_its_capability_files_and_its_handle_dies(
    create: Create, connect: Connect
) -> None:
    sim = create(mig=True)
    nvml = connect(sim)
    gi = nvml.create_instance(nvml.card(), 9, 0, 4)
    ci = nvml.GpuInstanceCreateComputeInstance(gi, 2)
    info = nvml.GpuInstanceGetInfo(gi)
    assert (info["id"], info["profileId"], info["placement"]) == (1, 9, {"start": 0, "size": 4})
    assert nvml.computes(gi, 2) == [ci]
    assert nvml.DeviceGetUUID(nvml.ComputeInstanceGetInfo(ci)["device"]).startswith("GPU-")
    assert nvml.DeviceGetUUID(nvml.DeviceGetMigDeviceHandleByIndex(nvml.card(), 0)).startswith("MIG-")
    files = sim.root / "proc/driver/nvidia/capabilities/gpu0/mig/gi1"
    assert (files / "access").read_text().startswith("DeviceFileMinor: 12\n")
    assert (files / "ci0/access").read_text().startswith("DeviceFileMinor: 13\n")
    minors = (sim.root / "proc/driver/nvidia-caps/mig-minors").read_text().splitlines()
    assert {"gpu0/gi1/ci0/access 13", "gpu31/gi14/ci7/access 4322"} <= set(minors)
    serial = sim.details(FIRST)["instances"][0]["serial"]

    with refused(IN_USE):
        nvml.GpuInstanceDestroy(gi)
    nvml.ComputeInstanceDestroy(ci)
    nvml.GpuInstanceDestroy(gi)
    assert not files.exists()
    nvml.create_instance(nvml.card(), 9, 0, 4)
    assert sim.details(FIRST)["instances"][0]["serial"] != serial
    with refused(support.INVALID_ARGUMENT):
        nvml.GpuInstanceGetInfo(gi)
    assert sim.report()["harm"] == []


def test_carving_is_refused_for_the_right_reason(create: Create, connect: Connect) -> None:
    sim = create("H100-80GB,RTX-PRO-6000")
    nvml = connect(sim)
    card = nvml.card()
    with refused(support.NOT_SUPPORTED):
        nvml.create_instance(card, 19, 0, 1)
    sim.set_mig(FIRST, True)
    nvml.create_instance(card, 20, 0, 1)
    for code, profile_id, start, size in [
        (support.INVALID_ARGUMENT, 19, 7, 1),
        (support.INVALID_ARGUMENT, 9, 4, 3),  # the slice count in place of the size
        (support.INVALID_ARGUMENT, 1, 2, 2),  # the profile's number in place of its id
        (support.INSUFFICIENT_RESOURCES, 14, 0, 2),
        (support.INSUFFICIENT_RESOURCES, 20, 1, 1),  # the only OFA engine is taken
    ]:
        with refused(code):
            nvml.create_instance(card, profile_id, start, size)
    sim.set_mig(SECOND, True)
    sim.make_instance(SECOND, "1g.24gb+me.all", 0)
    with refused(support.INSUFFICIENT_RESOURCES):  # free memory, but no decoder left
        nvml.create_instance(nvml.card(SECOND), 14, 3, 3)
    sim.make_instance(SECOND, "1g.24gb-me", 3)


def test_profile_numbers_have_gaps_and_an_end_and_can_be_hidden(create: Create, connect: Connect) -> None:
    sim = create()
    nvml = connect(sim)
    assert nvml.DeviceGetGpuInstanceProfileInfo(nvml.card(), 0)["id"] == 19
    sim.hide_profiles_when_off(FIRST)
    with refused(support.NOT_SUPPORTED):
        nvml.DeviceGetGpuInstanceProfileInfo(nvml.card(), 0)
    sim.set_mig(FIRST, True)
    assert nvml.DeviceGetGpuInstanceProfileInfo(nvml.card(), 0)["id"] == 19
    for code, number in ((support.NOT_SUPPORTED, 5), (support.INVALID_ARGUMENT, 18)):
        with refused(code):
            nvml.DeviceGetGpuInstanceProfileInfo(nvml.card(), number)


def test_only_compute_profile_7_fills_the_wide_1g_of_hopper(create: Create, connect: Connect) -> None:
    nvml = connect(create("H100-80GB,A100-80GB", mig=True))
    hopper, ampere = (nvml.create_instance(nvml.card(pci), 15, 0, 2) for pci in (FIRST, SECOND))
    sms = [nvml.GpuInstanceGetComputeInstanceProfileInfo(hopper, n, 0)["multiprocessorCount"] for n in (0, 7)]
    assert sms == [16, 26]
    with refused(support.NOT_SUPPORTED):
        nvml.GpuInstanceGetComputeInstanceProfileInfo(ampere, 7, 0)
    nvml.GpuInstanceCreateComputeInstance(hopper, 7)
    with refused(support.INSUFFICIENT_RESOURCES):
        nvml.GpuInstanceCreateComputeInstance(hopper, 0)


def test_touching_what_is_busy_is_refused_and_logged_as_harm(create: Create, connect: Connect) -> None:
    sim = create(mig=True)
    sim.make_instance(FIRST, "2g.20gb", 2, "split")
    sim.start_process(FIRST, 2)
    nvml = connect(sim)
    (gi,) = nvml.instances(nvml.card(), 14)
    busy, idle = nvml.computes(gi, 0)
    with refused(IN_USE):
        nvml.ComputeInstanceDestroy(busy)
    nvml.ComputeInstanceDestroy(idle)
    with refused(IN_USE):
        nvml.GpuInstanceDestroy(gi)
    assert nvml.DeviceSetMigMode(nvml.card(), 0) == IN_USE
    sim.fault(FIRST, "idle")
    assert nvml.DeviceSetMigMode(nvml.card(), 0) == IN_USE
    assert nvml.DeviceSetMigMode(nvml.card(), 1) == 0  # taking back a pending change is harmless
    assert len(sim.report()["harm"]) == 5
    assert layout(sim) == [("2g.20gb", 2)]


def test_any_other_live_client_keeps_a_mode_change_pending(create: Create, connect: Connect) -> None:
    sim = create()
    nvml, rival = connect(sim), connect(sim)
    card = nvml.card()
    assert nvml.DeviceSetMigMode(card, 1) == IN_USE
    assert nvml.DeviceGetMigMode(card) == [0, 1]
    rival.kill()
    sim.set_monitor(FIRST, True)
    assert nvml.DeviceSetMigMode(card, 1) == IN_USE
    sim.set_monitor(FIRST, False)
    assert nvml.DeviceSetMigMode(card, 1) == 0
    assert nvml.DeviceGetMigMode(card) == [1, 1]
    assert sim.report()["harm"] == []


@pytest.mark.parametrize("vm", [True, False])
def test_without_a_reset_ampere_changes_mode_at_the_next_boot(
    create: Create, connect: Connect, vm: bool
) -> None:
    sim = create("A100-40GB,H100-80GB", vm=vm)
    if not vm:
        sim.refuse_reset(FIRST)
    nvml = connect(sim)
    assert [nvml.DeviceSetMigMode(nvml.card(pci), 1) for pci in sim.addresses] == [RESET_REQUIRED, 0]
    assert (sim.details(FIRST)["migEnabled"], sim.details(FIRST)["migPending"]) == (False, True)
    sim.reboot()
    assert sim.details(FIRST)["migEnabled"]


def test_an_ampere_toggle_moves_the_minor(create: Create, connect: Connect) -> None:
    sim = create("A100-40GB,H100-80GB")
    nvml = connect(sim)
    for mode, minors in ((1, [2, 1]), (0, [0, 1])):
        assert [nvml.DeviceSetMigMode(nvml.card(pci), mode) for pci in sim.addresses] == [0, 0]
        assert [nvml.DeviceGetMinorNumber(nvml.card(pci)) for pci in sim.addresses] == minors
        driver = sim.root / "proc/driver/nvidia"
        assert f"Minor: \t {minors[0]}\n" in (driver / f"gpus/{FIRST}/information").read_text()
        assert {p.name for p in driver.glob("capabilities/gpu*")} == {f"gpu{minor}" for minor in minors}
