"""Writes a verdict where the scheduler waits for it."""

from http import HTTPStatus

from dra_plugin.kube.api import RESOURCES, Api, ApiError
from dra_plugin.kube.events import timestamp
from dra_plugin.model.allocations import Allocation
from dra_plugin.model.devices import BINDING_FAILED, READY
from dra_plugin.model.names import DRIVER
from dra_plugin.model.refusal import Refusal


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
        api.request("PATCH", path, body, {"fieldManager": DRIVER, "force": "true"})
    except ApiError as error:
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            raise
        return False
    return True
