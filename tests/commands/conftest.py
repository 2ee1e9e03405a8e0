import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from dra_plugin.cli.main import main


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def gpu_dra(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, where it finds none of the user's settings or credentials."""
    for name in list(os.environ):
        if name.startswith(("GPU_DRA_", "KUBE")) and name != "GPU_DRA_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def kubelet_root():
    """pytest's folders are too long for a socket's address."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def on_node(gpu_dra, kubelet_root):
    def run(sim, command, *more):
        roots = [f"--driver-root={sim.root}", f"--sys-root={sim.root}/sys", f"--proc-root={sim.root}/proc"]
        return gpu_dra(command, f"--kubelet-root={kubelet_root}", *roots, *more)

    return run
