"""Answers that the lab's 1.34 API server never gives. The rest of `kube` is tested against that server."""

import copy

import pytest

from dra_plugin.kube.api import ApiError
from dra_plugin.kube.probe import probe_terms
from dra_plugin.kube.slices import SliceWriter
from dra_plugin.model.terms import Layout, Policy, Terms

COUNTED = {"devices": [{"name": "a", "consumesCounters": [{"counterSet": "s"}]}]}


class Server:
    def __init__(self, admit):
        self.admit = admit
        self.stored = {}
        self.writes = []

    def items(self, path, query):
        return list(self.stored.values())

    def request(self, method, path, body, query=()):
        self.writes.append(method)
        if method == "DELETE":
            return self.stored.pop(path.rpartition("/")[2])
        item = copy.deepcopy(body)
        self.admit(item["spec"])
        item["metadata"] |= {"uid": "u", "resourceVersion": str(len(self.writes))}
        if "dryRun" not in query:
            self.stored[item["metadata"]["name"]] = item
        return item


def as_from_1_35(spec):
    if "devices" in spec and "sharedCounters" in spec:
        raise ApiError(422, "only one of `sharedCounters` or `devices` is allowed")


def test_a_server_that_refuses_counters_beside_devices_gets_the_split_layout():
    server = Server(as_from_1_35)
    assert (probe_terms(server, "node", "uid", Policy()), server.stored) == (
        Terms(Policy(), Layout.SPLIT, True, True, True),
        {},
    )


def test_a_policy_that_refuses_every_slice_is_not_taken_for_a_layout():
    def refuse(spec):
        raise ApiError(422, "denied by policy")

    with pytest.raises(ApiError, match="denied by policy"):
        probe_terms(Server(refuse), "node", "uid", Policy())


def test_a_slice_that_lost_its_counters_is_deleted_again():
    server = Server(lambda spec: spec["devices"][0].pop("consumesCounters"))
    with pytest.raises(ApiError, match="without its counters"):
        SliceWriter(server, "node").sync("uid", {"card": COUNTED})
    assert server.stored == {}


def test_a_slice_that_the_server_alters_is_not_written_for_ever():
    server = Server(lambda spec: spec.update(defaulted=True))
    writer = SliceWriter(server, "node")
    for _ in range(2):
        writer.read()
        writer.sync("uid", {"card": COUNTED})
    assert server.writes == ["POST"]
