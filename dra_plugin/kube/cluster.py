"""What the plugin reads from the cluster: claims, its own Node, and the terms that follow from them."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TypeVar

from dra_plugin import metrics
from dra_plugin.kube.api import RESOURCES, Api, ApiError
from dra_plugin.kube.probe import probe_layout
from dra_plugin.kube.watch import Backoff
from dra_plugin.model.claims import ClaimRef, Json
from dra_plugin.model.names import DRIVER
from dra_plugin.model.refusal import Reason, Refusal
from dra_plugin.model.terms import Layout, Policy, Terms
from dra_plugin.threads import Deadline

log = logging.getLogger(__name__)

T = TypeVar("T")

NODES = "/api/v1/nodes"
_GATE = "DRAPartitionableDevices"
_GATE_OFF = (
    f"The feature gate {_GATE} is off, so MIG partitions are not carved on demand: "
    "only whole cards and MIG instances that already exist are offered"
)


class KubeCluster:
    def __init__(self, api: Api, node: str, policy: Policy) -> None:
        self.node_uid = ""
        self._api = api
        self._node = node
        self._policy = policy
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
            return [c for c in self._api.items(f"{RESOURCES}/resourceclaims") if c["metadata"]["uid"] in uids]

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
        self._terms = Terms(policy, probe_layout(self._api, self._node, self.node_uid))
        self._learnt.set()

        has_counters = self._terms.layout is not Layout.PLAIN
        metrics.FEATURE_GATE.labels(_GATE).set(has_counters)
        warnings = {("InvalidNodeLabel", problem) for problem in problems}
        if not has_counters:
            warnings.add(("FeatureGateOff", _GATE_OFF))
        for reason, message in warnings - self._warned:
            self._warn(reason, message)
        self._warned = warnings
        return self._terms

    def _warn(self, reason: str, message: str) -> None:
        log.warning("%s", message)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"generateName": "gpu-dra."},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": self.node_uid},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": DRIVER, "host": self._node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self._api.request("POST", "/api/v1/namespaces/default/events", event)
        except ApiError as error:
            log.warning("The event %s was not recorded: %s", reason, error)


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
