import time

import pytest

from partition.errors import NoDriver
from partition.nvidia.adapter import Nvidia
from partition.nvidia.driver_files import DriverFiles
from tests.support.machine import host_of


@pytest.fixture
def searched(simulate, monkeypatch):
    """A simulated host, its adapter, and a list that grows with each search of the driver root."""
    sim, searches, edits = simulate(), [], DriverFiles.edits
    monkeypatch.setattr(DriverFiles, "edits", lambda *args: searches.append(1) or edits(*args))
    nvidia = Nvidia(host_of(sim), "/hook")
    yield sim, nvidia, searches
    nvidia.close()


@pytest.fixture
def an_hour_later(monkeypatch):
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 3600 * 10**9)


def mounted(nvidia):
    return {mount.container_path for mount in nvidia.driver_edits().mounts}


@pytest.mark.usefixtures("an_hour_later")
def test_the_driver_root_is_searched_again_only_when_it_has_changed(searched):
    sim, nvidia, searches = searched
    before = mounted(nvidia)
    assert (mounted(nvidia), len(searches)) == (before, 1)

    (sim.root / "opt/bin").mkdir(parents=True)
    (sim.root / "opt/bin/nvidia-imex").touch()
    assert mounted(nvidia) - before == {"/usr/bin/nvidia-imex"}

    (library,) = sim.root.glob("usr/lib/*/libcuda.so.*.*")
    library.unlink()
    with pytest.raises(NoDriver, match="libcuda"):
        nvidia.driver_edits()


def test_what_was_changed_a_moment_ago_is_not_relied_on(searched, monkeypatch):
    sim, nvidia, searches = searched
    monkeypatch.setattr(time, "time_ns", lambda: (sim.root / "usr/bin").stat().st_ctime_ns)
    assert mounted(nvidia) == mounted(nvidia)
    assert len(searches) == 2
