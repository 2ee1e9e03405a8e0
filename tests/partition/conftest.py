import pytest

from partition.discovery import Bus
from partition.nvidia.adapter import Nvidia
from tests.support.machine import host_of


@pytest.fixture
def open_card():
    """The adapter for a simulated host, and its reading of the first card."""
    adapters = []

    def open_first(sim, hook="/hook", host=None):
        host = host or host_of(sim)
        adapters.append(Nvidia(host, hook))
        device = next(device for device in Bus(host).scan() if device.address == sim.addresses[0])
        return adapters[-1], adapters[-1].examine(device)[0]

    yield open_first
    for adapter in adapters:
        adapter.close()
