"""Cards that are known from the kernel alone."""

import builtins
import io
import os
import shutil
from pathlib import Path

import pytest

from hack.sim import sysfs
from partition.discovery import Bus
from partition.errors import NoDriver
from partition.vendors import all_vendors
from tests.support.machine import host_of

FIRST = "0000:3b:00.0"


class Node:
    def __init__(self, sim):
        self.sim, self.host = sim, host_of(sim)
        self.vendors = all_vendors(self.host)

    def found(self):
        return {device.address: (device, vendor) for device, vendor in Bus(self.host).cards(self.vendors)}

    def card(self, address=FIRST):
        device, vendor = self.found()[address]
        return vendor.examine(device)[0]

    def nodes(self, address=FIRST):
        card = self.card(address)
        return self.found()[address][1].device_edits(card, card.whole).nodes

    def folder(self, address=FIRST):
        return sysfs.device(self.host.sys, address)

    def rewrite(self, vendor, device, pci_class=0x030000):
        for name, value in {"vendor": vendor, "device": device, "class": pci_class}.items():
            (self.folder() / name).write_text(f"{value:#x}\n")


@pytest.fixture
def node(simulate):
    return lambda gpus: Node(simulate(gpus, driver=None))


def test_each_vendors_card_is_described_and_the_management_display_is_none(node):
    node = node("MI300X:2,Arc-A770:2,virtio")
    assert list(node.found()) == node.sim.addresses
    cards = [node.card(address) for address in node.sim.addresses]

    kernel = (node.host.proc / "sys/kernel/osrelease").read_text().strip()
    assert [(c.vendor, c.product_name, c.compute_api, c.driver_version, c.virtual) for c in cards[::2]] == [
        ("amd", "AMD Instinct MI300X OAM", "ROCm", "6.12.12", False),
        ("intel", "Intel DG2 [Arc A770]", "none", kernel, False),
        ("virtio", "Virtio 1.0 GPU", "none", kernel, True),
    ]
    assert [(c.architecture, c.whole.memory_mib, c.whole.video_encode) for c in cards[::2]] == [
        ("gfx942", 196592, "none"),
        ("", 0, "vaapi"),
        ("", 0, "none"),
    ]
    assert {(c.strategies, c.sets_time_slice, c.partitions) for c in cards} == {(("ts",), False, ())}
    assert len({card.uuid for card in cards}) == len(cards)


@pytest.mark.root
def test_a_reboot_moves_the_nodes_and_keeps_the_uuids(node):
    node = node("MI300X:2,Arc-A770,virtio")
    boots = []
    for _ in range(2):
        for address, kinds in zip(node.sim.addresses, ["amd", "amd", "render", "render"], strict=True):
            files = [(node.sim.root / f"dev/dri/by-path/pci-{address}-render").resolve()]
            files += [node.sim.root / "dev/kfd"] * (kinds == "amd")
            assert {(n.path, os.makedev(n.major, n.minor), n.mode) for n in node.nodes(address)} == {
                (f"/{file.relative_to(node.sim.root)}", file.stat().st_rdev, 0o666) for file in files
            }
        boots.append([(node.card(a).uuid, node.nodes(a)) for a in node.sim.addresses])
        node.sim.reboot(shuffle=True)
    for (uuid, nodes), (later_uuid, later_nodes) in zip(*boots, strict=True):
        assert uuid == later_uuid
        assert set(nodes).isdisjoint(later_nodes)


def test_an_amd_card_computes_only_while_kfd_has_a_node_for_it(node, tmp_path):
    node = node("MI300X:2")
    agent = node.host.sys / "class/kfd/kfd/topology/nodes/1"
    agent.rename(tmp_path / "agent")
    assert [node.card(address).compute_api for address in node.sim.addresses] == ["none", "ROCm"]
    assert (node.card().whole.memory_mib, node.card().whole.video_encode) == (196592, "none")
    assert "/dev/kfd" not in [each.path for each in node.nodes()]

    (tmp_path / "agent").rename(agent)
    assert node.card().compute_api == "ROCm"


@pytest.mark.parametrize(("version", "encoder"), [(110000, "vaapi"), (90010, "none"), (100304, "none")])
def test_an_amd_card_encodes_unless_its_architecture_cannot(node, version, encoder):
    node = node("MI300X")
    node.rewrite(0x1002, 0x744C, 0x038000)
    properties = node.host.sys / "class/kfd/kfd/topology/nodes/1/properties"
    properties.write_text(properties.read_text().replace("90402", str(version)))
    assert node.card().whole.video_encode == encoder


def test_a_poll_reads_nothing_that_the_cards_driver_answers(node, monkeypatch):
    node = node("MI300X")
    first, read, real = node.card(), set(), io.open
    device, vendor = node.found()[FIRST]

    def noting(path, *arguments, **how):
        read.add(Path(path).name)
        return real(path, *arguments, **how)

    for module in (builtins, io):  # pathlib opens through the second
        monkeypatch.setattr(module, "open", noting)
    assert vendor.recognises(device)
    assert vendor.examine(device)[0] == first
    assert read == {"dev"}


@pytest.mark.parametrize(
    "ids",
    [
        (0x1A03, 0x2000),
        (0x102B, 0x0536),
        (0x1002, 0x515E),
        (0x1414, 0x008E, 0x030200),
        (0x1DA3, 0x1020, 0x120000),
        (0x8086, 0x7D1D, 0x120000),
    ],
)
def test_consoles_and_other_accelerators_are_no_cards_even_with_a_render_node(node, ids):
    node = node("Arc-A770")
    node.rewrite(*ids)
    assert node.found() == {}


@pytest.mark.parametrize("ids", [(0x1234, 0x1111), (0x1D0F, 0x1111), (0x8086, 0x3E92), (0x1002, 0x164E)])
def test_a_display_without_a_render_node_is_no_card(node, ids):
    node = node("Arc-A770")
    node.rewrite(*ids)
    shutil.rmtree(node.folder() / "drm/renderD128")
    assert node.found() == {}


@pytest.mark.parametrize(
    ("ids", "vendor", "virtual"), [((0x15AD, 0x0405), "vmware", True), ((0xABCD, 0x0001), "other", False)]
)
def test_any_other_display_with_a_render_node_is_a_card(node, ids, vendor, virtual):
    node = node("virtio")
    node.rewrite(*ids)
    assert (node.card().vendor, node.card().virtual) == (vendor, virtual)
    assert [each.path for each in node.nodes()] == ["/dev/dri/renderD128"]


def test_virtios_nodes_are_also_found_below_the_virtio_device(node):
    node = node("virtio")
    (node.folder() / "drm").rename(node.folder() / "virtio0/drm")
    assert [each.path for each in node.nodes()] == ["/dev/dri/renderD128"]


def test_an_nvidia_card_on_nouveau_has_no_driver(node):
    node = node("Arc-A770")
    node.rewrite(0x10DE, 0x2684)
    sysfs.add_driver(node.host.sys, "nouveau")
    sysfs.set_driver(node.host.sys, FIRST, "nouveau")
    with pytest.raises(NoDriver, match="bound to nouveau, not to nvidia"):
        node.card()


def test_a_card_that_loses_its_driver_says_so_and_comes_back(node):
    node = node("Arc-A770,MI300X")
    instinct = node.sim.addresses[1]
    node.sim.set_driver(instinct, None)  # before it is first seen
    before = node.card()
    node.sim.set_driver(FIRST, None)
    for address in (FIRST, instinct):
        with pytest.raises(NoDriver, match="no driver bound"):
            node.card(address)
    node.sim.set_driver(FIRST, "i915")
    assert node.card() == before


def test_a_card_that_is_found_on_vfio_is_its_vendors(node):
    node = node("Arc-A770")
    node.sim.set_driver(FIRST, "vfio-pci")
    device, vendor = node.found()[FIRST]
    card = vendor.describe_unseen(device)
    assert (card.vendor, card.vfio_only) == ("intel", True)
