"""GPUClasses and the webhook, with the real API server calling it."""

import json

import pytest

from tests.support.by_name import asking, gpu_class, pod_of
from tests.support.manifests import API, WHOLE, claim, mig, opaque, request, shared, workload

pytestmark = pytest.mark.lab

MANAGED = "gpu.deckhouse.io/managed-by=gpu-controller"
MIB = 2**20


def ready(lab, name):
    status = lab.get("gpuclass", name).get("status", {})
    return next((c["reason"] for c in status.get("conditions", [])), None)


def classes(lab, prefix):
    names = (item["metadata"]["name"] for item in lab.get("deviceclasses", "-l", MANAGED))
    return {name for name in names if name.startswith(prefix)}


def refusal(lab, item):
    with pytest.raises(AssertionError, match="denied the request") as refused:
        lab.apply(item)
    return str(refused.value)


def devices(lab, name):
    pod = lab.pods()[name]
    names = (status["resourceClaimName"] for status in pod["status"]["resourceClaimStatuses"])
    claims = (lab.get("resourceclaim", "-n", pod["metadata"]["namespace"], each) for each in names)
    return [r["device"] for each in claims for r in each["status"]["allocation"]["devices"]["results"]]


def test_pods_deployments_and_jobs_ask_by_name(fresh_lab):
    lab = fresh_lab("H100-NVL-94GB:2,T4", controller=True)
    lab.apply(gpu_class("ml-ai-h100", vendor="nvidia", productName="h100", minMemory="80Gi"))
    lab.until(lambda: ready(lab, "ml-ai-h100") == "Ready")

    whole = asking(ml_ai_h100=1) | {"command": ["nvidia-smi", "-L"]}
    quarter = asking(ml_ai_h100_1g12gb_mps_percent=25)
    job = {
        "template": {
            "spec": pod_of("", whole, restartPolicy="Never", initContainers=[whole | {"name": "i"}])["spec"]
        }
    }
    labels = {"app": "web"}
    web = {"metadata": {"labels": labels}, "spec": pod_of("", quarter)["spec"]}
    lab.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod_of("dry", asking(gpu=7))))
    lab.apply(
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": job},
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web"},
            "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": web},
        },
        pod_of(
            "pair",
            asking(),
            initContainers=[asking("side", gpu_ts_percent="30") | {"restartPolicy": "Always"}],
        ),
    )
    lab.until(lambda: lab.get("job", "job")["status"].get("succeeded") and len(lab.running()) == 3)
    for container in ("i", "app"):
        assert lab.kubectl("logs", "job/job", "-c", container).count("NVIDIA H100 NVL") == 1
    for name in lab.running() - {"pair"}:
        (got,) = json.loads(lab.shell(name, "cat /var/run/gpu-dra/gpu-app.gpu.json"))["devices"]
        assert (got["partitionProfile"], got["strategy"], got["sharePercent"]) == ("1g.12gb", "mps", 25)
    assert lab.kubectl("exec", "pair", "-c", "app", "--", "sh", "-c", "ls /dev/nvidia* 2>&-; true") == ""
    assert len(lab.get("resourceclaimtemplates")) == 3  # none for the dry run

    misspelt = refusal(lab, pod_of("x", asking(ml_ai_h10=1)))
    assert (
        '"podgpuresourceclaim.gpu.deckhouse.io" denied the request: get DeviceClass "ml-ai-h10"' in misspelt
    )
    assert "the nearest names are ml-ai-h100" in misspelt
    sliced = claim(
        "x", mig("1g.12gb"), config=[opaque("MigDeviceConfig", sharing={"strategy": "TimeSlicing"})]
    )
    template = {"apiVersion": API, "kind": "ResourceClaimTemplate", "metadata": {"name": "x"}}
    for item in (sliced, template | {"spec": {"spec": sliced["spec"]}}):
        assert "MIG device sharing supports only MPS strategy" in refusal(lab, item)
    wrong = request(None, deviceClassName="nvidia-gpu-mps", capacity={"requests": {"memory": "1Gi"}})
    assert "write gpu.deckhouse.io/memory" in refusal(lab, claim("x", wrong))
    assert "spec.minMemory" in refusal(lab, gpu_class("x", minMemory="80GB"))
    system = json.dumps(pod_of("x", asking(gpu=1), namespace="d8-x"))
    lab.make_namespaces("d8-x")
    assert "will not start" in lab.exec("sh", "-c", "kubectl create --dry-run=server -f - 2>&1", stdin=system)

    # The garbage collector removes what the pods named.
    lab.kubectl("delete", "job/job", "deployment/web", "pod/pair")
    lab.until(lambda: not lab.get("pods,resourceclaims,resourceclaimtemplates"))
    assert lab.leftovers() == []

    # Classes follow the cards, come back when deleted, and leave another's alone.
    foreign = {"apiVersion": API, "kind": "DeviceClass", "metadata": {"name": "small-ts-percent"}, "spec": {}}
    lab.apply(foreign, gpu_class("small", productName="T4", minComputeCapability=7.5))
    lab.until(lambda: ready(lab, "small") == "NameClash")
    assert (classes(lab, "small"), lab.get("deviceclass", "small-ts-percent")["spec"]) == (
        {"small", "small-mps-percent"},
        {},
    )
    lab.kubectl("delete", "deviceclass", "small-ts-percent", "small", "--wait=false")
    lab.until(lambda: ready(lab, "small") == "Ready" and len(classes(lab, "small")) == 3)
    lab.sim.unplug(lab.sim.addresses[2])
    lab.until(lambda: ready(lab, "small") == "NoMatchingCards" and not classes(lab, "small"))
    lab.sim.plug(lab.sim.addresses[2])
    lab.until(lambda: len(classes(lab, "small")) == 3)
    lab.kubectl("delete", "gpuclass", "small", "ml-ai-h100")
    lab.until(lambda: not classes(lab, ("small", "ml-ai")))


def test_fractions_and_steering(fresh_lab):
    lab = fresh_lab("H100-80GB:4", "--driver", "615.10.01", "--set", "kai.enabled=true", controller=True)
    app = "nvidia.com/container.app."

    def limits():
        found = (lab.sim.details(pci)["memoryLimits"].values() for pci in lab.sim.addresses)
        return sorted((each["soft"] // MIB, each["hard"] // MIB) for card in found for each in card)

    four = {
        f"{app}gpu-memory.request": "40Gi",
        f"{app}gpu-compute.mode": "sm-sharing",
        "gpu-fraction-num-devices": "4",
    }
    half = {"gpu-fraction": "0.5", "gpu-fraction.limit": "0.8", "gpu-fraction-num-devices": "2"}
    lab.apply(pod_of("server", annotations=four))
    lab.wait_running("server")
    assert len({name for name in devices(lab, "server") if name.endswith("-mps")}) == 4
    assert limits() == [(40960, 40960)] * 4
    assert json.loads(lab.shell("server", "/.gpu-sim/usr/bin/cuda-client"))["threadPercent"] == 100

    lab.apply(pod_of("second", annotations=four | {f"{app}gpu-memory.request": "30Gi"}))
    lab.wait_running("second")
    assert sorted(devices(lab, "second")) == sorted(devices(lab, "server"))
    lab.apply(pod_of("notebook", annotations=half))
    lab.wait_event("notebook", "cannot allocate all claims")
    lab.delete_pods("server", "second")
    lab.wait_running("notebook")
    assert len({name for name in devices(lab, "notebook") if name.endswith("-ts")}) == 2
    assert limits().count((40779, 65247)) == 2

    # Two cards have room, but another namespace holds them. Ten tries would meet one of them.
    lab.make_namespaces("other")
    template = {
        "apiVersion": API,
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": "t", "namespace": "other"},
    }
    unselective = request(
        None, deviceClassName="nvidia-gpu-any", capacity={"requests": {"sharePercent": "5"}}
    )
    sliced = claim("", unselective, config=[opaque("GpuConfig", sharing={"strategy": "TimeSlicing"})])
    lab.apply(template | {"spec": {"spec": sliced["spec"]}})
    own = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}
    using = asking() | {"resources": {"claims": [{"name": "gpu"}]}}
    lab.apply(
        *(pod_of(f"named-{n}", asking(gpu_ts_percent=5), namespace="other") for n in range(5)),
        *(pod_of(f"claimed-{n}", using, namespace="other", **own) for n in range(5)),
    )
    lab.until(lambda: len(lab.running()) == 11)
    assert lab.get("events", "-A", "--field-selector=reason=NamespaceConflict") == []
    assert lab.get("events", "-A", "--field-selector=reason=InvalidConfig") == []
    lab.finish()


def test_certificates_are_renewed_without_a_failed_call_and_an_outage_stops_no_other_pod(fresh_lab):
    lab = fresh_lab(
        "T4:2", "--set", "controller.certificateLifetime=12s", "--set", "kai.enabled=true", controller=True
    )
    probe, seen = json.dumps(pod_of("probe", asking(gpu=1))), set()

    def is_renewed():
        assert "gpu-app" in lab.kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", stdin=probe)
        seen.add(lab.get("secret", "-n", "gpu-dra", "gpu-dra-webhook")["data"]["tls.crt"])
        return len(seen) >= 2

    lab.until(is_renewed)
    # New replicas get new connections, which must trust the certificate of today.
    old = {
        pod["metadata"]["name"]
        for pod in lab.get("pods", "-n", "gpu-dra", "-l", "app.kubernetes.io/component=controller")
    }
    lab.kubectl("rollout", "restart", "-n", "gpu-dra", "deployment/gpu-dra-controller")
    lab.until(
        lambda: (
            is_renewed() and old.isdisjoint(p["metadata"]["name"] for p in lab.get("pods", "-n", "gpu-dra"))
        )
    )

    lab.kubectl("scale", "-n", "gpu-dra", "deployment/gpu-dra-controller", "--replicas=0")
    lab.until(lambda: not lab.get("pods", "-n", "gpu-dra", "-l", "app.kubernetes.io/component=controller"))
    lab.apply(pod_of("plain"), *workload("direct", WHOLE), *workload("share", shared("ts", 50)))
    lab.wait_running("plain", "direct", "share")
    with pytest.raises(AssertionError, match="failed calling webhook"):
        lab.apply(pod_of("named", asking(gpu=1)))
    lab.finish()
