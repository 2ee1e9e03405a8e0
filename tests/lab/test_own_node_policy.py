"""The chart's admission policy, with real tokens of the plugin's account.

Writes are dry runs, which pass through authorization and admission like any other.
"""

import json

import pytest

from dra_plugin.model.names import shortened
from hack.cluster import layout
from tests.support import lab_api
from tests.support.claims import CARD, DRIVER
from tests.support.manifests import API, WHOLE, claim

pytestmark = [pytest.mark.lab, pytest.mark.usefixtures("fresh_lab")]

NODE = layout.NODE_NAME
OTHER = "lab"  # a prefix of the real node's name
LONG = "n" * 179 + "-" + "x" * 20
LABEL = "node.deckhouse.io/gpu-vfio-ready"
PASSED = "passed"
COLLECTIONS = {
    "Event": "/api/v1/namespaces/default/events",
    "Node": "/api/v1/nodes",
    "PhysicalGPU": f"/apis/{DRIVER}/v1alpha1/physicalgpus",
    "ResourceClaim": f"/apis/{API}/namespaces/default/resourceclaims",
    "ResourceSlice": f"/apis/{API}/resourceslices",
}


class Account:
    """Each write gives PASSED or the policy's objection. Any other failure fails the test."""

    def __init__(self, lab, *binding):
        self._token = lab.kubectl("create", "token", "gpu-dra", "-n", "gpu-dra", *binding).strip()

    def _send(self, method, kind, name, body, content="json", query=""):
        path = f"{COLLECTIONS[kind]}/{name}".rstrip("/") + f"?dryRun=All{query}"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{content}"}
        # Not kubectl, which reads before it writes: the account may not.
        status, answer = lab_api.send(method, path, body, headers)
        if status < 300:
            return PASSED
        assert (status, "gpu-dra-own-node" in answer["message"]) == (403, True), answer
        return answer["message"]

    def create(self, item):
        return self._send("POST", item["kind"], "", item)

    def replace(self, item):
        return self._send("PUT", item["kind"], item["metadata"]["name"], item)

    def delete(self, item):
        return self._send("DELETE", item["kind"], item["metadata"]["name"], {"dryRun": ["All"]})

    def apply(self, item):
        name, query = item["metadata"]["name"], "&fieldManager=test&force=true"
        return self._send("PATCH", item["kind"], name, item, "apply-patch+yaml", query)

    def patch(self, kind, name, changes):
        return self._send("PATCH", kind, name, changes, "merge-patch+json")


def bound_to(lab, pod):
    return Account(lab, "--bound-object-kind=Pod", f"--bound-object-name={pod}")


def on_node(lab, node):
    """The token of a pod on a node that has no kubelet."""
    name = f"on-{node[:8]}"
    containers = [{"name": "app", "image": "lab.local/workload:1"}]
    spec = {"nodeName": node, "serviceAccountName": "gpu-dra", "containers": containers}
    lab.apply(
        node_with(node, labels={}),
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "gpu-dra"}, "spec": spec},
    )
    return bound_to(lab, name)


@pytest.fixture(scope="module")
def lab(labs):
    lab = labs.fresh("T4")
    yield lab
    lab.kubectl("delete", "nodes", OTHER, LONG, "--ignore-not-found")


@pytest.fixture(scope="module")
def other(lab):
    account = on_node(lab, OTHER)
    # The API server takes up a new policy after a moment.
    lab.until(lambda: account.apply(node_with(NODE, labels={LABEL: "true"})) != PASSED)
    return account


@pytest.fixture(scope="module")
def own(lab, other):
    selectors = (
        "--selector=app.kubernetes.io/component=kubelet-plugin",
        f"--field-selector=spec.nodeName={NODE}",
    )
    (pod,) = lab.get("pods", "-n", "gpu-dra", *selectors)
    return bound_to(lab, pod["metadata"]["name"])


def node_with(name, **metadata):
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, **metadata}}


def new_slice(node, name=None, **spec):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    return {
        "apiVersion": API,
        "kind": "ResourceSlice",
        "metadata": {"name": name or f"{node}-{DRIVER}-new"},
        "spec": {"driver": DRIVER, "nodeName": node, "pool": pool, **spec},
    }


def physical_gpu(name, node):
    return {
        "apiVersion": f"{DRIVER}/v1alpha1",
        "kind": "PhysicalGPU",
        "metadata": {"name": name},
        "spec": {"nodeName": node, "pciAddress": "0000:3b:00.0"},
    }


def test_slices(lab, own, other):
    (stored,) = lab.get("resourceslices")
    stored["spec"]["devices"] = []
    for account, expected in ((own, PASSED), (other, "only its own ResourceSlices")):
        assert expected in account.create(new_slice(NODE))
        assert expected in account.replace(stored)
        assert expected in account.delete(stored)

    assert other.create(new_slice(OTHER)) == PASSED
    for item in (
        new_slice(OTHER, driver="nic.example.com"),
        new_slice(OTHER, nodeName=None, allNodes=True),
        new_slice(OTHER, pool=stored["spec"]["pool"]),
        new_slice(OTHER, name=new_slice(NODE)["metadata"]["name"]),
    ):
        assert "only its own ResourceSlices" in other.create(item)


def test_nodes(own, other):
    ready = node_with(NODE, labels={LABEL: "true"})
    assert own.apply(ready) == PASSED
    assert "only its own Node" in other.apply(ready)
    owner = {"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "u"}
    for changes in (
        {"metadata": {"labels": {"new": "x"}}},
        {"metadata": {"labels": {"kubernetes.io/os": "x"}}},
        {"metadata": {"labels": {"kubernetes.io/os": None}}},
        {"metadata": {"labels": {"nvidia.com/gpu.deploy.dcgm": "true"}}},
        {"metadata": {"annotations": {"new": "x"}}},
        {"metadata": {"finalizers": ["example.com/x"]}},
        {"metadata": {"ownerReferences": [owner]}},
        {"spec": {"unschedulable": True}},
    ):
        assert f"only the label {LABEL}" in own.patch("Node", NODE, changes)


def test_physical_gpus(lab, own, other):
    name, free, refused = f"{NODE}-{CARD}", f"{NODE}-gpu-0000-ff-00-0", "only its own PhysicalGPUs"
    lab.until(lambda: name in lab.kubectl("get", "physicalgpus"))
    for account, expected in ((own, PASSED), (other, refused)):
        assert expected in account.apply(physical_gpu(free, NODE))
        assert expected in account.apply(physical_gpu(name, NODE) | {"status": {"phase": "Unhealthy"}})
        assert expected in account.delete(physical_gpu(name, NODE))
    assert refused in own.apply(physical_gpu(name, OTHER))
    assert refused in other.apply(physical_gpu(name, OTHER))
    assert refused in other.apply(physical_gpu(free, OTHER))


def test_a_node_with_a_long_name_can_write_under_the_plugins_names_for_it(lab, other):
    account, stem = on_node(lab, LONG), shortened(LONG, 180)
    assert account.apply(physical_gpu(f"{stem}-{CARD}", LONG)) == PASSED
    assert account.create(new_slice(LONG, name=f"{stem}-{DRIVER}-new")) == PASSED
    assert account.apply(physical_gpu(f"{OTHER}-{CARD}", LONG)) != PASSED


def test_claims(lab, own, other):
    ours = {"driver": DRIVER, "pool": NODE, "device": CARD}
    theirs = {"driver": "nic.example.com", "pool": NODE, "device": "nic"}
    results = [{"request": "r0", **ours}, {"request": "r1", **theirs}]
    status = {"allocation": {"devices": {"results": results}}, "devices": [theirs]}
    lab.apply(claim("held", WHOLE, WHOLE), claim("pending", WHOLE, WHOLE))
    patch = json.dumps({"status": status})
    lab.kubectl("patch", "resourceclaim", "held", "--subresource=status", "--type=merge", "-p", patch)

    def write(account, name="held", **status):
        return account.patch("ResourceClaim", f"{name}/status", {"status": status})

    assert write(own, devices=[ours, theirs]) == PASSED
    assert "only claims allocated to it" in write(other, devices=[ours, theirs])
    assert "only claims allocated to it" in write(own, "pending", allocation=status["allocation"])
    for changes in (
        {"devices": [ours]},
        {"devices": [theirs | {"data": {"new": "x"}}]},
        {"reservedFor": [{"resource": "pods", "name": "p", "uid": "u"}]},
        {"allocation": None, "devices": None},
    ):
        assert "only its own devices' entries" in write(own, **changes)


def test_events(own, other):
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "told"},
        "involvedObject": {"kind": "Node", "name": NODE},
        "source": {"host": NODE},
    }
    assert own.create(event) == PASSED
    assert "as their source" in other.create(event)


def test_a_token_with_no_node_writes_nothing(lab, other):
    account = Account(lab)
    assert "names no node" in account.create(new_slice(NODE))
    assert "names no node" in account.apply(node_with(NODE, labels={LABEL: "true"}))


def test_the_api_server_finds_no_type_error_in_the_policy(lab):
    def status():
        found = lab.get("validatingadmissionpolicy", "gpu-dra-own-node").get("status", {})
        return found.get("observedGeneration") and found

    assert lab.until(status).get("typeChecking", {}) == {}
