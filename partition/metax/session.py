"""Decides which worker serves a call. The library keeps its first view of the cards."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

from partition.errors import Hung
from partition.host import Host
from partition.metax.mxsml import Target
from partition.worker import Worker

_MODULE = "partition.metax.mxsml"
_RETRY_SESSION_S = 30.0
_HUNG_EXIT_WAIT_S = 2.0


class Session:
    def __init__(self, host: Host, call_deadline_s: float) -> None:
        self._host = host
        self._call_deadline_s = call_deadline_s
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._view: object = None
        self._hung: dict[str, Worker] = {}  # by the address of the card that it hung on

    def call(self, function: str, target: Target, *args: object, aside: bool = False) -> Any:
        address = target.pci.address
        if (hung := self._hung.get(address)) and not hung.wait_for_end(_HUNG_EXIT_WAIT_S):
            raise Hung(f"an earlier call on card {address} is still stuck in the driver")
        worker = Worker(_MODULE, self._call_deadline_s) if aside else self._shared_worker(target)
        try:
            return worker.call(function, target, *args)
        except Hung:
            self._hung[address] = worker
            raise
        finally:
            if aside:
                worker.retire()

    def renew_if_old(self) -> None:
        """For when a card does not answer: only a new worker sees it once it is back."""
        with self._lock:
            if self._worker and time.monotonic() - self._worker.started > _RETRY_SESSION_S:
                self._view = None

    def close(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.retire()

    def _shared_worker(self, target: Target) -> Worker:
        # These are made anew by each upgrade, module load and bind.
        driver = self._host.sys / "bus/pci/drivers" / str(target.pci.driver)
        paths = (Path(target.library), self._host.sys / "module/metax", *sorted(driver.glob("*:*")))
        view = [(path, _identity(path)) for path in paths]
        with self._lock:
            if self._worker is None or self._worker.retired or view != self._view:
                if self._worker:
                    self._worker.retire()
                self._worker, self._view = Worker(_MODULE, self._call_deadline_s), view
            return self._worker


def _identity(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return os.lstat(path).st_ino
    return None
