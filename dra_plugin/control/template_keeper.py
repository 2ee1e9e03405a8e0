"""Makes the claim templates that stored pods name.

A template belongs to the pod that needed it first, and Kubernetes deletes it with that pod. It is made
again for as long as another pod that names it is not scheduled.
"""

import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus

from dra_plugin.control import metrics
from dra_plugin.control.asks import LABEL, Ask, read_asks
from dra_plugin.control.by_name import units_of
from dra_plugin.control.denial import Denial
from dra_plugin.control.fractions import Kai
from dra_plugin.control.known_classes import Classes
from dra_plugin.control.pod_review import is_system_namespace
from dra_plugin.control.rounds import Rounds
from dra_plugin.kube.api import RESOURCES, Api, ApiError
from dra_plugin.kube.events import Events
from dra_plugin.kube.watch import follow_objects
from dra_plugin.model.claims import Json
from dra_plugin.threads import Deadline, Loops, in_parallel

log = logging.getLogger(__name__)

_TEMPLATES = f"{RESOURCES}/resourceclaimtemplates"
_LABELLED = {"labelSelector": "=".join(LABEL)}
_RETRY_S = 5.0

Key = tuple[str, str]  # a template's namespace and name


@dataclass(frozen=True)
class _Need:
    pod: Json  # as an event's subject and as an owner
    ask: Ask

    @property
    def key(self) -> Key:
        return self.pod["namespace"], self.ask.template_name


class TemplateKeeper:
    def __init__(self, api: Api, classes: Classes, kai: Kai | None, allows_optional: bool = False) -> None:
        self._api = api
        self._classes = classes
        self._kai = kai
        self._allows_optional = allows_optional
        self._events = Events(api, "")
        self._rounds = Rounds("templates", self._round)
        self._lock = threading.Lock()
        self._needs: dict[str, dict[Key, _Need]] = {}  # by the pod's UID
        self._existing: set[Key] = set()
        self._not_before: dict[Key, Deadline] = {}

    def start(self, loops: Loops) -> None:
        api, stopping, waiting = self._api, loops.stopping, _LABELLED | {"fieldSelector": "spec.nodeName="}
        self._rounds.start(loops)
        loops.start(
            "pod watch",
            lambda: follow_objects(api, "/api/v1/pods", waiting, self._on_pods, self._on_pod, stopping),
        )
        loops.start(
            "template watch",
            lambda: follow_objects(
                api, _TEMPLATES, _LABELLED, self._on_templates, self._on_template, stopping
            ),
        )

    def _on_pods(self, pods: Iterable[Json]) -> None:
        self._needs = {pod["metadata"]["uid"]: needs for pod in pods if (needs := self._needs_of(pod))}
        self._rounds.wake()

    def _on_pod(self, pod: Json, deleted: bool) -> None:
        needs = {} if deleted else self._needs_of(pod)
        with self._lock:
            self._needs.pop(pod["metadata"]["uid"], None)
            if needs:
                self._needs[pod["metadata"]["uid"]] = needs
                self._rounds.wake()

    def _on_templates(self, templates: Iterable[Json]) -> None:
        self._existing = set(map(_key, templates))
        self._rounds.wake()

    def _on_template(self, template: Json, deleted: bool) -> None:
        with self._lock:
            if deleted:
                self._existing.discard(_key(template))
                self._not_before.pop(_key(template), None)
                self._rounds.wake()
            else:
                self._existing.add(_key(template))

    def _needs_of(self, pod: Json) -> dict[Key, _Need]:
        metadata = pod["metadata"]
        if metadata.get("deletionTimestamp") or is_system_namespace(metadata["namespace"]):
            return {}
        subject = {
            "apiVersion": "v1",
            "kind": "Pod",
            **{k: metadata[k] for k in ("namespace", "name", "uid")},
        }
        try:
            needs = [_Need(subject, ask) for ask in read_asks(pod).values()]
        except Denial as denial:
            self._events.add(subject, "FailedGPUClaim", str(denial))
            return {}
        return {need.key: need for need in needs}

    def _round(self) -> float | None:
        with self._lock:
            needs = {key: need for of_pod in self._needs.values() for key, need in of_pod.items()}
            missing = {key: need for key, need in needs.items() if key not in self._existing}
            self._not_before = {key: end for key, end in self._not_before.items() if end.left}
            due = [need for key, need in missing.items() if key not in self._not_before]
            # Also after a success: only the watch says that a template exists.
            self._not_before |= {need.key: Deadline(_RETRY_S) for need in due}
        in_parallel(self._create, due)
        return _RETRY_S if missing else None

    def _create(self, need: _Need) -> None:
        (namespace, name), ask = need.key, need.ask
        owner = {key: value for key, value in need.pod.items() if key != "namespace"}
        template = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": name, "labels": dict([LABEL]), "ownerReferences": [owner]},
            "spec": {"spec": ask.claim_spec(namespace)},
        }
        try:
            self._check(ask)
            self._api.request("POST", f"{RESOURCES}/namespaces/{namespace}/resourceclaimtemplates", template)
        except (ApiError, Denial) as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                message = f"the ResourceClaimTemplate {name} could not be made: {error}"
                metrics.ERRORS.labels("templates").inc()
                log.warning("For pod %s/%s %s", namespace, need.pod["name"], message)
                self._events.add(need.pod, "FailedGPUClaim", message)

    def _check(self, ask: Ask) -> None:
        """Whoever can create a pod can write its annotation, and gets no more so than from the webhook."""
        if ask.optional and not self._allows_optional:
            raise Denial("this cluster has no optional GPUs; an operator can set optional.enabled")
        is_share = units_of(ask.device_class, "the pod's request", self._classes) == 100
        is_fraction = ask.memory or ask.memory_limit or ask.any_compute or (is_share and ask.count > 1)
        for_fractions = [f"{self._kai.gpu_class}-{s}-percent" for s in ("mps", "ts")] if self._kai else []
        if is_share != bool(ask.percent) or (is_fraction and ask.device_class not in for_fractions):
            raise Denial(f"DeviceClass {ask.device_class} cannot be asked for in that way")


def _key(template: Json) -> Key:
    return template["metadata"]["namespace"], template["metadata"]["name"]
