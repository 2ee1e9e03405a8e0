import pytest

from tests.support.node import RunningNode


@pytest.fixture
def start_node(tmp_path):
    started = []

    def start(sim, **options):
        started.append(RunningNode(sim, tmp_path, **options).start())
        return started[-1]

    yield start
    for node in started:
        node.stop()


@pytest.fixture
def sim(simulate):
    return simulate("H100-80GB:2")


@pytest.fixture
def node(sim, start_node):
    return start_node(sim)
