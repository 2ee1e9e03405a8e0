"""The Xids in the kernel's log. They cover the moments in which no NVML session listens to a card."""

import logging
import os
import re
import threading
from collections import deque

from partition.health import Event
from partition.host import Host

log = logging.getLogger(__name__)

# Priorities above 7 are not the kernel's. The address has no function number.
_XID = re.compile(
    rb"^[0-7],[^;\n]*;NVRM: Xid \(PCI:([0-9a-f:]+)(?: GPU-I:([0-9]+))?[^)\n]*\): ([0-9]+)", re.M
)
_RECORD_BYTES = 8192
_MAX_READS = 10_000
_MAX_KEPT = 1000


class KernelLog:
    def __init__(self, host: Host) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, deque[Event]] = {}
        self._file: int | None = None
        try:
            self._file = os.open(host.sys.parent / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._file, 0, os.SEEK_END)  # an older Xid may be from before a reset
        except OSError as error:
            log.debug("The kernel's log cannot be read: %s", error)

    def take(self, address: str) -> tuple[Event, ...]:
        """The card's Xids since the last call for it."""
        with self._lock:
            for found in _XID.finditer(self._read()):
                event = Event(int(found[3]), int(found[2]) if found[2] else None, is_late=True)
                self._kept.setdefault(found[1].decode(), deque(maxlen=_MAX_KEPT)).append(event)
            return tuple(self._kept.pop(address.rpartition(".")[0], ()))

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
                self._file = None

    def _read(self) -> bytes:
        records: list[bytes] = []
        while self._file is not None and len(records) < _MAX_READS:
            try:
                records.append(os.read(self._file, _RECORD_BYTES))
            except BrokenPipeError:  # the ring has been overwritten; the next read goes on from its start
                continue
            except OSError:
                break
            if not records[-1]:
                break
        return b"".join(records)
