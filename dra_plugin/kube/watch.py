"""Follows objects for as long as the plugin runs."""

import itertools
import logging
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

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


def follow_metadata(
    api: Api,
    path: str,
    selector: Mapping[str, str],
    on_event: Callable[[str, Json], None],
    on_gap: Callable[[], None],
    stopping: threading.Event,
) -> None:
    """Call `on_event` with each change's type and metadata, and `on_gap` when some may have been missed."""

    def resume(version: str) -> tuple[str, Iterator[Json]]:
        events = api.watch(path, {**selector, "resourceVersion": version}, metadata_only=True)
        if not version:
            on_gap()  # only now that the watch is open, so that nothing falls in between
        return version, events

    _follow(path, resume, lambda change, item: on_event(change, item["metadata"]), stopping)


def follow_objects(
    api: Api,
    path: str,
    selector: Mapping[str, str],
    on_list: Callable[[Iterable[Json]], None],
    on_change: Callable[[Json, bool], None],
    stopping: threading.Event,
    on_failure: Callable[[ApiError], None] = lambda _: None,
) -> None:
    """`on_list` gets all that there are, at first and after a gap. True means deleted.

    `on_failure` is called when a list or a watch cannot be started, not when a watch only breaks.
    """

    def resume(version: str) -> tuple[str, Iterator[Json]]:
        if not version:
            pages = api.pages(path, selector)
            first = next(pages)
            version = first["metadata"]["resourceVersion"]
            on_list(item for page in itertools.chain([first], pages) for item in page.get("items") or [])
        return version, api.watch(path, {**selector, "resourceVersion": version}, metadata_only=False)

    def resume_or_tell(version: str) -> tuple[str, Iterator[Json]]:
        try:
            return resume(version)
        except ApiError as error:
            on_failure(error)
            raise

    _follow(path, resume_or_tell, lambda change, item: on_change(item, change == "DELETED"), stopping)


def _follow(
    path: str,
    resume: Callable[[str], tuple[str, Iterator[Json]]],
    on_event: Callable[[str, Json], None],
    stopping: threading.Event,
) -> None:
    """`resume` is given the last version seen, or none after a gap."""
    resource = path.rpartition("/")[2]
    backoff = Backoff()
    version = complaint = ""
    while not stopping.is_set():
        try:
            version, events = resume(version)
            for event in events:
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    on_event(event["type"], event["object"])
                backoff.reset()
                complaint = ""
        except ApiError as error:
            metrics.WATCH_ERRORS.labels(resource).inc()
            if str(error) != complaint:
                log.warning("The watch of %s starts again: %s", resource, error)
            version, complaint = "", str(error)
        stopping.wait(backoff.next())
