"""Keeps what was found among the host's files for as long as none that it rests on has changed."""

import os
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# A second change within one tick of a file system's clock leaves the same stamp.
_TICK_NS = 2_000_000_000
_LONGEST_S = 600.0  # a read error that has passed may have hidden a file

_Stamp = tuple[int, int, int]


class Evidence:
    """The folders and files that a search has looked in. A folder changes with any entry of its own."""

    def __init__(self) -> None:
        self._stamps: dict[str, _Stamp] = {}
        self._absent: set[str] = set()  # their coming shows in the folder above
        self._until = time.monotonic() + _LONGEST_S
        self._is_too_new = False

    def note(self, path: str) -> None:
        """Before looking at it."""
        if path in self._stamps or path in self._absent:
            return
        if stamp := _stamp(path):
            self._stamps[path] = stamp
            self._is_too_new |= abs(time.time_ns() - stamp[2]) < _TICK_NS
        else:
            self._absent.add(path)

    def holds(self) -> bool:
        is_usable = not self._is_too_new and time.monotonic() < self._until
        return is_usable and all(_stamp(path) == stamp for path, stamp in self._stamps.items())


class Finding(Generic[T]):
    """The result of a search, which is run again when its key or its evidence has changed."""

    def __init__(self, search: Callable[[Evidence], T]) -> None:
        self._search = search
        self._last: tuple[object, Evidence, T] | None = None

    def get(self, key: object) -> T:
        last = self._last
        if last is None or last[0] != key or not last[1].holds():
            evidence = Evidence()
            last = self._last = (key, evidence, self._search(evidence))
        return last[2]


def _stamp(path: str) -> _Stamp | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_dev, facts.st_ino, facts.st_ctime_ns
