"""Cards of other vendors, beside NVIDIA's."""

import pytest

from hack.sim import SimError


def test_cards_keep_their_order_and_only_nvidias_have_its_controls(simulate):
    sim = simulate("MI300X,T4,MXC500,virtio")
    amd, t4, metax, _ = sim.addresses
    assert [sim.driver_of(a) for a in sim.addresses] == ["amdgpu", "nvidia", "metax", "virtio-pci"]
    assert [[card["pci"] for card in sim.report()[part]] for part in ("cards", "metax")] == [[t4], [metax]]
    with pytest.raises(SimError, match="not NVIDIA's"):
        sim.fault(amd, "lost")


@pytest.mark.root
def test_nvidias_driver_takes_only_its_own_nodes_with_it(simulate):
    sim = simulate("Arc-A770,T4")
    sim.unload_driver()
    modes = {node.name: node.stat().st_mode & 0o777 for node in sim.root.glob("dev/dri/render*")}
    assert modes == {"renderD129": 0o660}


@pytest.mark.parametrize(
    ("gpus", "platform", "complaint"), [("MI300X", "wsl", "only NVIDIA's"), ("T4", "dos", "native and wsl")]
)
def test_an_impossible_platform_is_refused(simulate, gpus, platform, complaint):
    with pytest.raises(SimError, match=complaint):
        simulate(gpus, platform=platform)
