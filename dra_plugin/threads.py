"""The little that the plugin needs beyond plain threads."""

import collections
import contextvars
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_Job = tuple[Future[Any], Callable[[], object]]

SPARE_S = 30.0  # how long the threads and connections of a busy moment are kept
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


class ShrinkingPool(Executor):
    """A ThreadPoolExecutor would keep the threads of its busiest moment, and their memory, for good."""

    def __init__(self, most: int, name: str, spare_s: float = SPARE_S) -> None:
        self._most, self._name, self._spare_s = most, name, spare_s
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        # A stack, so that a trickle of work keeps one thread alive and not each in turn.
        self._idle: list[queue.SimpleQueue[_Job | None]] = []
        self._backlog: collections.deque[_Job] = collections.deque()
        self._is_shut = False

    def submit(self, work: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        job = future, functools.partial(work, *args, **kwargs)
        with self._lock:
            if self._is_shut:
                raise RuntimeError(f"the {self._name} threads take no more work")
            if self._idle:
                self._idle.pop().put(job)
            elif len(self._threads) < self._most:
                inbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
                inbox.put(job)
                thread = threading.Thread(target=self._serve, args=(inbox,), name=self._name, daemon=False)
                thread.start()
                self._threads.add(thread)
            else:
                self._backlog.append(job)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Without `wait`, the process still waits for running work before it exits."""
        with self._lock:
            self._is_shut = True
            while self._idle:
                self._idle.pop().put(None)
            threads, backlog = list(self._threads), list(self._backlog)
        for future, _ in backlog if cancel_futures else ():
            future.cancel()
        for thread in threads if wait else ():
            thread.join()

    def _serve(self, inbox: queue.SimpleQueue[_Job | None]) -> None:
        while job := self._next(inbox):
            _run(*job)
            del job  # or it would stay in memory while this thread waits
            with self._lock:
                if self._backlog or self._is_shut:
                    inbox.put(self._backlog.popleft() if self._backlog else None)
                else:
                    self._idle.append(inbox)

    def _next(self, inbox: queue.SimpleQueue[_Job | None]) -> _Job | None:
        try:
            return inbox.get(timeout=self._spare_s)
        except queue.Empty:
            with self._lock:
                if not inbox.empty():  # it came just now
                    return inbox.get()
                self._idle.remove(inbox)
                self._threads.remove(threading.current_thread())
                return None


def _run(future: Future[Any], work: Callable[[], object]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map`. All items are finished before the first exception is raised."""
    if len(items) <= 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(min(len(items), _MAX_PARALLEL)) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
    return [future.result() for future in futures]
