"""Writes a verdict where the scheduler waits for it."""

import time
from http import HTTPStatus

from dra_plugin.kube.api import RESOURCES, Api, ApiError
from dra_plugin.kube.events import timestamp
from dra_plugin.kube.protobuf import edit_field, edit_object, field, fields, value_of
from dra_plugin.model.allocations import Allocation
from dra_plugin.model.claims import Json
from dra_plugin.model.devices import BINDING_FAILED, READY
from dra_plugin.model.names import DRIVER
from dra_plugin.model.refusal import Refusal

# Field numbers of resource.k8s.io/v1, from the claim down to a condition's time.
_METADATA, _RESOURCE_VERSION, _STATUS, _DEVICES, _CONDITIONS, _TRANSITION_TIME, _SECONDS = 1, 6, 3, 4, 4, 4, 1
_ENTRY = {"driver": 1, "pool": 2, "device": 3, "shareID": 7}
_CONDITION = {"type": 1, "status": 2, "reason": 5, "message": 6}


def write_verdict(api: Api, allocation: Allocation, refusal: Refusal | None) -> bool:
    """False if the claim has changed since. Applied, not patched, to leave other drivers' entries alone."""
    condition = {
        "type": BINDING_FAILED if refusal else READY,
        "status": "True",
        "reason": refusal.reason if refusal else "Admitted",
        "message": refusal.message if refusal else "the node has no conflicting holding",
        "lastTransitionTime": timestamp(),
    }
    # On every result: the scheduler reads only the first entry of each device.
    keys = (
        {key: r[key] for key in ("driver", "pool", "device", "shareID") if r.get(key)}
        for r in allocation.awaited
    )
    entries = {tuple(key.values()): key | {"conditions": [condition]} for key in keys}
    ref = allocation.ref
    body = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        # Only the version keeps a late verdict off the claim's next allocation.
        "metadata": {"name": ref.name, "resourceVersion": allocation.version},
        "status": {"devices": list(entries.values())},
    }
    path = f"{RESOURCES}/namespaces/{ref.namespace}/resourceclaims/{ref.name}/status"
    try:
        try:
            api.request("PATCH", path, body, {"fieldManager": DRIVER, "force": "true"})
        except ApiError as error:
            if not (error.status == HTTPStatus.UNPROCESSABLE_ENTITY and "status.allocation" in str(error)):
                raise
            _put_as_protobuf(api, path, allocation.version, list(entries.values()))
    except ApiError as error:
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            raise
        return False
    return True


def _put_as_protobuf(api: Api, path: str, version: str, entries: list[Json]) -> None:
    """The API server keeps opaque parameters as the bytes that the claim's author sent. Any write in JSON
    sorts and compacts them, and if that changes them it is refused for altering the allocation."""

    def edit_status(status: bytes) -> bytes:
        others = (
            whole
            for number, value, whole in fields(status)
            if not (number == _DEVICES and value_of(value, _ENTRY["driver"]) == DRIVER.encode())
        )
        return b"".join([*others, *(field(_DEVICES, _entry(entry)) for entry in entries)])

    def edit_claim(claim: bytes) -> bytes:
        if value_of(value_of(claim, _METADATA), _RESOURCE_VERSION) != version.encode():
            raise ApiError(HTTPStatus.CONFLICT, "the claim has changed")
        return edit_field(claim, _STATUS, edit_status)

    try:
        body = edit_object(api.request_protobuf("GET", path.removesuffix("/status")), edit_claim)
    except ValueError as error:
        raise ApiError(0, f"the claim cannot be edited: {error}") from None
    api.request_protobuf("PUT", path, body)


def _entry(entry: Json) -> bytes:
    (condition,) = entry["conditions"]
    encoded = b"".join(field(number, condition[key]) for key, number in _CONDITION.items())
    encoded += field(_TRANSITION_TIME, field(_SECONDS, int(time.time())))
    keys = (field(number, entry[key]) for key, number in _ENTRY.items() if key in entry)
    return b"".join([*keys, field(_CONDITIONS, encoded)])
