"""How long pods take to start while the plugin is upgraded. `make bench` runs it."""

import statistics
import time
from datetime import datetime

import pytest

from tests.support.manifests import mig, shared, workload
from tests.support.release import is_replaced, plugin_pods, upgrade

pytestmark = pytest.mark.lab

UPGRADES, PODS_EACH, PACE_S = 3, 12, 0.75


def seconds_to_start(pod):
    started = pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"]
    created = pod["metadata"]["creationTimestamp"]
    return (datetime.fromisoformat(started) - datetime.fromisoformat(created)).total_seconds()


def test_start_times_during_upgrades(fresh_lab):
    lab, times = fresh_lab("H100-80GB:2,T4"), []
    for number in range(UPGRADES):
        (old,) = plugin_pods(lab)
        upgrade(lab, f"dra.releaseGrace={121 + number}")
        names = [f"pod-{number}-{n}" for n in range(PODS_EACH)]
        for n, name in enumerate(names):
            lab.apply(*workload(name, mig("1g.10gb") if n % 2 else shared("mps", 10, "1g.10gb")))
            time.sleep(PACE_S)
        lab.wait_running(*names)
        lab.until(lambda old=old: is_replaced(lab, old))
        times += map(seconds_to_start, lab.pods().values())
        lab.finish()
    assert (len(times), max(times) <= 20) == (UPGRADES * PODS_EACH, True), times
    print(
        f"\n{len(times)} pods started in {statistics.median(times)} s at the median, {max(times)} s at most"
    )
