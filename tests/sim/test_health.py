"""Events, the recovery action, counters and persistence mode."""

import pytest

from hack.sim import Simulator
from tests.sim import support
from tests.sim.support import FIRST, SECOND, Connect, Create, refused, run, smi

ACTION, WHOLE_CARD = 230, 0xFFFFFFFF


def test_the_recovery_action_only_rises_until_a_reset(create: Create, connect: Connect) -> None:
    sim = create()
    nvml = connect(sim)
    card = nvml.card()
    assert nvml.fields(card, [ACTION, 1]) == [[0, 0], [support.NOT_SUPPORTED, 0]]
    for xid, action in ((13, 0), (109, 1), (63, 1), (79, 2), (48, 2)):
        sim.fault(FIRST, "xid", xid)
        assert nvml.fields(card, [ACTION]) == [[0, action]]
    sim.fault(FIRST, "recover")
    assert nvml.fields(card, [ACTION]) == [[0, 0]]


def test_an_older_driver_has_no_recovery_action(create: Create, connect: Connect) -> None:
    nvml = connect(create(driver="565.57.01"))
    assert nvml.fields(nvml.card(), [ACTION]) == [[support.NOT_SUPPORTED, 0]]


def test_events_name_their_instance_and_a_reset_discards_them(create: Create, connect: Connect) -> None:
    sim = create(mig=True)
    sim.make_instance(FIRST, "3g.40gb", 4)
    nvml = connect(sim)
    card, events = nvml.card(), nvml.EventSetCreate()
    nvml.DeviceRegisterEvents(card, 0x8, events)
    sim.raise_ecc(FIRST)  # before its type is registered
    nvml.DeviceRegisterEvents(card, 0x2, events)
    sim.raise_xid(FIRST, 95, start=4)
    sim.raise_ecc(FIRST)
    seen = [nvml.EventSetWait(events, 0) for _ in range(2)]
    assert [(e["eventType"], e["eventData"], e["gpuInstanceId"]) for e in seen] == [
        (0x8, 95, 2),
        (0x2, 0, WHOLE_CARD),
    ]
    assert nvml.fields(card, [ACTION]) == [[0, 0]]
    assert nvml.DeviceGetTotalEccErrors(card, 1, 0) == 3
    sim.raise_xid(FIRST, 48)
    sim.fault(FIRST, "recover")
    with refused(support.TIMEOUT):
        nvml.EventSetWait(events, 0)
    assert [nvml.DeviceGetTotalEccErrors(card, 1, counter) for counter in (0, 1)] == [0, 4]


def test_energy_grows_and_every_reset_lowers_it(create: Create, connect: Connect) -> None:
    sim = create()
    nvml = connect(sim)

    def energy() -> int:
        nvml.Shutdown()
        nvml.Init()
        return int(nvml.DeviceGetTotalEnergyConsumption(nvml.card()))

    before = energy()
    while energy() == before:
        pass
    for reset in (lambda: sim.fault(FIRST, "recover"), sim.reboot, lambda: sim.load_driver("580.65.06")):
        reset()
        assert energy() < before
        sim.raise_xid(FIRST, 48)
        before = energy()


def persistence(sim: Simulator) -> list[bool]:
    return [sim.details(pci)["persistence"] for pci in sim.addresses]


def test_without_the_socket_only_the_legacy_flag_changes(create: Create, connect: Connect) -> None:
    sim = create("T4:2")
    sim.set_persistence(SECOND, True, daemon=True)
    assert smi(sim, f"-i {sim.details(FIRST)['uuid']} -pm 1").returncode == 0
    assert persistence(sim) == [True, True]
    assert smi(sim, f"-i {FIRST},{SECOND} -pm 0").returncode == 0
    nvml = connect(sim)
    nvml.DeviceSetPersistenceMode(nvml.card(SECOND), 0)
    assert [nvml.DeviceGetPersistenceMode(nvml.card(pci)) for pci in sim.addresses] == [0, 1]
    sim.reboot()
    assert persistence(sim) == [False, False]


@pytest.mark.root
def test_through_its_socket_the_daemon_lets_go(create: Create) -> None:
    sim = create("T4")
    sim.set_persistence(FIRST, True, daemon=True)
    (process,) = sim.root.glob("proc/[0-9]*")
    assert (process / "comm").read_text() == "nvidia-persiste\n"
    script = 'mount --bind "$0/run" /var/run && "$0/usr/bin/nvidia-smi" -pm $1'
    for mode in (0, 1):
        assert run("unshare", "--mount", "sh", "-c", script, sim.root, str(mode)).returncode == 0
        assert persistence(sim) == [bool(mode)]
        assert sum(fd.samefile(sim.root / "dev/nvidia0") for fd in process.glob("fd/*")) == mode
