"""Decides which worker, and so which NVML session, serves a call.

A session keeps its first view of the cards, and holds them open until it ends.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from partition.errors import Busy, HardwareError, Hung, Unreachable
from partition.gate import Gate
from partition.health import Event
from partition.host import Host
from partition.nvidia.target import Target
from partition.worker import Worker

_MODULE = "partition.nvidia.nvml"
_STUCK = "an earlier call is still stuck in the driver, and may hold every card open"
_RETRY_SESSION_S = 30.0
_HUNG_EXIT_WAIT_S = 2.0
_OTHERS_WAIT_S = 5.0  # short, since a prepare may try five times
_EXIT_WAIT_S = 10.0  # without persistence mode the driver shuts each card down as its last client leaves


class Sessions:
    def __init__(self, host: Host, call_deadline_s: float) -> None:
        self.gate = Gate()  # whatever opens the driver passes it, nvidia-smi too
        self.on_ended: Callable[[], None] = lambda: None
        self._host = host
        self._call_deadline_s = call_deadline_s
        self._lock = threading.Lock()
        self._glancing = threading.Lock()  # events that a glance has in hand cannot be rescued
        self._worker: Worker | None = None
        self._alive: list[Worker] = []
        self._loaded: object = None
        self._bound: set[tuple[str, int]] = set()  # the cards that the driver had when the worker started
        self._opened: set[str] = set()
        self._aside: set[str] = set()
        self._hung: dict[str, Worker] = {}  # by the address of the card that it hung on
        self._rescued: dict[str, tuple[Event, ...]] = {}

    def call(
        self, function: str, target: Target, *args: object, aside: bool = False, alone: bool = False
    ) -> object:
        """`aside` uses a session that ends with the call, so that the card can be reset between calls.

        `alone` is for what the driver refuses while a second session is open, even one of ours.
        """
        address = target.pci.address
        if (hung := self._hung.get(address)) and not hung.wait_for_end(_HUNG_EXIT_WAIT_S):
            raise Hung(f"an earlier call on card {address} is still stuck in the driver")
        with self.gate.passing():
            worker = self._worker_aside(address) if aside else self._shared_worker(target)
            if alone:
                self._wait_for_others(worker)
            try:
                return worker.call(function, target, *args)
            except Hung:
                self._hung[address] = worker
                raise
            except Unreachable:
                if not aside:
                    self.renew_if_old()
                raise
            finally:
                if aside:
                    worker.retire()

    def glance(self, library: str, has_mps: bool, addresses: Sequence[str]) -> dict[str, bool]:
        """By the shared worker as it is. Starting one could open a card that has just been let go of."""
        loaded, bound = self._look_at_driver(library)
        with self.gate.passing(), self._glancing:
            with self._lock:
                worker = self._worker if loaded == self._loaded and bound <= self._bound else None
            if worker is None:
                return {}
            # Longer, so that a hang is found by the card's own reading, which can name the card.
            found = worker.call("glance", has_mps, addresses, deadline_s=2 * self._call_deadline_s)
        return cast(dict[str, bool], found)

    def renew_if_old(self) -> None:
        """For when a card does not answer: only a new session sees it once it is back."""
        with self._lock:
            if self._worker and time.monotonic() - self._worker.started > _RETRY_SESSION_S:
                self._drop_worker()

    def check_not_stuck(self) -> None:
        if not all(worker.wait_for_end(0) for worker in list(self._hung.values())):
            raise Busy(_STUCK)

    def rescued_events(self, address: str) -> tuple[Event, ...]:
        """Those that were still queued in a session when it was ended."""
        with self._lock:
            return self._rescued.pop(address, ())

    @contextlib.contextmanager
    def let_go(self) -> Iterator[None]:
        with self.gate.closed():
            with self._lock:
                worker, self._worker, alive = self._worker, None, list(self._alive)
                self._opened = set()
            if worker:
                self._rescue_and_retire(worker)
            if not all(worker.wait_for_end(_EXIT_WAIT_S) for worker in alive):
                raise Busy(_STUCK)
            yield

    def close(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.retire()

    def _shared_worker(self, target: Target) -> Worker:
        """One that knows the driver that is loaded now, and every card that it has."""
        address = target.pci.address
        loaded, bound = self._look_at_driver(target.library)
        with self._lock:
            is_stale = loaded != self._loaded or not bound <= self._bound or address in self._aside
            self._aside.discard(address)
            if self._worker is None or self._worker.retired or is_stale:
                self._drop_worker()
                self._worker, self._loaded, self._bound = self._start(), loaded, bound
            self._opened.add(address)
            return self._worker

    def _wait_for_others(self, worker: Worker) -> None:
        """Those that are on their way out. One that stays may not have the card open, so the call goes on."""
        with self._lock:
            ending = set(self._alive) - {worker, self._worker, *list(self._hung.values())}
        latest = time.monotonic() + _OTHERS_WAIT_S
        for other in ending:
            other.wait_for_end(latest - time.monotonic())

    def _look_at_driver(self, library: str) -> tuple[object, set[tuple[str, int]]]:
        """These are made anew at each load and each bind, even of the same version and card."""
        loaded = (library, _inode(library), _inode(f"{self._host.sys}/module/nvidia"))
        return loaded, _entries(f"{self._host.sys}/bus/pci/drivers/nvidia")

    def _worker_aside(self, address: str) -> Worker:
        with self._lock:
            self._aside.add(address)
            if address in self._opened:
                self._drop_worker()
            return self._start()

    def _start(self) -> Worker:
        worker = Worker(_MODULE, self._call_deadline_s)
        self._alive = [*(old for old in self._alive if not old.wait_for_end(0)), worker]
        return worker

    def _drop_worker(self) -> None:
        if self._worker:
            threading.Thread(target=self._rescue_and_retire, args=(self._worker,), daemon=True).start()
        self._worker, self._opened = None, set()

    def _rescue_and_retire(self, worker: Worker) -> None:
        self._rescue(worker)  # at once, since the glance may hang
        with self._glancing:  # no later one uses this worker
            pass
        self._rescue(worker)
        worker.retire()
        self.on_ended()

    def _rescue(self, worker: Worker) -> None:
        with contextlib.suppress(HardwareError):
            queued = worker.call("queued_events")
            with self._lock:
                for address, events in queued.items():
                    self._rescued[address] = self._rescued.get(address, ()) + tuple(
                        replace(event, is_late=True) for event in events
                    )


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _entries(folder: str) -> set[tuple[str, int]]:
    try:
        with os.scandir(folder) as entries:
            return {(entry.name, entry.inode()) for entry in entries if ":" in entry.name}
    except OSError:
        return set()
