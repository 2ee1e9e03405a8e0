"""The little that the plugin needs beyond plain threads."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_MAX_PARALLEL = 16


class Deadline:
    """A moment on the monotonic clock, which a change of the date does not move."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


class Loops:
    """Background threads. One that dies fails the liveness probe: a restart is safe, a stale view is not."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.crashed: list[str] = []

    def start(self, name: str, loop: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                loop()
            except Exception:
                log.exception("The %s thread crashed", name)
                self.crashed.append(name)

        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map`. All items are finished before the first exception is raised."""
    if len(items) <= 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(min(len(items), _MAX_PARALLEL)) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
    return [future.result() for future in futures]
