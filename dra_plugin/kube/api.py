"""The API server, in plain JSON. The client's typed models are slow to import and drop unknown fields."""

import json
import random
import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import urllib3

from dra_plugin import __version__
from dra_plugin.kube import protobuf
from dra_plugin.kube.connection import connect
from dra_plugin.model.claims import Json
from dra_plugin.model.physical_gpu import API_VERSION

RESOURCES = "/apis/resource.k8s.io/v1"
CLAIMS = f"{RESOURCES}/resourceclaims"
GPU_GRANTS = f"/apis/{API_VERSION}/gpugrants"
PHYSICAL_GPUS = f"/apis/{API_VERSION}/physicalgpus"

_TIMEOUT_S = 10.0
_PAGE_SIZE = 500
_MAX_DEPTH = 64
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\[\]{}]')
_JSON = "application/json"
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"


class ApiError(Exception):
    """`status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status} {message}" if status else message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or self.status >= 500


class Api:
    def __init__(self, kubeconfig: str | None) -> None:
        """With no kubeconfig, the pod's service account is used."""
        try:
            self._connection = connect(kubeconfig)
        except Exception as error:  # the loader lets YAML, type and file errors through
            source = (
                f"the kubeconfig {kubeconfig}"
                if kubeconfig
                else "the pod's service account (no --kubeconfig)"
            )
            raise ApiError(0, f"cannot use {source}: {error}") from None

    def request(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        query: Mapping[str, object] | None = None,
        timeout_s: float = _TIMEOUT_S,
    ) -> Json:
        # As the API server would write it, or opaque parameters could not survive a later write in JSON.
        data = None if body is None else json.dumps(body, sort_keys=True, separators=(",", ":")).encode()
        patch = "json-patch+json" if isinstance(body, list) else "apply-patch+yaml"
        sent_as = f"application/{patch}" if method == "PATCH" else None
        response = self._send(method, path, data, query or {}, min(timeout_s, _TIMEOUT_S), _JSON, sent_as)
        return parse_object(response.data)

    def request_protobuf(self, method: str, path: str, body: bytes | None = None) -> bytes:
        return bytes(self._send(method, path, body, {}, _TIMEOUT_S, protobuf.CONTENT_TYPE).data)

    def items(self, path: str, query: Mapping[str, object] | None = None) -> Iterator[Json]:
        return (item for page in self.pages(path, query) for item in page.get("items") or [])

    def pages(self, path: str, query: Mapping[str, object] | None = None) -> Iterator[Json]:
        paging: dict[str, object] = {"limit": _PAGE_SIZE}
        while True:
            page = self.request("GET", path, query={**(query or {}), **paging})
            yield page
            paging["continue"] = page["metadata"].get("continue")
            if not paging["continue"]:
                return

    def watch(self, path: str, query: Mapping[str, object], metadata_only: bool) -> Iterator[Json]:
        """The watch is open when this returns; a silent one ends in an error."""
        seconds = random.randint(120, 180)
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        accept = _METADATA_ONLY if metadata_only else _JSON
        return _events(self._send("GET", path, None, query, seconds + _TIMEOUT_S, accept))

    def _send(
        self,
        method: str,
        path: str,
        body: bytes | None,
        query: Mapping[str, object],
        timeout_s: float,
        accept: str,
        sent_as: str | None = None,
    ) -> Any:
        headers = {
            "Accept": accept,
            "Content-Type": sent_as or accept,
            "User-Agent": f"gpu-dra/{__version__}",
        }
        try:
            headers |= self._connection.credentials()
            response = self._connection.pool.urlopen(
                method,
                f"{self._connection.url}{path}?{urlencode(query)}",
                body=body,
                headers=headers,
                timeout=urllib3.Timeout(connect=min(timeout_s, _TIMEOUT_S), read=timeout_s),
                retries=False,
                redirect=False,
                preload_content="watch" not in query,
            )
            if response.status >= 300:
                raise ApiError(response.status, _message(response.data))
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ApiError(0, f"no answer from the API server: {error}") from None
        return response


def _events(response: Any) -> Iterator[Json]:
    try:
        for line in response:
            event = parse_object(line)
            if event["type"] == "ERROR":
                raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
            yield event
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise ApiError(0, f"the watch broke: {error}") from None
    finally:
        response.close()


def parse_object(data: bytes) -> Json:
    try:
        try:
            parsed = json.loads(data)
        except RecursionError:
            parsed = json.loads(_cut_deep_values(data))
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ApiError(0, f"the answer is no JSON object: {data[:200]!r}")
    return parsed


def _cut_deep_values(data: bytes) -> bytes:
    """Any tenant can nest a claim's opaque parameters deeper than Python parses, and every node reads it."""
    kept, depth, resume = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in b"[{":
            depth += 1
            if depth == _MAX_DEPTH:
                kept += [data[resume : token.start()], b"null"]
        elif token[0] in b"]}":
            if depth == _MAX_DEPTH:
                resume = token.end()
            depth -= 1
    return b"".join([*kept, data[resume:]])


def _message(data: bytes) -> str:
    try:
        return str(parse_object(data).get("message"))[:1000]
    except ApiError:
        return repr(data[:200])
