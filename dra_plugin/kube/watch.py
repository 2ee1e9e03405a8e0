"""Follows objects for as long as the plugin runs."""

import logging
import random
import threading
from collections.abc import Callable

from dra_plugin import metrics
from dra_plugin.kube.api import Api, ApiError
from dra_plugin.model.claims import Json

log = logging.getLogger(__name__)


class Backoff:
    """Pauses that grow, and differ between nodes so that all do not return at once."""

    def __init__(self, longest_s: float = 10.0) -> None:
        self._longest_s = longest_s
        self._pause_s = 0.0

    def next(self) -> float:
        self._pause_s = min(max(self._pause_s * 2, 0.2), self._longest_s)
        return self._pause_s * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._pause_s = 0.0


def follow(
    api: Api,
    path: str,
    selector: str,
    on_event: Callable[[str, Json], None],
    on_gap: Callable[[], None],
    stopping: threading.Event,
) -> None:
    """Call `on_event` with each change's type and metadata, and `on_gap` when some may have been missed."""
    resource = path.rpartition("/")[2]
    backoff = Backoff()
    version = ""
    while not stopping.is_set():
        try:
            events = api.watch(path, {"fieldSelector": selector, "resourceVersion": version})
            if not version:
                on_gap()  # only now that the watch is open, so that nothing falls in between
            for event in events:
                metadata = event["object"]["metadata"]
                version = metadata["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    on_event(event["type"], metadata)
                backoff.reset()
        except ApiError as error:
            metrics.WATCH_ERRORS.labels(resource).inc()
            log.warning("The watch of %s starts again: %s", resource, error)
            version = ""
        stopping.wait(backoff.next())
