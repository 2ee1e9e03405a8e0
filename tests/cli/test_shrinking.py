"""What the active instance does while it waits to be stopped."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from dra_plugin.cli import serve
from dra_plugin.cli.main import build_parser
from tests.support.waiting import eventually


def test_it_closes_spare_connections_and_trims_its_heap_again_and_again(tmp_path, monkeypatch):
    done, stop, trim = [], threading.Event(), serve.trim_heap
    monkeypatch.setattr(serve, "_SHRINK_EVERY_S", 0.01)
    monkeypatch.setattr(serve, "trim_heap", lambda: done.append(trim() or "trimmed"))
    monkeypatch.setattr(serve.Instance, "_activate", lambda _: None)
    options = build_parser().parse_args(["serve", "--node-name=n", f"--kubelet-root={tmp_path}"])
    instance = serve.Instance(options, SimpleNamespace(close_spare_connections=done.append))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(instance.run, stop)
        try:
            eventually(lambda: len(done) >= 4 or running.done())
        finally:
            stop.set()
    running.result()
    assert done[:4] == [30, "trimmed"] * 2
