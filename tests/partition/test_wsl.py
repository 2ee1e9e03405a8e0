"""NVIDIA's cards under WSL2."""

import os
import subprocess

import pytest

from partition.discovery import Bus
from partition.errors import NoDriver
from partition.nvidia.wsl import NvidiaOnWsl
from partition.vendors import all_vendors
from tests.support.machine import host_of
from tests.support.waiting import eventually


@pytest.fixture
def adapter():
    made = []

    def make(sim, hook="/hook", **options):
        made.append(NvidiaOnWsl(host_of(sim), hook, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


def sources(edits):
    return {mount.container_path: mount.host_path for mount in edits.mounts}


def store_of(wsl):
    return os.path.dirname(sources(wsl.driver_edits())["/usr/bin/nvidia-smi"])


def test_nvml_lists_the_cards_and_the_bus_gives_none(simulate):
    sim = simulate("H100-80GB,T4", platform="wsl")
    vendors = all_vendors(host_of(sim))
    found = Bus(host_of(sim)).cards(vendors)
    readings = [vendor.examine(device) for device, vendor in found]
    for vendor in vendors:
        vendor.close()

    assert {device.vendor_id for device in Bus(host_of(sim)).scan()} == {0x1414}
    assert [(d.address, d.vendor_id, d.on_bus) for d, _ in found] == [
        (a, 0x10DE, False) for a in sim.addresses
    ]
    for card, health in readings:
        assert (card.uuid, health.error) == (sim.details(card.address)["uuid"], None)
        assert (card.platform, card.strategies, card.compute_api) == ("wsl", ("ts",), "CUDA")
        assert not any((card.partitions, card.mps_supported, card.sets_time_slice, card.bare_metal))
    smi = subprocess.check_output([sim.root / "usr/bin/nvidia-smi", "-L"], text=True)
    assert all(card.uuid in smi for card, _ in readings)


def test_a_native_host_has_none(simulate, adapter):
    assert adapter(simulate()).unlisted() == []


def test_a_container_gets_dxg_and_the_store_at_its_own_path(simulate, adapter):
    sim = simulate("T4", platform="wsl")
    wsl = adapter(sim)
    card, _ = wsl.examine(wsl.unlisted()[0])
    (node,) = wsl.device_edits(card, card.whole).nodes
    assert (node.path, f"{node.major}:{node.minor}\n") == (
        "/dev/dxg",
        (sim.root / "sys/class/misc/dxg/dev").read_text(),
    )

    edits, store = wsl.driver_edits(), store_of(wsl).removeprefix(str(sim.root))
    for path in ("/usr/lib/wsl/lib/libdxcore.so", f"{store}/libcuda.so.1.1", f"{store}/nvcubins.bin"):
        assert sources(edits)[path] == f"{sim.root}{path}"
    assert f"{store}/nv_dispi.inf" not in sources(edits)
    assert edits.hooks == (("/hook", "update-ldcache", "--folder", store, "--folder", "/usr/lib/wsl/lib"),)

    plain = adapter(sim, hook=None).driver_edits()
    assert plain.hooks == ()
    assert sources(plain)["/usr/lib64/libcuda.so.1"] == f"{sim.root}{store}/libcuda_loader.so"

    os.remove(f"{sim.root}{store}/nvcubins.bin")
    with pytest.raises(NoDriver, match=r"lacks nvcubins\.bin"):
        wsl.driver_edits()


def test_a_driver_update_on_windows_is_followed_though_the_old_store_looks_newer(simulate, adapter):
    sim = simulate("T4", platform="wsl")
    wsl = adapter(sim)
    (device,), old = wsl.unlisted(), store_of(wsl)
    sim.load_driver("591.44")
    os.utime(f"{old}/libcuda.so.1.1", (2**32, 2**32))

    assert wsl.examine(device)[0].driver_version == "591.44"
    assert store_of(wsl) != old


def test_cards_appear_with_the_driver_and_stay_listed_without_it(simulate, adapter):
    sim = simulate("T4", platform="wsl", driver=None)
    wsl = adapter(sim)
    assert wsl.unlisted() == []
    sim.load_driver("580.65.06")
    (device,) = eventually(wsl.unlisted)

    sim.unload_driver()
    with pytest.raises(NoDriver, match="no NVIDIA driver store"):
        wsl.examine(device)
    assert wsl.unlisted() == [device]


def test_a_session_that_windows_ended_is_replaced(simulate, adapter):
    sim = simulate("T4", platform="wsl")
    wsl = adapter(sim)
    (device,) = wsl.unlisted()
    sim.reboot()
    with pytest.raises(NoDriver):
        wsl.examine(device)
    assert wsl.examine(device)[0].product_name == "Tesla T4"


def test_a_lost_card_hides_no_other_and_is_listed_once_it_is_back(simulate, adapter):
    sim = simulate("T4:2", platform="wsl")
    sim.fault(sim.addresses[0], "lost")
    wsl = adapter(sim, retry_s=0)
    (device,) = wsl.unlisted()
    assert device.address == sim.addresses[1]

    sim.fault(sim.addresses[0], "recover")
    wsl.examine(device)
    assert [each.address for each in wsl.unlisted()] == sim.addresses
