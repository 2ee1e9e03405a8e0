"""What the webhook adds to the creation of a pod. `make bench` runs it."""

import json
import statistics
import sys

import pytest

from tests.support.by_name import asking, pod_of
from tests.support.lab import CHECKOUT

pytestmark = pytest.mark.lab

ROUNDS = 500
# Dry runs on one connection, the kinds of pod in turn, so that all meet the same noise.
TIME = f"""
import json, os, sys, time
sys.path.insert(0, {str(CHECKOUT)!r})
from dra_plugin.kube.api import Api
api, pods = Api(os.environ["KUBECONFIG"]), json.load(sys.stdin)
times = {{name: [] for name in pods}}
for _ in range({ROUNDS}):
    for name, pod in pods.items():
        started = time.perf_counter()
        stored = api.request("POST", "/api/v1/namespaces/default/pods", pod, {{"dryRun": "All"}})
        times[name].append(1000 * (time.perf_counter() - started))
        assert ("resourceClaims" in stored["spec"]) == (name != "no GPU")
print(json.dumps(times))
"""


def test_admission_times(fresh_lab):
    lab = fresh_lab("H100-80GB", "--set", "kai.enabled=true", controller=True)
    pods = {
        "no GPU": pod_of("a"),
        "by name": pod_of("a", asking(gpu_mps_percent=25)),
        "by fraction": pod_of("a", annotations={"gpu-fraction": "0.5", "gpu-fraction.limit": "0.8"}),
    }
    times = json.loads(lab.exec(sys.executable, "-c", TIME, stdin=json.dumps(pods)))
    p95 = {name: statistics.quantiles(found, n=20)[-1] for name, found in times.items()}
    for name, found in times.items():
        print(f"\n{name}: median {statistics.median(found):.1f} ms, p95 {p95[name]:.1f} ms", end="")
    assert max(p95.values()) - statistics.median(times["no GPU"]) <= 20
