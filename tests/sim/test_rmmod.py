"""The module leaves only when nothing has the driver open."""

import re

import pytest

from hack.sim import SimError
from tests.sim.support import DRIVER_NOT_LOADED, FIRST, LIBRARIES, SECOND, refused

NO_GPUS, NO_ATTACH = 1, 2


def in_use_by(clients):
    return pytest.raises(SimError, match=f"in use by {re.escape(clients)}$")


@pytest.mark.parametrize("flags", [0, NO_ATTACH, NO_GPUS])
def test_a_session_holds_the_module_until_its_last_shutdown(create, connect, flags):
    sim = create("none" if flags == NO_GPUS else "T4")
    nvml = connect(sim, flags=flags)
    nvml.InitWithFlags(flags)
    nvml.Shutdown()
    with in_use_by(f"an NVML session ({nvml.process.pid})"):
        sim.remove_module()
    nvml.DeviceGetCount()

    nvml.Shutdown()
    sim.remove_module()
    with refused(DRIVER_NOT_LOADED):
        nvml.InitWithFlags(flags)
    assert not (sim.root / "sys/module/nvidia").exists()
    assert (sim.root / LIBRARIES / "libnvidia-ml.so.1").exists()
    with pytest.raises(SimError, match="not loaded"):
        sim.remove_module()


def test_neither_a_dead_client_nor_one_of_an_earlier_module_holds_it(create, connect):
    sim = create("T4")
    connect(sim)
    sim.load_driver("590.44.01")
    connect(sim).kill()
    sim.remove_module()
    assert sim.driver_of(FIRST) is None


def test_every_simulated_client_is_named(create):
    sim = create("T4:2")
    trainer, viewer = sim.start_process(FIRST), sim.open_card(SECOND, "viewer")
    with in_use_by(f"trainer ({trainer}), viewer ({viewer})"):
        sim.remove_module()
    sim.end_process(trainer)
    sim.end_process(viewer)

    sim.set_monitor(SECOND, True)
    sim.set_persistence(FIRST, False, daemon=True)
    with pytest.raises(SimError, match=r"by dcgm-exporter \(\d+\), nvidia-persiste \(5000000\)$"):
        sim.remove_module()
    assert sim.driver_of(FIRST) == "nvidia"


def test_an_idle_mps_daemon_holds_it(create, make_mps):
    sim = create("T4")
    make_mps(sim).start()
    with in_use_by(f"an MPS daemon on {FIRST}"):
        sim.remove_module()
    sim.kill_mps(FIRST)
    sim.remove_module()
