import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from partition.errors import HardwareError, Hung, Interrupted
from partition.worker import Worker
from tests.support.waiting import eventually


@pytest.fixture
def fifo(tmp_path):
    """Opening it for reading blocks until someone writes."""
    os.mkfifo(tmp_path / "fifo")
    return str(tmp_path / "fifo")


def ended(pid):
    return not Path(f"/proc/{pid}").exists()


def test_a_retired_worker_finishes_its_calls_then_ends(fifo):
    worker = Worker("os", deadline_s=30)
    pid = worker.call("getpid")
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(worker.call, "open", fifo, os.O_RDONLY)
        eventually(lambda: any("partner" in p.read_text() for p in Path(f"/proc/{pid}/task").glob("*/wchan")))
        assert worker.call("getpid") == pid
        worker.retire()
        os.close(os.open(fifo, os.O_WRONLY))
    assert blocked.result() > 0
    eventually(lambda: ended(pid))


def test_a_hung_call_ends_the_child(fifo):
    worker = Worker("os", deadline_s=2)
    pid = worker.call("getpid")
    with pytest.raises(Hung):
        worker.call("open", fifo, os.O_RDONLY)
    eventually(lambda: ended(pid))


def test_a_bug_fails_one_call_and_a_crash_retires_the_worker():
    worker = Worker("os", deadline_s=30)
    with pytest.raises(HardwareError, match="failed in stat"):
        worker.call("stat", "/no/such/file")
    with pytest.raises(Interrupted):
        worker.call("_exit", 1)
    assert worker.retired
