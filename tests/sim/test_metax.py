"""The simulated libmxsml, called as a C program would call it."""

import ctypes
import errno
import subprocess
import sys

import pytest

from hack.sim import metax
from hack.sim.errors import SimError

NOT_SUPPORTED, WRITE_ERROR, BAD_DEVICE = 3, 5, 6
FIRST, SECOND = 1, 0  # the library's indexes run against the bus


@pytest.fixture
def sim(create):
    return create("MXC500:2")


@pytest.fixture
def library(sim):
    loaded = ctypes.CDLL(str(sim.root / metax.LIBRARY), use_errno=True)
    assert loaded.mxSmlSetSgpuToggle(FIRST, 1) == BAD_DEVICE
    assert (loaded.mxSmlInit(), loaded.mxSmlGetDeviceCount()) == (0, 2)
    assert loaded.mxSmlSetSgpuToggle(FIRST, 1) == 0
    return loaded


def make(library, memory=128, compute=1, index=FIRST):
    return library.mxSmlCreateSgpu(index, memory, compute, ctypes.byref(ctypes.c_uint()))


def cards(sim):
    return metax.report(sim.root)["cards"]


def test_a_quota_must_fit_and_keep_to_the_step(sim, library):
    assert make(library, index=SECOND) == NOT_SUPPORTED
    assert make(library, 60 * 1024, 90) == 0
    for memory, compute, cause in (
        (200, 1, errno.EINVAL),
        (0, 1, errno.EINVAL),
        (4096 + 128, 1, errno.ENOSPC),
        (128, 11, errno.ENOSPC),
    ):
        assert (make(library, memory, compute), ctypes.get_errno()) == (WRITE_ERROR, cause)
    assert make(library, 4096, 10) == 0
    assert [(s["compute"], s["memoryMiB"]) for s in cards(sim)[0]["sgpus"]] == [(90, 61440), (10, 4096)]


def test_a_card_takes_sixteen(library):
    assert [make(library) for _ in range(17)] == [0] * 16 + [WRITE_ERROR]


def test_minors_are_node_wide_and_reused(sim, library):
    library.mxSmlSetSgpuToggle(SECOND, 1)
    for index in (FIRST, SECOND, FIRST):
        make(library, index=index)
    assert library.mxSmlRemoveSgpu(FIRST, 0) == 0
    assert not (sim.root / "sys/class/mxcd/sgpu000").exists()
    make(library, index=SECOND)
    assert [[(s["id"], s["minor"]) for s in c["sgpus"]] for c in cards(sim)] == [[(1, 2)], [(0, 1), (1, 0)]]
    assert (sim.root / "sys/class/mxcd/sgpu002/dev").read_text() == f"{metax.CHARACTER_MAJORS['sgpu']}:2\n"


def test_what_is_in_use_is_refused_and_logged(sim, library):
    first, second = (card["pci"] for card in cards(sim))
    make(library)
    assert library.mxSmlSetSgpuToggle(FIRST, 0) == WRITE_ERROR
    pid = metax.start_process(sim.root, first, 0)
    metax.start_process(sim.root, second)
    assert (library.mxSmlRemoveSgpu(FIRST, 0), ctypes.get_errno()) == (WRITE_ERROR, errno.EBUSY)
    assert library.mxSmlSetDeviceSchedClass(FIRST, 1) == WRITE_ERROR
    assert library.mxSmlSetSgpuToggle(SECOND, 1) == WRITE_ERROR
    assert sim.report()["harm"] == [
        f"{first}: turned sGPU off with instances present",
        f"{first}: removed an sGPU that is in use",
        f"{first}: changed the scheduling class under a process",
        f"{second}: changed the sGPU mode under a process",
    ]
    metax.end_process(sim.root, first, pid)
    assert (library.mxSmlRemoveSgpu(FIRST, 0), library.mxSmlSetSgpuToggle(FIRST, 0)) == (0, 0)


def test_state_outlives_a_killed_client_and_not_a_reboot(sim, library):
    script = (
        "import ctypes, sys; mx = ctypes.CDLL(sys.argv[1]); mx.mxSmlInit();"
        "mx.mxSmlCreateSgpu(1, 256, 5, ctypes.byref(ctypes.c_uint())); mx.mxSmlSetSgpuAlias(1, 0, b'mine')"
    )
    with (
        metax.hold(sim.root, "mxSmlSetSgpuAlias") as held,
        subprocess.Popen([sys.executable, "-c", script, sim.root / metax.LIBRARY]) as client,
    ):
        try:
            held.wait_reached()
        finally:
            client.kill()
    assert cards(sim)[0]["sgpus"] == [{"id": 0, "minor": 0, "alias": "sgpu0", "compute": 5, "memoryMiB": 256}]
    assert make(library) == 0
    sim.reboot()
    assert [(card["sgpuEnabled"], card["sgpus"]) for card in cards(sim)] == [(False, [])] * 2
    assert [entry.name for entry in (sim.root / "sys/class/mxcd").iterdir()] == ["mxcd"]


def test_a_call_fails_as_often_as_asked(sim, library):
    metax.fail(sim.root, "mxSmlCreateSgpu", code=23, times=2)
    assert [make(library) for _ in range(3)] == [23, 23, 0]
    with pytest.raises(SimError, match="no call 'mxSmlCreate'"):
        metax.fail(sim.root, "mxSmlCreate")
