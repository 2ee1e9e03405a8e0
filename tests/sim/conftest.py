import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from hack.sim import Simulator
from tests.sim.mps_support import MakeMps, Mps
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


@pytest.fixture
def open_directory() -> Iterator[Path]:
    """Unlike `tmp_path`, it is short enough for a socket's address, and other users can enter it."""
    with tempfile.TemporaryDirectory(prefix="mps", dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture
def make_mps(open_directory: Path) -> Iterator[MakeMps]:
    with ExitStack() as cleanup:

        def make(sim: Simulator, devices: str = "0") -> Mps:
            pipes = Path(tempfile.mkdtemp(dir=open_directory))
            pipes.chmod(0o755)
            for pci in sim.addresses:
                cleanup.callback(sim.kill_mps, pci)
            return Mps(sim, pipes, devices, cleanup)

        yield make
