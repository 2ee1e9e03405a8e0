"""The node's half of the plugin, over the simulator. Claims are handed to it directly."""

import json
import threading

from dra_plugin.model.names import card_name, device_name
from dra_plugin.model.refusal import Reason, Refusal
from dra_plugin.model.terms import Layout, Policy, Terms
from dra_plugin.node.housekeeping import Housekeeping
from dra_plugin.node.service import Node, Settings
from dra_plugin.threads import Deadline, Loops
from partition.errors import HardwareError
from partition.nvidia.adapter import Nvidia
from tests.support.claims import POOL, allocated
from tests.support.machine import host_of
from tests.support.waiting import eventually

GRACE_S = 120
NEVER_S = 3600  # the tests poll and keep house themselves, unless they ask otherwise


class Claims:
    def __init__(self, terms):
        self.by_name = {}
        self.current_terms = terms
        self.reachable = True
        self.reads = []

    def claim(self, ref, deadline):
        self._check()
        self.reads.append(ref.name)
        return self.by_name.get(ref.name)

    def claims_with(self, uids, deadline):
        self._check()
        return [claim for claim in self.by_name.values() if claim["metadata"]["uid"] in uids]

    def terms(self, deadline):
        return self.current_terms

    def _check(self):
        if not self.reachable:
            raise Refusal(Reason.UNAVAILABLE, "no answer from the API server")


class RunningNode:
    def __init__(self, sim, folder, pinned=False, layout=Layout.COMBINED, poll=NEVER_S, call_deadline_s=30):
        self.sim = sim
        self.settings = Settings(POOL, folder / "state", folder / "cdi", poll, GRACE_S)
        self.claims = Claims(Terms(Policy(pinned=pinned), layout))
        self.call_deadline_s = call_deadline_s
        self.now = 0.0

    def start(self, wait=True):
        host = host_of(self.sim)
        self.loops = Loops()
        self.vendor = Nvidia(host, "/hook", self.call_deadline_s)
        self.node = Node(self.settings, host, [self.vendor], self.claims, changed=lambda: None)
        self.housekeeping = Housekeeping(self.node.parts, GRACE_S, lambda: self.now)
        before = set(threading.enumerate())
        self.node.start(self.loops)
        self.threads = [
            t for t in set(threading.enumerate()) - before if t.name.startswith(("card", "house"))
        ]
        if wait:
            eventually(lambda: self.node.offers(self.claims.current_terms) is not None)
            assert self.node.kept_house.wait(30)
        return self

    def stop(self):
        self.loops.stopping.set()
        for thread in self.threads:
            thread.join()
        self.vendor.close()
        assert self.loops.crashed == []

    def restart(self):
        self.stop()
        self.start()

    def reboot(self):
        self.stop()
        self.sim.reboot(shuffle=True)
        for path in self.settings.cdi_dir.glob("*"):
            path.unlink()
        self.start()

    def card(self, index):
        return card_name(self.sim.addresses[index])

    def allocate(self, name, *results, configs=()):
        ref, self.claims.by_name[name] = allocated(name, *results, configs=configs)
        return ref

    def prepare(self, ref, seconds=30):
        return self.node.prepare(ref, Deadline(seconds))

    def unprepare(self, ref, seconds=30):
        self.node.unprepare(ref, Deadline(seconds))

    def hold(self, name, *results):
        ref = self.allocate(name, *results)
        self.prepare(ref)
        return ref

    def poll(self):
        inventory = self.node.parts.inventory
        for slot in inventory.slots():
            try:
                inventory.read(slot)
            except HardwareError:
                continue

    def keep_house(self, after=0):
        self.now += after
        self.poll()
        self.housekeeping.run_once()

    def open_offers(self):
        self.poll()
        offered = self.node.offers(self.claims.current_terms)
        return [device_name(c.card, o.placement) for c in offered for o in c.offers if not o.blocked]

    def records(self):
        return sorted(path.stem for path in (self.settings.state_dir / "claims").glob("*.json"))

    def specs(self):
        paths = sorted(self.settings.cdi_dir.glob("*"))
        return {path.stem.partition("_")[2]: json.loads(path.read_text()) for path in paths}

    def nodes(self, ref):
        """The claim's own device nodes, as path: (major, minor)."""
        devices = self.specs()[ref.uid]["devices"]
        return {
            n["path"]: (n["major"], n["minor"]) for d in devices for n in d["containerEdits"]["deviceNodes"]
        }

    def assert_nothing_left(self):
        assert (self.records(), self.specs()) == ([], {})
        assert [(c["migEnabled"], c["instances"]) for c in self.sim.report()["cards"]] == [
            (False, []) for _ in self.sim.addresses
        ]
