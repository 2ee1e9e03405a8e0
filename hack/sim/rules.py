"""Failures, delays and holds injected into NVML calls. c/call.c applies them."""

import fcntl
import functools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.sim import build
from hack.sim.errors import SimError
from hack.sim.state import NO_ID, Rule, State

FAIL, DELAY, HOLD = 1, 2, 3


@functools.cache
def _calls() -> frozenset[str]:
    sources = "".join(path.read_text() for path in build.SOURCES.glob("*.c"))
    # nvmlInit is a name for nvmlInitWithFlags, under which alone rules are looked up.
    return frozenset(re.findall(r"^API int (nvml\w+?)(?:_v\d|V)?\(", sources, re.MULTILINE)) - {"nvmlInit"}


def put(state: State, kind: int, call: str, slot: int, value: int, times: int) -> None:
    """Replaces the rule of this kind for the call and card. With `times` 0 it only removes it."""
    if call not in _calls():
        raise SimError(f"the simulated NVML has no call {call!r}")
    if not (0 <= value <= NO_ID and 0 <= times <= NO_ID):
        raise SimError(f"a code, count or delay for {call} is out of range")
    with state.change_host() as host:
        for rule in host.rules:
            same = (rule.kind, rule.call, rule.slot) == (kind, call.encode(), slot)
            if same and (kind != HOLD or rule.value == value):
                rule.kind = 0
        if times:
            free = [i for i, rule in enumerate(host.rules) if not rule.kind]
            if not free:
                raise SimError(f"at most {len(host.rules)} failures, delays and holds can be set at once")
            host.rules[free[0]] = Rule(call.encode(), kind, slot, value, times)


class Held:
    def __init__(self, call: str, path: Path) -> None:
        self._call = call
        self._path = path

    def wait_reached(self, timeout: float = 30) -> None:
        """Returns once some caller is blocked in the call."""
        deadline = time.monotonic() + timeout
        while not self._path.stat().st_size:  # each caller appends a byte
            if time.monotonic() > deadline:
                raise SimError(f"nothing called {self._call} within {timeout} s")
            time.sleep(0.002)


@contextmanager
def hold(state: State, call: str, slot: int) -> Iterator[Held]:
    number = state.next_number()
    path = state.directory / f"hold{number}"
    with path.open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        try:
            put(state, HOLD, call, slot, number, 1)
            try:
                yield Held(call, path)
            finally:
                put(state, HOLD, call, slot, number, 0)
        finally:
            path.unlink(missing_ok=True)
            fcntl.flock(gate, fcntl.LOCK_UN)
