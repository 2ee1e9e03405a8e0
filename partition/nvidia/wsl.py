"""The `Vendor` for NVIDIA cards under WSL2. The bus does not show them, so NVML lists them."""

import logging
import threading
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import cast

from partition.cards import Card, PciDevice, Placement
from partition.errors import HardwareError, Hung, NoDriver, Unfit
from partition.health import Health
from partition.host import Host
from partition.nvidia.target import Target
from partition.nvidia.wsl_files import DXCORE, NVML, WslFiles
from partition.plain_vendor import NO_OTHER_CARDS, PlainVendor
from partition.vendor import Edits
from partition.worker import Worker

log = logging.getLogger(__name__)

_CALL_DEADLINE_S = 30.0
_RETRY_S = 30.0


@dataclass(frozen=True)
class _Session:
    store: str
    worker: Worker
    devices: list[PciDevice]
    is_complete: bool  # every card answered


class NvidiaOnWsl(PlainVendor):
    name = "nvidia"
    title = "NVIDIA"

    def __init__(self, host: Host, hook: str | None, retry_s: float = _RETRY_S) -> None:
        """After a failure, a new session is tried when the driver changes and else every `retry_s`."""
        super().__init__(host)
        self._hook = hook
        self._retry_s = retry_s
        self._files = WslFiles(host)
        self._lock = threading.Lock()
        self._devices: list[PciDevice] = []
        self._session: _Session | None = None
        self._failure = ""  # why there is no session
        self._stamp: object = None
        self._tried: float | None = None
        self._closed = False

    def recognises(self, device: PciDevice) -> bool:
        return False

    def unlisted(self) -> list[PciDevice]:
        """Only the first call waits for NVML. While there are cards, their polls keep the list fresh."""
        if self._host.platform != "wsl":
            return []
        if self._tried is None:
            self._renew()
        elif not self._devices and not self._lock.locked() and self._is_due():
            threading.Thread(target=self._renew, name="wsl", daemon=True).start()
        return self._devices

    def examine(self, device: PciDevice, aside: bool = False) -> tuple[Card | None, Health]:
        session = self._current()
        library = self._files.local(f"{session.store}/{NVML}")
        target = Target(library, device, bare_metal=False, has_mps=False, limits_memory=False, on_wsl=True)
        try:
            card, health = cast(tuple[Card | None, Health], session.worker.call("examine", target))
        except Hung as error:
            return None, Health(error=error)
        except NoDriver:  # Windows has restarted its driver, which ends every session
            session.worker.retire()
            raise
        if health.error and time.monotonic() - session.worker.started > self._retry_s:
            session.worker.retire()  # only a new session sees a card that has come back
        return card and replace(card, platform="wsl", strategies=("ts",), sets_time_slice=False), health

    def driver_edits(self) -> Edits:
        edits = self._files.edits(self._current().store, self._hook)
        return replace(edits, env=(NO_OTHER_CARDS,))

    def device_edits(self, card: Card, placement: Placement) -> Edits:
        return Edits(nodes=(self._files.dxg(),))  # the one node of all cards

    def check_can_leave(self, card: Card) -> None:
        raise Unfit(f"card {card.address} belongs to Windows, so WSL2 cannot pass it through")

    def let_go(self) -> AbstractContextManager[None]:
        if session := self._session:
            session.worker.retire()
        return super().let_go()

    def close(self) -> None:
        self._closed = True
        self.let_go()

    def _current(self) -> _Session:
        session = self._renew()
        if session is None:
            raise NoDriver(self._failure)
        return session

    def _is_due(self) -> bool:
        if self._tried is None or self._files.stamp() != self._stamp:
            return True
        if self._session and self._session.worker.retired:
            return True
        if self._session and self._session.is_complete:
            return False
        return time.monotonic() - self._tried > self._retry_s

    def _renew(self) -> _Session | None:
        with self._lock:
            if self._is_due():
                if self._session:
                    self._session.worker.retire()
                self._stamp = self._files.stamp()
                try:
                    self._session = found = self._connect()
                    kept = [] if found.is_complete else self._devices
                    self._devices = sorted({*kept, *found.devices}, key=lambda device: device.address)
                except HardwareError as error:  # the cards stay listed, and their polls report it
                    if str(error) != self._failure:
                        log.warning("No NVIDIA card can be used under WSL2: %s", error)
                    self._session, self._failure = None, str(error)
                self._tried = time.monotonic()
            if self._closed and self._session:
                self._session.worker.retire()
            return self._session

    def _connect(self) -> _Session:
        """The store in use is the one whose NVML starts. A worker can load only one."""
        self._files.dxg()
        failures = []
        for store in self._files.stores():
            worker = Worker("partition.nvidia.nvml", _CALL_DEADLINE_S)
            libraries = (self._files.local(f"{store}/{NVML}"), self._files.local(DXCORE))
            try:
                return _Session(store, worker, *worker.call("list_on_wsl", *libraries))
            except Hung:
                raise
            except HardwareError as error:
                worker.retire()
                failures.append(f"{error}, with the driver store {store}")
        none = f"no NVIDIA driver store is in usr/lib/wsl/drivers under {self._host.driver_root}"
        raise NoDriver(failures[0] if failures else none)
