"""The threads that serve the kubelet's calls."""

import threading

import pytest

from dra_plugin.threads import ShrinkingPool
from tests.support.waiting import eventually


def alive(name):
    return sum(thread.name == name for thread in threading.enumerate())


def burst(pool, count):
    together = threading.Barrier(count, timeout=30)
    return sorted(future.result() for future in [pool.submit(together.wait) for _ in range(count)])


def test_the_threads_of_a_burst_end_and_the_next_burst_gets_new_ones():
    with ShrinkingPool(8, "burst", spare_s=0.01) as pool:
        for _ in range(2):
            assert burst(pool, 8) == list(range(8))
            eventually(lambda: alive("burst") == 0)


def test_a_trickle_of_work_does_not_keep_them_all():
    with ShrinkingPool(8, "trickle", spare_s=0.3) as pool:
        burst(pool, 8)
        eventually(lambda: pool.submit(alive, "trickle").result() <= 2)


def test_work_beyond_the_limit_waits_and_a_shutdown_finishes_it():
    go = threading.Event()
    with ShrinkingPool(2, "full") as pool:
        futures = [pool.submit(go.wait, timeout=30) for _ in range(6)]
        assert alive("full") == 2
        pool.shutdown(wait=False)
        go.set()
    assert [future.result(0) for future in futures] == [True] * 6
    assert alive("full") == 0
    with pytest.raises(RuntimeError, match="no more work"):
        pool.submit(int)


def test_an_error_reaches_the_caller_and_costs_no_thread():
    with ShrinkingPool(1, "error") as pool:
        with pytest.raises(ValueError, match="seven"):
            pool.submit(int, "seven").result(30)
        assert pool.submit(int, "7").result(30) == 7


def test_no_work_is_lost_to_a_thread_that_is_just_ending():
    with ShrinkingPool(2, "ending", spare_s=0.00002) as pool:
        assert [pool.submit(int, n).result(30) for n in range(2000)] == list(range(2000))
