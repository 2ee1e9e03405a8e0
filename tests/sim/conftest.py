from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from hack.sim import Simulator
from tests.sim.support import Connect, Create, Nvml


@pytest.fixture
def create(tmp_path: Path) -> Create:
    """Makes a simulator. Harm is left to each test, since some here cause it on purpose."""

    def make(gpus: str = "H100-80GB", *, mig: bool = False, **options: Any) -> Simulator:
        sim = Simulator.create(tmp_path / "root", gpus, **options)
        for pci in sim.addresses if mig else []:
            sim.set_mig(pci, True)
        return sim

    return make


@pytest.fixture
def connect() -> Iterator[Connect]:
    clients: list[Nvml] = []

    def start(sim: Simulator, *, flags: int | None = 0) -> Nvml:
        clients.append(Nvml(sim))
        if flags is not None:
            clients[-1].InitWithFlags(flags)
        return clients[-1]

    yield start
    for client in clients:
        client.kill()
