"""Plain HTTP to the lab's API server and health endpoints, from inside the namespaces."""

import functools
import http.client
import json
import ssl
from typing import Any

from hack.cluster import credentials, layout
from hack.cluster.errors import LabError

Object = dict[str, Any]

NODE = f"/api/v1/nodes/{layout.NODE_NAME}"
DRA = "/apis/resource.k8s.io/v1"


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=credentials.CA)


def _request(method: str, path: str, body: Object | None = None) -> bytes | None:
    """None for an object that does not exist."""
    connection = http.client.HTTPSConnection(layout.API_ADDRESS, timeout=60, context=_tls())
    headers = {
        "Authorization": f"Bearer {credentials.admin_token()}",
        "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
    }
    try:
        connection.request(method, path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        content = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise LabError(f"the API server does not answer: {error}") from None
    finally:
        connection.close()
    if response.status == http.HTTPStatus.NOT_FOUND:
        return None
    if response.status >= http.HTTPStatus.BAD_REQUEST:
        raise LabError(f"{method} {path}: {response.status} {content.decode(errors='replace')}")
    return content


def is_ready() -> bool:
    try:
        return _request("GET", "/readyz") is not None
    except LabError:
        return False


def get(path: str) -> Object:
    """Empty for an object that does not exist."""
    found: Object = json.loads(_request("GET", path) or "{}")
    return found


def items(path: str) -> list[Object]:
    return list(get(path).get("items", []))


def patch(path: str, changes: Object) -> None:
    _request("PATCH", path, changes)


def delete(path: str, grace_s: int = 0) -> None:
    """One object or a collection, without waiting for the kubelet or the garbage collector."""
    _request("DELETE", path, {"gracePeriodSeconds": grace_s, "propagationPolicy": "Background"})


def is_marked_ready(pod_or_node: Object) -> bool:
    conditions = pod_or_node.get("status", {}).get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def page(address: str, port: int, path: str) -> str | None:
    """The body of a plain HTTP endpoint, if it answers 200."""
    connection = http.client.HTTPConnection(address, port, timeout=5)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == http.HTTPStatus.OK else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
