"""nvidia-smi as an administrator uses it on the node."""

import re

from tests.sim.support import FIRST, SECOND, Create, layout, smi


def test_it_lists_the_driver_the_cards_and_the_mig_devices(create: Create) -> None:
    sim = create("H100-80GB,T4")
    sim.set_mig(FIRST, True)
    sim.make_instance(FIRST, "2g.20gb", 0, "split")
    sim.make_instance(FIRST, "1g.10gb", 2)
    sim.make_instance(FIRST, "3g.40gb", 4, "none")
    assert re.search(r"Driver Version: 580.65.06\n.*\n.*H100.*Enabled\n.*Tesla T4", smi(sim).stdout)
    assert re.sub(r"-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "", smi(sim, "-L").stdout).splitlines() == [
        "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU)",
        "  MIG 1c.2g.20gb  Device  0: (UUID: MIG)",
        "  MIG 1c.2g.20gb  Device  1: (UUID: MIG)",
        "  MIG 1g.10gb     Device  2: (UUID: MIG)",
        "GPU 1: Tesla T4 (UUID: GPU)",
    ]


def test_it_carves_and_clears_a_card(create: Create) -> None:
    sim = create("T4,H100-80GB")
    uuid = sim.details(SECOND)["uuid"]
    for command in (
        f"-i {SECOND} -mig 1",
        f"mig -i {uuid} -cgi 1g.20gb:2 -C",
        "mig -i 1 -cgi 9",
        "mig -gi 2 -cci",
    ):
        assert smi(sim, command).returncode == 0, command
    computes = [[ci["profileId"] for ci in gi["computeInstances"]] for gi in sim.details(SECOND)["instances"]]
    assert computes == [[7], [2]]
    assert re.search(r"MIG 3g.40gb +9 +2 +4:4", smi(sim, "mig -lgi").stdout)
    assert re.search(r"MIG 1g.10gb +19 +2/7", smi(sim, "mig -lgip").stdout)
    assert smi(sim, "mig -dgi").returncode == 19
    assert [smi(sim, f"mig {action} -gi 2").returncode for action in ("-dci", "-dgi")] == [0, 0]
    assert layout(sim, SECOND) == [("1g.20gb", 2)]
    assert [smi(sim, command).returncode for command in ("mig -dci", "mig -dgi", "-i 1 -mig 0")] == [0, 0, 0]
    assert not sim.details(SECOND)["migEnabled"]


def test_order_matters_when_the_driver_places(create: Create) -> None:
    sim = create("A100-40GB:2", mig=True)
    assert "Insufficient Resources" in smi(sim, "mig -i 0 -cgi 19,19,14,9").stdout
    assert smi(sim, "mig -i 1 -cgi 9,19,19,14").returncode == 0


def test_a_pending_mode_is_only_a_warning(create: Create) -> None:
    result = smi(create("A30", vm=True), "-mig 1")
    assert result.returncode == 0
    assert re.fullmatch(r"Warning: MIG mode is in pending enable state .*\nAll done.\n", result.stdout)


def test_bad_commands_fail(create: Create) -> None:
    sim = create()
    statuses = {"--nope": 2, "-mig 2": 2, "mig": 2, "-i": 2, "-i 1 -L": 6, "mig -lgi": 6}
    assert {command: smi(sim, command).returncode for command in statuses} == statuses
