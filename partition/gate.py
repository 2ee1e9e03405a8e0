"""Lets any number of calls through, until somebody needs there to be none."""

import contextlib
import threading
from collections.abc import Iterator

from partition.errors import Busy

_PATIENCE_S = 10.0


class Gate:
    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._inside = 0
        self._closers = 0

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: not self._closers)
            self._inside += 1
        try:
            yield
        finally:
            with self._condition:
                self._inside -= 1
                self._condition.notify_all()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Waits for a quiet moment first: closing at once would make all wait for one slow call."""
        with self._condition:
            self._condition.wait_for(lambda: not self._inside, _PATIENCE_S)
            self._closers += 1
        try:
            with self._condition:
                if not self._condition.wait_for(lambda: not self._inside, _PATIENCE_S):
                    raise Busy("a call on another card is still running in the driver")
            yield
        finally:
            with self._condition:
                self._closers -= 1
                self._condition.notify_all()
