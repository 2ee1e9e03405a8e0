"""The figures of docs/performance.md, on eight simulated H100s. `make bench` runs it."""

import collections
import json
import re
import statistics
import sys
import time

import pytest

from tests.support.lab import CHECKOUT
from tests.support.processes import cpu_seconds, memory_mib, peak_mib, product_processes, seconds_since_boot

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1200)]

CARVE = "nvmlDeviceCreateGpuInstanceWithPlacement"
IDLE_S, CHURN_S = 60, 60
EACH_KIND, WATCHES = 24, 50
# All that the plugin may write, but for its Node's labels: the kubelet writes there too.
_WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:resourceslices|resourceclaims|physicalgpus|events)"'
    r'.*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)$',
    re.M,
)
_PHASES = re.compile(r'^gpu_dra_prepare_phase_duration_seconds_sum\{.*phase="(\w+)".*\} (\S+)$', re.M)
_SERVER_CPU = re.compile(r"^process_cpu_seconds_total (\S+)$", re.M)


@pytest.fixture(scope="module")
def lab(labs):
    lab = labs.fresh("H100-80GB:8")
    yield lab
    assert lab.sim.report()["harm"] == []


def load(lab, *scenario):
    command = ("env", "-C", str(CHECKOUT), sys.executable, "-m", "tests.support.load", *map(str, scenario))
    return json.loads(lab.exec(*command))


def report(title, figures):
    print(f"\n{title}: {json.dumps(figures)}")


def phase_seconds(lab):
    found = collections.Counter()
    for name, seconds in _PHASES.findall(lab.run("plugin", "metrics")):
        found[name] += float(seconds)
    return found


def cpu_percent(processes, action):
    before, start = {role: cpu_seconds(folder) for role, folder in processes.items()}, time.monotonic()
    action()
    spent = time.monotonic() - start
    return {
        role: round((cpu_seconds(processes[role]) - was) / spent * 100, 2) for role, was in before.items()
    }


def test_whole_cards(lab):
    report("whole cards", load(lab, "whole_cards", 20))
    processes = product_processes(lab)
    report("RSS, MiB", {role: memory_mib(folder, "Rss") for role, folder in processes.items()})
    report("PSS, MiB", {role: memory_mib(folder, "Pss") for role, folder in processes.items()})
    assert (len(processes), lab.leftovers()) == (3, [])


def test_each_kind(lab):
    kinds = {"a whole card": "", "a first partition": "-mig-1g10gb-6", "a first MPS share": "-mps"}
    for title, suffix in kinds.items():
        before = phase_seconds(lab)
        report(title, load(lab, "one_by_one", suffix, EACH_KIND))
        spent = phase_seconds(lab) - before
        report("  mean ms by phase", {name: round(s / EACH_KIND * 1000, 1) for name, s in spent.items()})
    assert lab.leftovers() == []


def test_partitions_on_many_cards(lab):
    lab.sim.delay(CARVE, 1)
    one, eight = (load(lab, "seven_partitions_each", cards) for cards in (1, 8))
    lab.sim.delay(CARVE, 0)
    report("at a simulated 1 s a carve", [one, eight])
    assert (one["partitions"], eight["partitions"], lab.leftovers()) == (7, 56, [])


def test_idle(lab):
    def writes():
        return sum(map(float, _WRITES.findall(lab.kubectl("get", "--raw", "/metrics"))))

    lab.until(lambda: all(not card["status"].get("holdings") for card in lab.get("physicalgpus")))
    time.sleep(5)
    before = writes()
    report("idle CPU, % of a core", cpu_percent(product_processes(lab), lambda: time.sleep(IDLE_S)))
    assert writes() == before > 0


def test_start(lab):
    def seconds():
        lab.run("plugin", "kill")
        lab.run("plugin", "start")
        made = lab.exec("sh", "-c", "stat -c %.3Y /var/lib/kubelet/plugins_registry/*.sock")
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return float(made) - booted - seconds_since_boot(product_processes(lab)["plugin"])

    times = [round(seconds(), 2) for _ in range(5)]
    report("from start to registration socket, s", {"median": statistics.median(times), "all": times})
    assert min(times) > 0


def test_other_nodes_claims(lab):
    processes = product_processes(lab)
    load(lab, "whole_cards", 2)  # so that what a first prepare loads is not counted as growth
    before = memory_mib(processes["plugin"], "Rss")
    assert load(lab, "other_nodes_claims", 10_000) == {"claims": 10_000}
    start = cpu_seconds(processes["plugin"])
    churn = load(lab, "churn", 100, CHURN_S)
    percent = round((cpu_seconds(processes["plugin"]) - start) / churn["seconds"] * 100, 2)
    after = memory_mib(processes["plugin"], "Rss")
    report("10,000 claims of other nodes", churn | {"cpu_percent": percent, "rss_mib": [before, after]})

    lab.run("plugin", "kill")
    lab.run("plugin", "start")
    plugin = product_processes(lab)["plugin"]
    report("a start that lists them", {"cpu_s": cpu_seconds(plugin), "peak_rss_mib": peak_mib(plugin)})


def test_what_a_watch_costs_the_api_server(lab):
    def server_seconds():
        return float(_SERVER_CPU.search(lab.kubectl("get", "--raw", "/metrics"))[1])

    def run(*scenario):
        before, figures = server_seconds(), load(lab, *scenario)
        return figures, server_seconds() - before

    load(lab, "other_nodes_claims", 10_000 - len(lab.get("resourceclaims")))
    (_, alone), (watched, together) = (run("watched_churn", count, 100, 30) for count in (0, WATCHES))
    assert watched["events"] == WATCHES * 100 * 30
    each_us = round((together - alone) / watched["events"] * 1e6)
    report(f"{WATCHES} more watches", watched | {"server_cpu_us_per_event": each_us})
    listed, seconds = run("lists", 10)
    report("a list of them", listed | {"server_cpu_s": round(seconds / 10, 2)})
