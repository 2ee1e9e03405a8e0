"""Learns which slices the API server takes, by dry runs.

Its version would not tell: with a gate off, a write succeeds and the gated fields vanish, which would
leave overlapping offers looking independent.
"""

from http import HTTPStatus

from dra_plugin.kube.api import Api, ApiError
from dra_plugin.kube.slices import SLICES, slice_object
from dra_plugin.model.claims import Json
from dra_plugin.model.devices import counters
from dra_plugin.model.terms import Layout

_COUNTERS = {"sharedCounters": [{"name": "probe", "counters": counters({"probe": 1})}]}
_DEVICES = {
    "devices": [
        {"name": "probe", "consumesCounters": [{"counterSet": "probe", "counters": counters({"probe": 1})}]}
    ]
}


def probe_layout(api: Api, node: str, node_uid: str) -> Layout:
    def keeps_counters(content: Json) -> bool:
        body = slice_object(node, node_uid, "probe", content, generation=1, count=1)
        return "sharedCounters" in api.request("POST", SLICES, body, {"dryRun": "All"})["spec"]

    try:
        return Layout.COMBINED if keeps_counters(_COUNTERS | _DEVICES) else Layout.PLAIN
    except ApiError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
            raise
    # From 1.35 the two cannot share a slice. Any other objection will be raised again here.
    return Layout.SPLIT if keeps_counters(_COUNTERS) else Layout.PLAIN
