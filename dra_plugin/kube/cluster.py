"""What the plugin needs of the cluster: claims, its own Node, the terms that follow, and events."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus
from typing import TypeVar

from dra_plugin import metrics
from dra_plugin.kube.api import CLAIMS, RESOURCES, Api, ApiError
from dra_plugin.kube.claim_status import write_verdict
from dra_plugin.kube.events import Events
from dra_plugin.kube.probe import probe_terms
from dra_plugin.kube.watch import Backoff
from dra_plugin.model.allocations import Allocation
from dra_plugin.model.claims import ClaimRef, Json
from dra_plugin.model.refusal import Reason, Refusal
from dra_plugin.model.terms import Layout, Policy, Terms
from dra_plugin.threads import Deadline

log = logging.getLogger(__name__)

T = TypeVar("T")

NODES = "/api/v1/nodes"
_MISSING_WITHOUT = {
    "DRAPartitionableDevices": "MIG partitions are not carved on demand and nothing is shared: "
    "only whole cards and MIG instances that already exist are offered",
    "DRAConsumableCapacity": "no shares by MPS or time-slicing are offered",
    "DRADeviceBindingConditions": "a conflict between shares is refused at prepare, after its pod is bound",
}


class KubeCluster:
    def __init__(self, api: Api, node: str, policy: Policy) -> None:
        self.node_uid = ""
        self._api = api
        self._node = node
        self._policy = policy
        self._events = Events(api, node)
        self._terms = Terms(policy, Layout.PLAIN)
        self._learnt = threading.Event()
        self._warned: set[tuple[str, str]] = set()

    def claim(self, ref: ClaimRef, deadline: Deadline) -> Json | None:
        path = f"{RESOURCES}/namespaces/{ref.namespace}/resourceclaims/{ref.name}"

        def read() -> Json | None:
            try:
                return self._api.request("GET", path, timeout_s=max(deadline.left, 0.1))
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                return None

        return _persist(read, "the claim could not be read", deadline)

    def claims_with(self, uids: Collection[str], deadline: Deadline) -> list[Json]:
        def read() -> list[Json]:
            return [c for c in self._api.items(CLAIMS) if c["metadata"]["uid"] in uids]

        return _persist(read, "the claims could not be listed", deadline)

    def terms(self, deadline: Deadline) -> Terms:
        if not self._learnt.wait(deadline.left):
            raise Refusal(Reason.UNAVAILABLE, "the plugin has not reached the API server since it started")
        return self._terms

    def learn(self) -> Terms:
        """Ask the API server again."""
        metadata = self._api.request("GET", f"{NODES}/{self._node}")["metadata"]
        self.node_uid = metadata["uid"]
        policy, problems = self._policy.with_labels(metadata.get("labels", {}))
        terms = self._terms = probe_terms(self._api, self._node, self.node_uid, policy)
        self._learnt.set()

        warnings = {("InvalidNodeLabel", problem) for problem in problems}
        gates = (terms.layout is not Layout.PLAIN, terms.consumable_capacity, terms.binding_conditions)
        for (gate, missing), is_on in zip(_MISSING_WITHOUT.items(), gates, strict=True):
            metrics.FEATURE_GATE.labels(gate).set(is_on)
            if not is_on:
                warnings.add(("FeatureGateOff", f"The feature gate {gate} is off, so {missing}"))
        for reason, message in sorted(warnings - self._warned):
            log.warning("%s", message)
            self._events.warn(
                {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": self.node_uid},
                reason,
                message,
            )
        self._warned = warnings
        return terms

    def set_verdict(self, allocation: Allocation, refusal: Refusal | None) -> bool:
        return write_verdict(self._api, allocation, refusal)

    def warn(self, ref: ClaimRef, reason: str, message: str, pods: Sequence[Json] = ()) -> None:
        subjects = [("resource.k8s.io/v1", "ResourceClaim", ref.name, ref.uid)]
        for version, kind, name, uid in subjects + [("v1", "Pod", pod["name"], pod["uid"]) for pod in pods]:
            subject = {
                "apiVersion": version,
                "kind": kind,
                "namespace": ref.namespace,
                "name": name,
                "uid": uid,
            }
            self._events.warn(subject, reason, message)


def _persist(read: Callable[[], T], failure: str, deadline: Deadline) -> T:
    backoff = Backoff(longest_s=2.0)
    while True:
        try:
            return read()
        except ApiError as error:
            pause = backoff.next()
            if not error.may_pass or pause >= deadline.left:
                raise Refusal(Reason.UNAVAILABLE, f"{failure}: {error}") from None
            time.sleep(pause)
