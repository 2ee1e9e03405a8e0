"""Shares, through the real scheduler, kubelet, runc and MPS supervisor."""

import json

import pytest

from tests.support.claims import CARD
from tests.support.machine import layout
from tests.support.manifests import WHOLE, has, opaque, request, shared, workload

pytestmark = pytest.mark.lab

PCI = "0000:3b:00.0"
CLIENT = "/.gpu-sim/usr/bin/cuda-client"
GIB = 2**30


def client(name, wanted, **options):
    """A pod whose CUDA process stays connected, and ends with its daemon."""
    return workload(name, wanted, command=[CLIENT, "--hold"], **options)


def report(lab, name, namespace="default"):
    return json.loads(lab.until(lambda: lab.kubectl("logs", "-n", namespace, name)))


def restarts(lab):
    statuses = (s for pod in lab.pods().values() for s in pod["status"].get("containerStatuses", []))
    return sum(status["restartCount"] for status in statuses)


def wait_refusal(lab, name, namespace):
    def condition():
        entries = lab.get("resourceclaim", "-n", namespace, name).get("status", {}).get("devices", [])
        return next((c for entry in entries for c in entry["conditions"]), None)

    found = lab.until(condition)
    assert (found["type"], found["status"]) == ("BindingFailed", "True")
    return found


def test_four_quarters_use_one_daemon_that_outlives_the_plugin(fresh_lab):
    lab = fresh_lab("H100-80GB")
    names = [f"quarter-{n}" for n in range(4)]
    mps = [
        opaque("GpuConfig", sharing={"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 25}})
    ]
    quarter = shared("mps", 25, memory="1Gi")
    objects = [item for name in names for item in client(name, quarter, config=mps)]
    objects[1]["spec"]["securityContext"]["runAsUser"] = 2000
    # As a client library writes it: the parameters are neither sorted nor compact.
    claims = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
    lab.kubectl("create", "--raw", claims, "-f", "-", stdin=json.dumps(objects.pop(0), indent=1))
    lab.apply(*objects)
    lab.wait_running(*names)

    reports = [report(lab, name) for name in names]
    daemon = reports[0]["daemon"]
    expected = {"mps": True, "daemon": daemon, "threadPercent": 25, "memoryLimitsMiB": [1024]}
    assert reports == [expected | {"uid": uid} for uid in (2000, 1000, 1000, 1000)]
    (card,) = lab.sim.report()["cards"]
    assert (card["mpsDaemons"], card["computeMode"]) == (1, "EXCLUSIVE_PROCESS")
    (device,) = json.loads(lab.shell(names[0], "cat /var/run/gpu-dra/*.json"))["devices"]
    assert (device["strategy"], device["memoryLimitMiB"]) == ("mps", 1024)

    lab.apply(*client("fifth", quarter), *workload("whole", WHOLE))
    assert not lab.wait_scheduled("fifth")
    assert not lab.wait_scheduled("whole")
    lab.run("plugin", "kill")
    assert lab.sim.details(PCI)["mpsClients"] == 4
    lab.run("plugin", "start")

    lab.delete_pods(names.pop())
    lab.wait_running("fifth")
    assert report(lab, "fifth")["daemon"] == daemon
    assert (lab.sim.details(PCI)["mpsClients"], restarts(lab)) == (4, 0)
    assert "whole" not in lab.running()
    lab.delete_pods(*names, "fifth")
    lab.wait_running("whole")
    lab.finish()


def test_a_daemon_that_dies_is_restarted_and_reported_and_one_that_cannot_start_is_an_error(fresh_lab):
    lab = fresh_lab("T4")
    lab.sim.break_mps(True)
    lab.apply(*workload("share", shared("mps", 50)))
    lab.wait_event("share", "simulated fault")
    lab.sim.break_mps(False)
    lab.wait_running("share")

    def daemon():
        return json.loads(lab.shell("share", f"{CLIENT} || echo '{{}}'")).get("daemon")

    seen = {None, daemon()}
    for kill in (lambda: lab.sim.kill_mps(PCI), lambda: lab.run("supervisor", "kill")):
        kill()
        lab.until(lambda: daemon() not in seen)
        seen.add(daemon())
        lab.wait_event("share", "The MPS daemon of this claim ended")
    lab.finish()


def test_shares_come_back_after_a_reboot(fresh_lab):
    lab = fresh_lab("H100-80GB")
    lab.apply(*workload("share", shared("mps", 50, "1g.10gb")))
    lab.wait_running("share")
    lab.run("reboot")
    lab.until(lambda: restarts(lab) and "share" in lab.running())
    assert json.loads(lab.shell("share", CLIENT))["mps"]
    lab.finish()


def test_namespaces_share_a_card_by_partition_and_a_claim_may_leave_the_strategy_open(fresh_lab):
    lab = fresh_lab("H100-80GB,T4")
    mps = [opaque("MigDeviceConfig", sharing={"strategy": "MPS"})]
    half = shared("mps", 50, "3g.40gb")
    lab.make_namespaces("other")
    lab.apply(*client("first", half, config=mps))
    lab.wait_running("first")
    lab.apply(*client("second", half, namespace="other"))
    either = request(has(productName="Tesla T4"), capacity={"requests": {"sharePercent": "25"}})
    lab.apply(*client("either", either))
    lab.wait_running("second", "either")

    assert layout(lab.sim) == (True, [("3g.40gb", 0), ("3g.40gb", 4)])
    reports = [report(lab, "first"), report(lab, "second", "other"), report(lab, "either")]
    assert len({found["daemon"] for found in reports} - {None}) == 3
    assert [found["memoryLimitsMiB"] for found in reports] == [[20224], [20224], [3840]]
    lab.finish()


def test_a_second_namespace_is_refused_before_bind_and_runs_once_the_first_has_left(fresh_lab):
    lab = fresh_lab("T4")
    lab.make_namespaces("other")
    lab.apply(*workload("owner", shared("mps", 25)))
    lab.wait_running("owner")
    lab.apply(*workload("guest", shared("mps", 25), namespace="other"))

    refusal = wait_refusal(lab, "guest", "other")
    assert (refusal["reason"], "default" in refusal["message"]) == ("NamespaceConflict", False)
    lab.wait_event("guest", "shared within another namespace")
    lab.apply(*workload("owner-again", shared("mps", 25)))
    lab.wait_running("owner-again")
    assert "nodeName" not in lab.pods()["guest"]["spec"]

    lab.delete_pods("owner", "owner-again")
    lab.wait_running("guest")
    lab.finish()


def test_an_operator_can_let_namespaces_share(fresh_lab):
    lab = fresh_lab("T4", "--set", "dra.allowCrossNamespaceSharing=true")
    lab.make_namespaces("other")
    lab.apply(
        *client("a", shared("mps", 25)),
        *client("b", shared("mps", 25), namespace="other"),
    )
    lab.wait_running("a", "b")
    assert report(lab, "a")["daemon"] == report(lab, "b", "other")["daemon"] is not None
    lab.finish()


def test_a_refused_pod_is_steered_to_the_free_card_after_one_refusal(fresh_lab):
    lab = fresh_lab("H100-80GB:4")

    def quarter_of(*addresses):
        wanted = shared("mps", 25)
        cards = " || ".join(f"({has(pciAddress=address)})" for address in addresses)
        wanted["selectors"].append({"cel": {"expression": cards}})
        return wanted

    *held, free = lab.sim.addresses
    lab.make_namespaces("other")
    lab.apply(*(i for n, a in enumerate(held) for i in workload(f"owner-{n}", quarter_of(a))))
    lab.wait_running("owner-0", "owner-1", "owner-2")
    # Cards are tried in random order; this makes the first try a held one.
    lab.apply(*workload("guest", [quarter_of(*held), quarter_of(free)], namespace="other"))
    lab.wait_running("guest")
    assert lab.metric('gpu_dra_verdict_duration_seconds_count{verdict="NamespaceConflict"}') == 1
    lab.finish()


def test_hard_limits_reach_the_driver_whatever_the_pod_sets(fresh_lab):
    lab = fresh_lab("H100-80GB:2", "--driver", "615.10.01")
    env = [{"name": f"NVIDIA_GPU_MEMORY_{name}", "value": "80000"} for name in ("LIMIT", "REQUEST")]
    burst = [opaque("GpuConfig", memoryLimit="3Gi")]
    lab.apply(*workload("sliced", shared("ts", 25, memory="1Gi"), config=burst, env=env))
    lab.apply(*client("mps", shared("mps", 25, memory="2Gi"), env=env))
    lab.wait_running("sliced", "mps")

    limits = {
        path: found for a in lab.sim.addresses for path, found in lab.sim.details(a)["memoryLimits"].items()
    }
    for name, soft, hard in (("sliced", 1, 3), ("mps", 2, 2)):
        container = lab.pods()[name]["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
        assert [found for path, found in limits.items() if path.endswith(container)] == [
            {"soft": soft * GIB, "hard": hard * GIB}
        ]
    assert (report(lab, "mps")["mps"], report(lab, "mps")["threadPercent"]) == (True, 25)

    lab.sim.fail("nvmlDeviceSetMemoryLimits", 999, times=1000)
    lab.apply(*workload("unlimited", shared("ts", 25)))
    lab.wait_event("unlimited", "the GPU memory limit was not set")
    assert "unlimited" not in lab.running()
    lab.finish()


@pytest.mark.last
def test_without_binding_conditions_prepare_enforces_the_rules(fresh_lab):
    lab = fresh_lab("H100-80GB", gates="no-binding")
    lab.wait_event("lab-node", "DRADeviceBindingConditions is off")
    lab.make_namespaces("other")
    lab.apply(*workload("owner", shared("mps", 50)))
    lab.wait_running("owner")
    lab.apply(*workload("guest", shared("mps", 25), namespace="other"))
    lab.apply(*workload("greedy", shared("mps", 10, memory="60Gi")))

    lab.wait_event("guest", f"NamespaceConflict: {CARD}-mps")
    lab.wait_event("greedy", "InsufficientMemory")
    assert lab.running() == {"owner"}
    lab.delete_pods("greedy", "owner")
    lab.wait_running("guest")
    lab.finish()
