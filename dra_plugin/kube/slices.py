"""Writes the difference between the slices that the node has and those that it should have."""

import hashlib
import logging
from collections.abc import Mapping
from http import HTTPStatus

from dra_plugin import metrics
from dra_plugin.kube.api import RESOURCES, Api, ApiError
from dra_plugin.model.claims import Json
from dra_plugin.model.names import DRIVER

log = logging.getLogger(__name__)

SLICES = f"{RESOURCES}/resourceslices"
_MAX_NODE_IN_NAME = 180


def slice_selector(node: str) -> str:
    return f"spec.nodeName={node},spec.driver={DRIVER}"


def slice_object(node: str, node_uid: str, key: str, content: Json, generation: int, count: int) -> Json:
    owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid, "controller": True}
    pool = {"name": node, "generation": generation, "resourceSliceCount": count}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": _slice_name(node, key), "ownerReferences": [owner]},
        "spec": {"driver": DRIVER, "nodeName": node, "pool": pool, **content},
    }


class SliceWriter:
    def __init__(self, api: Api, node: str) -> None:
        self._api = api
        self._node = node
        # What was sent and what was stored, where they differ: writing it again would loop for ever.
        self._altered: dict[str, tuple[Json, Json]] = {}

    def sync(self, node_uid: str, contents: Mapping[str, Json]) -> dict[str, str]:
        """Returns the resourceVersion of each slice that the node now has."""
        found = self._api.items(SLICES, {"fieldSelector": slice_selector(self._node)})
        existing = {item["metadata"]["name"]: item for item in found}
        generation = self._generation(existing, contents)
        objects = (
            slice_object(self._node, node_uid, *item, generation, len(contents)) for item in contents.items()
        )
        wanted = {body["metadata"]["name"]: body for body in objects}

        for name in existing.keys() - wanted.keys():
            self._delete(existing[name])
        return {name: self._write(body, existing.get(name)) for name, body in wanted.items()}

    def _generation(self, existing: Mapping[str, Json], contents: Mapping[str, Json]) -> int:
        """The same one while the set of slices is: until a new one is complete, the other cards vanish."""
        pools = [item["spec"]["pool"] for item in existing.values()]
        highest: int = max((pool["generation"] for pool in pools), default=0)
        same_set = existing.keys() <= {_slice_name(self._node, key) for key in contents}
        current = [pool for pool in pools if pool["generation"] == highest]
        if pools and same_set and all(pool["resourceSliceCount"] == len(contents) for pool in current):
            return highest
        return highest + 1

    def _write(self, body: Json, current: Json | None) -> str:
        name, spec = body["metadata"]["name"], body["spec"]
        query = {"fieldValidation": "Strict"}
        if current is None:
            stored = self._api.request("POST", SLICES, body, query)
        else:
            same_spec = current["spec"] == spec or self._altered.get(name) == (spec, current["spec"])
            if (
                same_spec
                and current["metadata"].get("ownerReferences") == body["metadata"]["ownerReferences"]
            ):
                return str(current["metadata"]["resourceVersion"])
            body = body | {"metadata": current["metadata"] | body["metadata"]}
            stored = self._api.request("PUT", f"{SLICES}/{name}", body, query)
        metrics.SLICE_WRITES.inc()
        if _counted(stored["spec"]) != _counted(spec):
            # Another API server of this cluster may have the gate off.
            self._delete(stored)
            raise ApiError(0, f"slice {name} was stored without its counters, so it was deleted again")
        self._altered.pop(name, None)
        if stored["spec"] != spec:
            log.warning("The API server stored slice %s with changes of its own", name)
            self._altered[name] = (spec, stored["spec"])
        return str(stored["metadata"]["resourceVersion"])

    def _delete(self, item: Json) -> None:
        metadata = item["metadata"]
        self._altered.pop(metadata["name"], None)
        try:
            self._api.request(
                "DELETE", f"{SLICES}/{metadata['name']}", {"preconditions": {"uid": metadata["uid"]}}
            )
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        metrics.SLICE_WRITES.inc()


def _counted(spec: Json) -> list[str]:
    return [device["name"] for device in spec.get("devices", []) if device.get("consumesCounters")]


def _slice_name(node: str, key: str) -> str:
    """Fixed, so that a create whose answer was lost cannot leave two."""
    if len(node) > _MAX_NODE_IN_NAME:
        node = f"{node[:_MAX_NODE_IN_NAME].rstrip('.-')}-{hashlib.sha256(node.encode()).hexdigest()[:12]}"
    return f"{node}-{DRIVER}-{key}"
