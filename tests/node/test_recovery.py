"""Crashes, reboots, damaged records and a driver that changes under the plugin."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from dra_plugin.model.claims import ClaimRef
from dra_plugin.model.refusal import Refusal
from dra_plugin.node.cdi import Specs
from dra_plugin.node.records import CardRecord, ClaimRecord, Store
from partition.nvidia.adapter import Nvidia
from tests.support.claims import CARD, config, share
from tests.support.killing import run_killed
from tests.support.machine import layout
from tests.support.node import NoDaemons
from tests.support.waiting import eventually

PCI = "0000:3b:00.0"
SMALL = f"{CARD}-mig-1g10gb-6"
FIXTURES = Path(__file__).parent.parent / "fixtures/records-v1"
EFFECTS = {
    Store: ["save", "delete"],
    Specs: ["write", "remove"],
    Nvidia: ["set_partitioned", "create", "destroy", "set_compute_mode", "set_time_slice"],
    NoDaemons: ["ensure", "stop"],
}


@pytest.mark.parametrize("then", ["prepare", "release", "reboot"])
@pytest.mark.slow
def test_a_kill_after_any_step_of_prepare_and_release_ends_in_agreement(node, sim, then):
    ref = node.allocate("a", SMALL)

    def both():
        node.prepare(ref)
        node.unprepare(ref)

    for step in itertools.count():
        if not run_killed(EFFECTS, step, both):
            break
        node.reboot() if then == "reboot" else node.restart()
        if then != "release":
            node.prepare(ref)
            assert (layout(sim), len(node.nodes(ref))) == ((True, [("1g.10gb", 6)]), 3)
        node.unprepare(ref)
        node.assert_nothing_left()
    assert step >= 10


@pytest.mark.parametrize("then", ["prepare", "release"])
@pytest.mark.parametrize("device", [f"{CARD}-mps", f"{CARD}-ts", f"{SMALL}-mps"])
@pytest.mark.slow
def test_a_kill_after_any_step_of_a_share_leaves_no_daemon_or_setting_behind(node, sim, device, then):
    long = [config("GpuConfig", sharing={"timeSlicingConfig": {"interval": "Long"}})]
    ref = node.allocate("a", share(device, 50), configs=long if device.endswith("ts") else [])

    def state():
        details = sim.details(PCI)
        return details["computeMode"], details["timeSlice"], layout(sim), len(node.supervisor.specs)

    untouched = state()
    node.prepare(ref)
    shared = state()
    node.unprepare(ref)
    for step in itertools.count():
        if not run_killed(EFFECTS, step, lambda: (node.prepare(ref), node.unprepare(ref))):
            break
        node.stop(close=False)
        node.start(vendor=node.vendor)
        if then == "prepare":
            node.prepare(ref)
            assert state() == shared != untouched
        node.unprepare(ref)
        assert state() == untouched
        node.assert_nothing_left()
    assert step >= 9


def test_a_kill_after_the_intent_leaves_a_pinned_instance_in_place(sim, start_node):
    sim.set_mig(PCI, True)
    sim.make_instance(PCI, "1g.10gb", 6)
    node = start_node(sim, pinned=True)
    ref = node.allocate("a", SMALL)

    assert run_killed(EFFECTS, 0, lambda: node.prepare(ref))
    node.restart()
    node.unprepare(ref)
    assert (node.records(), sim.changes()) == ([], [])


def test_a_start_rewrites_specs_removes_strays_and_changes_no_card(node, sim):
    node.hold("a", SMALL)
    specs, changes = node.specs(), sim.changes()
    node.stop()
    cdi = node.settings.cdi_dir
    (cdi / "gpu.deckhouse.io-claim_uid-a.json").rename(cdi / "gpu.deckhouse.io-claim_stray.json")
    (cdi / "nvidia.com-gpu_theirs.json").write_text("{}")

    node.start()
    assert (node.specs(), sim.changes()) == (specs | {"theirs": {}}, changes)


def test_after_a_reboot_names_keep_their_cards_and_specs_get_the_new_numbers(node, sim):
    refs = [node.hold("a", SMALL), node.hold("b", node.card(1))]
    ids, before = [node.prepare(ref) for ref in refs], node.specs()
    node.reboot()

    with pytest.raises(Refusal, match="DeviceConflict"):
        node.hold("intruder", CARD)
    assert [node.prepare(ref) for ref in refs] == ids
    assert node.specs() != before
    for ref, address in zip(refs, sim.addresses, strict=True):
        assert f"/dev/nvidia{sim.details(address)['minor']}" in node.nodes(ref)


def test_what_stands_on_a_placement_after_a_reboot_is_not_taken_for_ours(node, sim):
    ref = node.hold("a", SMALL)
    node.reboot()
    sim.set_mig(PCI, True)
    sim.make_instance(PCI, "1g.10gb", 6)
    sim.start_process(PCI, start=6)

    with pytest.raises(Refusal, match="DeviceBusy"):
        node.prepare(ref)
    node.unprepare(ref)
    assert (node.records(), layout(sim)) == ([], (True, [("1g.10gb", 6)]))


def test_a_claim_deleted_during_a_reboot_is_released_at_once(node):
    node.hold("a", SMALL)
    del node.claims.by_name["a"]
    node.reboot()
    node.assert_nothing_left()


def test_a_held_partition_is_carved_again_after_a_driver_reload(node, sim):
    ref = node.hold("a", SMALL)
    sim.load_driver("595.45.04")
    assert layout(sim) == (False, [])
    node.keep_house()
    assert (layout(sim), len(node.nodes(ref))) == ((True, [("1g.10gb", 6)]), 3)


def test_a_spec_is_withheld_while_another_instance_stands_in_its_partitions_place(node, sim):
    ref = node.hold("a", SMALL)
    node.keep_house()
    sim.remove_instance(PCI, 6)
    sim.make_instance(PCI, "3g.40gb", 4)
    node.keep_house()
    assert (node.specs(), layout(sim)) == ({}, (True, [("3g.40gb", 4)]))
    sim.remove_instance(PCI, 4)
    node.keep_house()
    assert len(node.nodes(ref)) == 3


def test_a_process_that_started_after_a_kill_in_prepare_is_not_taken_for_the_tenants(node, sim):
    ref = node.allocate("a", CARD)
    assert run_killed(EFFECTS, 0, lambda: node.prepare(ref))
    sim.fault(PCI, "busy")
    node.restart()
    with pytest.raises(Refusal, match="DeviceBusy"):
        node.prepare(ref)
    assert node.specs() == {}


@pytest.mark.parametrize(
    "content",
    ["", '{"version": 1, "uid": "uid-a", "na', '{"version": 2}', "[]", '{"version": 1}', "\0" * 300],
)
def test_an_unreadable_record_is_rebuilt_from_its_claim_and_kept_for_the_operator(node, content):
    ref = node.hold("a", SMALL)
    node.stop()
    folder = node.settings.state_dir / "claims"
    (folder / "uid-a.json").write_text(content)
    (folder / "uid-gone.json").write_text(content)

    node.start()
    assert [path.read_text() for path in folder.glob("*.unreadable-*")] == [content] * 2
    with pytest.raises(Refusal, match="DeviceConflict"):
        node.hold("b", CARD)
    node.unprepare(ref)
    node.assert_nothing_left()


def test_nothing_is_handed_out_until_an_unreadable_record_is_explained(sim, start_node):
    node = start_node(sim, poll=0.02)
    node.hold("a", CARD)
    node.stop()
    (node.settings.state_dir / "claims/uid-a.json").write_text("")
    node.claims.reachable = False
    node.start(wait=False)

    with pytest.raises(Refusal, match="unreadable record"):
        node.prepare(node.allocate("b", CARD), seconds=0.2)
    assert node.node.offers(node.claims.current_terms) is None
    node.claims.reachable = True
    with pytest.raises(Refusal, match="DeviceConflict"):
        node.hold("b", CARD)


def test_an_unreadable_card_record_costs_only_the_baseline(node, sim):
    ref = node.hold("a", SMALL)
    node.stop()
    (node.settings.state_dir / f"cards/{CARD}.json").write_text("{")
    node.start()
    node.unprepare(ref)
    assert layout(sim) == (True, [])


@pytest.mark.parametrize(("folder", "kind"), [("claims", ClaimRecord), ("cards", CardRecord)])
def test_records_of_format_1_open_whole(tmp_path, folder, kind):
    shutil.copytree(FIXTURES / folder, tmp_path / "old")
    records, unreadable = Store(tmp_path / "old", kind).load()
    assert (len(records), unreadable) == (1, [])

    Store(tmp_path / "new", kind).save(records[0])
    (path,) = (FIXTURES / folder).iterdir()
    before = json.loads(path.read_text())
    assert without_newer_fields(json.loads((tmp_path / "new" / path.name).read_text()), before) == before


def without_newer_fields(new, old):
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_newer_fields(new[key], old[key]) for key in new.keys() & old.keys()}
    if isinstance(new, list) and isinstance(old, list):
        return [without_newer_fields(*pair) for pair in zip(new, old, strict=True)]
    return new


def test_a_record_with_a_missing_and_an_unknown_field_loads_and_unprepares(node):
    node.hold("a", SMALL)
    node.stop()
    path = node.settings.state_dir / "claims/uid-a.json"
    record = json.loads(path.read_text())
    del record["leaving"], record["holdings"][0]["keep"]
    record["added_later"] = record["holdings"][0]["added_later"] = 1
    path.write_text(json.dumps(record))
    node.claims.by_name.clear()

    node.start()
    node.unprepare(ClaimRef("team", "a", "uid-a"))
    node.assert_nothing_left()


def test_specs_follow_a_driver_upgrade_without_a_restart(node, sim):
    node.hold("before", CARD)
    sim.load_driver("595.45.04")
    node.hold("after", node.card(1))
    node.keep_house()

    for spec in node.specs().values():
        paths = [mount["hostPath"] for mount in spec["containerEdits"]["mounts"]]
        assert all(Path(path).exists() for path in paths)
        assert any(path.endswith("libcuda.so.595.45.04") for path in paths)


def test_a_node_with_no_driver_says_so_and_offers_its_cards_once_there_is_one(simulate, start_node, caplog):
    sim = simulate("T4", driver=None)
    node = start_node(sim, poll=0.02)
    assert node.node.summary() == f"{PCI}: card {PCI} has no driver bound"
    with pytest.raises(Refusal, match="has no driver"):
        node.hold("a", CARD)

    sim.load_driver("580.65.06")
    eventually(lambda: node.node.summary() == f"{PCI}: Tesla T4")
    node.hold("a", CARD)


def test_a_node_with_no_gpu_says_so(simulate, start_node):
    node = start_node(simulate("none"))
    assert (node.node.summary(), node.open_offers()) == ("no GPU on this node", [])


@pytest.mark.slow
def test_a_hung_call_costs_its_own_claim_alone(sim, start_node):
    node = start_node(sim, call_deadline_s=3)
    with sim.hold("nvmlDeviceCreateGpuInstanceWithPlacement", PCI):
        with pytest.raises(Refusal, match="did not answer within 3 s"):
            node.hold("a", SMALL)
        node.unprepare(node.hold("b", f"{node.card(1)}-mig-1g10gb-6"))
    node.unprepare(node.hold("a", SMALL))
    node.assert_nothing_left()
