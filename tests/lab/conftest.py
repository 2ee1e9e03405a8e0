from pathlib import Path

import pytest

from hack import cluster
from hack.cluster.errors import log_tail
from tests.support import lab_api
from tests.support.lab import Lab
from tests.support.manifests import ANY_CLASS


def pytest_collection_modifyitems(items):
    """Tests marked `last` follow the cluster's others: they need other gates, or both cores."""
    places = [n for n, item in enumerate(items) if item.path.is_relative_to(Path(__file__).parent)]
    in_order = sorted((items[n] for n in places), key=lambda item: bool(item.get_closest_marker("last")))
    for place, item in zip(places, in_order, strict=True):
        items[place] = item


class Labs:
    """Keeps one cluster between tests, since only a change of gates needs another."""

    def __init__(self):
        self.lab = Lab()
        self.gates = None

    def fresh(self, gpus, *options, gates="all", controller=False):
        """The plugin must work without the controller, and the lab starts sooner."""
        options = ("--set", f"controller.enabled={controller}".lower(), *options)
        if gates != self.gates or cluster.unexpected_exits():  # so that one crash fails one test
            self.down()
        self.lab.run("reset" if self.gates else "up", "--gpus", gpus, "--gates", gates, *options)
        self.gates = gates
        lab_api.create(ANY_CLASS)
        return self.lab

    def down(self):
        if self.gates:  # a lab that someone else started is not ours to end
            self.gates = None
            self.lab.run("down")


@pytest.fixture(scope="package")
def labs():
    labs = Labs()
    yield labs
    labs.down()


@pytest.fixture
def fresh_lab(labs):
    """A node with new cards. Harm to one, or a component that exits, fails the test."""
    yield labs.fresh
    if labs.gates:
        assert labs.lab.sim.report()["harm"] == []
        exits = cluster.unexpected_exits()
        assert exits == {}, "\n".join(map(log_tail, exits))
        assert "Traceback" not in labs.lab.run("plugin", "logs") + labs.lab.run("logs", "controller")
