"""Adds up where the time of one call goes."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar

_spent: ContextVar[dict[str, float] | None] = ContextVar("phases", default=None)


@contextlib.contextmanager
def timing_phases() -> Iterator[dict[str, float]]:
    """Seconds by phase, filled in as the block runs."""
    spent: dict[str, float] = {}
    token = _spent.set(spent)
    try:
        yield spent
    finally:
        _spent.reset(token)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """One inside another counts for the inner one alone."""
    spent, started = _spent.get(), time.monotonic()
    before = sum(spent.values()) if spent else 0.0
    try:
        yield
    finally:
        if spent is not None:
            inner = sum(spent.values()) - before
            spent[name] = spent.get(name, 0.0) + time.monotonic() - started - inner
