"""The plugin with the real MPS supervisor, which comes and goes."""

import signal
from pathlib import Path

import pytest

from dra_plugin.model.refusal import Refusal
from tests.support.claims import CARD, share
from tests.support.supervisor import running_supervisor
from tests.support.waiting import eventually

pytestmark = pytest.mark.root

MPS = f"{CARD}-mps"


@pytest.fixture
def supervisor(sim):
    with running_supervisor(sim) as running:
        yield running


@pytest.fixture
def node(sim, supervisor, start_node):
    return start_node(sim, supervisor=supervisor)


def shm(node, ref):
    return Path(next(m["hostPath"] for m in node.edits(ref)["mounts"] if m["containerPath"] == "/dev/shm"))


def test_a_namespace_never_inherits_the_shared_memory_of_one_that_left_while_it_was_down(node, supervisor):
    red = node.hold("red", share(MPS), namespace="red")
    (shm(node, red) / "secret").touch()
    supervisor.end(signal.SIGTERM)
    node.unprepare(red)
    with pytest.raises(Refusal, match="MPS supervisor does not answer"):
        node.hold("blue", share(MPS), namespace="blue")

    supervisor.start()
    assert not (shm(node, node.hold("blue", share(MPS), namespace="blue")) / "secret").exists()


def test_a_container_created_just_before_the_supervisor_ends_finds_all_of_its_mounts(node, supervisor):
    ref = node.hold("created", share(MPS, 25))
    sources = [Path(mount["hostPath"]) for mount in node.edits(ref)["mounts"]]
    assert [path for path in sources if path.name.startswith(ref.uid)]
    supervisor.end(signal.SIGKILL)
    node.keep_house()
    assert node.specs() == {}
    assert [path for path in sources if not path.exists()] == []

    node.unprepare(ref)
    assert [path for path in sources if path.name.startswith(ref.uid) and path.exists()] == []


def test_no_container_is_created_without_its_daemon_and_a_restart_is_reported_once(node, supervisor):
    ref = node.hold("before", share(MPS, 25))
    node.keep_house()
    supervisor.end(signal.SIGTERM)
    node.keep_house()
    assert node.specs() == {}

    supervisor.start()
    eventually(lambda: [daemon for daemon in supervisor.daemons() if daemon.answering])
    node.keep_house()
    assert list(node.specs()) == [ref.uid]
    node.hold("after", share(MPS, 25))
    node.restart()
    assert node.claims.events == [("before", "MPSDaemonRestarted")]
