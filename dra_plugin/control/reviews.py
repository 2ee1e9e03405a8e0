"""Answers AdmissionReviews. It has no side effects, so a dry run is reviewed like any other."""

import base64
import json
import logging
import time
from collections.abc import Iterator
from http import HTTPStatus

from dra_plugin.control import metrics
from dra_plugin.control.claim_review import check_claim, check_config, steer_claim
from dra_plugin.control.denial import Denial
from dra_plugin.control.fractions import Kai
from dra_plugin.control.gpu_class import parse_spec
from dra_plugin.control.known_classes import Classes
from dra_plugin.control.pod_review import rewrite_pod
from dra_plugin.model.claims import Json

log = logging.getLogger(__name__)

REVIEWS = ("pods", "claims", "validate")


class Reviewer:
    def __init__(self, classes: Classes, kai: Kai | None) -> None:
        self._classes = classes
        self._kai = kai

    def answer(self, review: str, request: Json) -> Json:
        """An `ApiError` passes through, so that the webhook's failure policy decides."""
        started, result = time.monotonic(), "error"
        response: Json = {"uid": request["uid"], "allowed": True}
        try:
            response |= self._review(review, request)
            result = "changed" if "patch" in response else "allowed"
        except Denial as denial:
            status = {"code": HTTPStatus.FORBIDDEN, "reason": "Forbidden", "message": str(denial)}
            response |= {"allowed": False, "status": status}
            result = "denied"
            log.info(
                "Denied a %s in namespace %s: %s", request["kind"]["kind"], request.get("namespace"), denial
            )
        finally:
            metrics.ADMISSION_SECONDS.labels(review, result).observe(time.monotonic() - started)
        return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}

    def _review(self, review: str, request: Json) -> Json:
        before, namespace = request["object"], request.get("namespace", "")
        if review == "validate":
            # What is stored already must stay editable, or a finalizer could not be removed from it.
            if before.get("spec") != (request.get("oldObject") or {"spec": object()}).get("spec"):
                self._validate(request["kind"]["kind"], before.get("spec") or {})
            return {}
        after, warnings = json.loads(json.dumps(before)), []
        if review == "pods":
            warnings = rewrite_pod(after, namespace, self._classes, self._kai)
        else:
            steer_claim(after, namespace, self._classes)
        answer: Json = {"warnings": warnings} if warnings else {}
        if patch := list(_difference(before, after, "")):
            answer |= {
                "patchType": "JSONPatch",
                "patch": base64.b64encode(json.dumps(patch).encode()).decode(),
            }
        return answer

    def _validate(self, kind: str, spec: Json) -> None:
        match kind:
            case "ResourceClaim":
                check_claim(spec, "spec", self._classes)
            case "ResourceClaimTemplate":
                check_claim(spec.get("spec") or {}, "spec.spec", self._classes)
            case "DeviceClass":
                check_config(spec, "spec")
            case "GPUClass":
                parse_spec(spec)


def _difference(before: object, after: object, path: str) -> Iterator[Json]:
    """A JSON patch."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            below = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in after:
                yield {"op": "remove", "path": below}
            elif key not in before:
                yield {"op": "add", "path": below, "value": after[key]}
            else:
                yield from _difference(before[key], after[key], below)
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _difference(*pair, f"{path}/{index}")
    else:
        yield {"op": "replace", "path": path, "value": after}
