"""grant and revoke, against a store that keeps resourceVersions as the API server does."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_plugin.cli.main import build_parser
from dra_plugin.commands.grants import command
from dra_plugin.kube.api import GPU_GRANTS, PHYSICAL_GPUS, Api
from tests.support.api_server import answering

A, B, GONE = "n1-gpu-0000-3b-00-0", "n1-gpu-0000-5e-00-0", "old-gpu-0000-3b-00-0"


class Cluster:
    def __init__(self):
        self.cards = [
            {"metadata": {"name": name, "labels": {"pool": pool}}, "status": {"uuid": f"GPU-{pool}"}}
            for name, pool in ((A, "aaaa"), (B, "bbbb"))
        ]
        self.grants, self.statuses, self.before_write = {}, {}, []
        self.writes, self._versions = 0, itertools.count()

    def put(self, name, *namespaces, **spec):
        return self._store({"metadata": {"name": name}, "spec": {"namespaces": list(namespaces), **spec}})

    def specs(self):
        return {name: item["spec"] for name, item in self.grants.items()}

    def __call__(self, method, path, body):
        if status := self.statuses.get((method, path)):
            return status
        if path.startswith("/api/v1/namespaces/"):
            return 404 if path.endswith("/absent") else {}
        if method == "GET":
            lists = {PHYSICAL_GPUS: self.cards, GPU_GRANTS: list(self.grants.values())}
            if path in lists:
                return {"metadata": {}, "items": lists[path]}
            return self.grants.get(path.removeprefix(f"{GPU_GRANTS}/"), 404)
        if self.before_write:
            self.before_write.pop()()
        self.writes += 1
        if method == "POST":
            return 409 if body["metadata"]["name"] in self.grants else self._store(body)
        if not (stored := self.grants.get(name := path.removeprefix(f"{GPU_GRANTS}/"))):
            return 404
        expected = body["metadata" if method == "PUT" else "preconditions"]
        if any(expected[key] != stored["metadata"][key] for key in ("uid", "resourceVersion")):
            return 409
        return self._store(body) if method == "PUT" else self.grants.pop(name)

    def _store(self, item):
        version = str(next(self._versions))
        item["metadata"] = {"uid": f"uid-{version}", **item["metadata"], "resourceVersion": version}
        self.grants[item["metadata"]["name"]] = item
        return item


@pytest.fixture
def cluster(gpu_dra, tmp_path):
    with answering(tmp_path / "home/.kube/config", cluster := Cluster()):
        yield cluster


@pytest.fixture
def run(gpu_dra, cluster):
    def run(verb, namespace, *words):
        return gpu_dra(verb, namespace, *(w if w.startswith("-") else f"--device={w}" for w in words))

    return run


def results(done):
    return done.status, [card["result"] for card in done.json["cards"]]


def test_from_the_first_grant_to_the_last_revoke(run, cluster):
    assert results(run("grant", "one", f"physicalgpu/{A}", A, "gpu-BBBB", "-ojson")) == (0, ["granted"] * 2)
    assert run("grant", "two", A).out == f"{A}: granted to two\n"
    assert results(run("grant", "two", A, "-ojson")) == (0, ["unchanged"])
    assert cluster.specs() == {A: {"namespaces": ["one", "two"]}, B: {"namespaces": ["one"]}}
    assert "running pods are left alone" in run("revoke", "one", A, B).out
    assert results(run("revoke", "one", A, B, "-ojson")) == (0, ["unchanged"] * 2)
    assert (cluster.specs(), cluster.writes) == ({A: {"namespaces": ["two"]}}, 5)


def test_a_misspelt_card_stops_every_write(run, cluster):
    done = run("grant", "one", A, "n1-gpu-0000-5e-00-1", "../\x1b")
    assert (done.status, cluster.writes) == (1, 0)
    assert f"physicalgpus`: {B}, {A}" in done.err
    assert "../\\x1b: there is no such card" in done.err
    assert run("revoke", "one", GONE).status == 1
    cluster.put(GONE, "one")
    assert run("grant", "two", GONE).status == 1
    assert (run("revoke", "one", GONE).status, cluster.grants) == (0, {})
    cluster.cards[1]["status"] = cluster.cards[0]["status"]
    assert "several cards" in run("grant", "one", "GPU-aaaa").err


def test_a_reservation(run, cluster):
    cluster.put(B, "one", "two")
    done = run("grant", "one", A, B, "--exclusive", "-ojson")
    assert (results(done), cluster.writes) == ((1, ["refused", "skipped"]), 0)
    assert "while it is granted to two" in done.err
    run("revoke", "two", B)
    assert run("grant", "one", B, "--exclusive").status == 0
    assert run("grant", "one", B).out == f"{B}: already reserved for one\n"
    for flags in ((), ("--exclusive",)):
        done = run("grant", "two", B, *flags)
        assert (done.status, "reserved for one" in done.err) == (1, True)
    assert run("revoke", "two", B).status == 0
    assert cluster.specs() == {B: {"namespaces": ["one"], "exclusive": True}}
    assert (run("revoke", "one", B, "--exclusive").status, cluster.grants) == (0, {})


def test_what_others_wrote_is_kept(run, cluster):
    item = cluster.put(A, "one", future=1)
    item["metadata"] |= {"labels": {"a": "b"}, "annotations": {"c": "d"}}
    run("grant", "two", A)
    run("revoke", "one", A)
    assert cluster.specs() == {A: {"namespaces": ["two"], "future": 1}}
    assert cluster.grants[A]["metadata"] | {"resourceVersion": "0"} == item["metadata"]


def test_grants_with_a_selector_are_reported_and_never_edited(run, cluster):
    cluster.put(A, "one", selector={"matchLabels": {"pool": "aaaa"}})
    cluster.put("everywhere", "two", selector={})
    done = run("grant", "two", A)
    assert (done.status, "has a selector" in done.err) == (1, True)
    assert f"the GPUGrant {A} still grants it to one" in run("revoke", "one", A).err
    assert (run("revoke", "one", B).err, run("revoke", "two", "everywhere").status) == ("", 1)
    assert cluster.writes == 0
    assert "everywhere selects it" in run("grant", "one", B, "--exclusive").err
    assert run("revoke", "two", B).err == ""


def test_limits_and_failures(run, cluster):
    done = run("grant", "absent", A)
    assert (done.status, "no namespace absent" in done.err) == (0, True)
    cluster.put(A, *(f"n{n}" for n in range(256)))
    assert [run("grant", namespace, A).status for namespace in ("n0", "more")] == [0, 1]
    cluster.put(A, "one")["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    assert "being deleted" in run("grant", "one", A).err
    for status, expected in ((422, (1, ["refused"])), (403, (3, ["failed"]))):
        cluster.statuses["POST", GPU_GRANTS] = status
        assert results(run("grant", "one", B, "-ojson")) == expected
    cluster.statuses["GET", GPU_GRANTS] = 404
    done = run("revoke", "one", A)
    assert (done.status, "lacks the GPUGrant CRD" in done.err) == (3, True)
    with pytest.raises(SystemExit, match="2"):
        run("grant", "Team/x", A)


def test_a_writer_that_comes_between_the_read_and_the_write(run, cluster):
    cluster.put(A, "one")
    cluster.before_write = [lambda: cluster.put(A, "one", "late")]
    assert (run("revoke", "one", A).status, cluster.specs()) == (0, {A: {"namespaces": ["late"]}})
    cluster.before_write = [cluster.grants.clear]
    assert (run("grant", "one", A).status, cluster.specs()) == (0, {A: {"namespaces": ["one"]}})
    cluster.before_write = [lambda: cluster.put(B, "late", exclusive=True)]
    assert results(run("grant", "two", A, B, "-ojson")) == (1, ["granted", "refused"])


@pytest.mark.parametrize(("flags", "winners"), [(["--exclusive"], 1), ([], 20)])
def test_twenty_at_once(cluster, monkeypatch, flags, winners):
    start, request, waited = threading.Barrier(20), Api.request, set()

    def all_read_before_any_writes(api, method, *more, **named):
        if method != "GET" and api not in waited:
            waited.add(api)
            start.wait(30)
        return request(api, method, *more, **named)

    monkeypatch.setattr(Api, "request", all_read_before_any_writes)
    parser = build_parser()
    asked = [parser.parse_args(["grant", f"n{n}", "--device", B, "--device", A, *flags]) for n in range(20)]
    with ThreadPoolExecutor(20) as pool:
        reports = list(pool.map(command.run, asked))
    won = {report.data["namespace"] for report in reports if report.status == 0}
    assert len(won) == winners
    assert [set(spec["namespaces"]) for spec in cluster.specs().values()] == [won, won]
    assert sum(r.status == 1 and "reserved for" in r.complaints[0] for r in reports) == 20 - winners
