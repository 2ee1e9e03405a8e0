"""A node under WSL2, whose cards are on no bus."""

import pytest

from tests.support.manifests import WHOLE, shared, workload

pytestmark = pytest.mark.lab


def test_pods_get_a_card_through_dxg_whole_and_in_shares(fresh_lab):
    lab = fresh_lab("H100-80GB:2", "--platform", "wsl")
    names = [f"gpu-0000-{bus}-00-0{kind}" for bus in ("3b", "3c") for kind in ("", "-ts")]
    assert sorted(lab.offers()) == names

    lab.apply(*workload("whole", WHOLE), *workload("share", shared("ts", 50)))
    lab.wait_running("whole", "share")

    # One node serves all cards, so each pod sees both.
    cards = [lab.sim.details(address)["uuid"] for address in lab.sim.addresses]
    listing = [f"GPU {n}: NVIDIA H100 80GB HBM3 (UUID: {uuid})" for n, uuid in enumerate(cards)]
    for pod in ("whole", "share"):
        assert lab.shell(pod, "nvidia-smi -L").splitlines() == listing
        assert lab.shell(pod, "id -u; ls /dev | grep -E 'dxg|nvidia|dri'").split() == ["1000", "dxg"]
    lab.finish()
