"""Events. They are sent in the background and may be dropped; nothing waits for one."""

import contextlib
import logging
import queue
import threading
import time
from datetime import UTC, datetime

from dra_plugin.kube.api import Api, ApiError
from dra_plugin.kube.watch import Backoff
from dra_plugin.model.claims import Json
from dra_plugin.model.names import DRIVER

log = logging.getLogger(__name__)

_BACKLOG = 256
_ATTEMPTS = 20  # about two minutes
_REPEAT_AFTER_S = 60.0  # a pod that waits for a card is refused every few seconds


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Events:
    def __init__(self, api: Api, node: str) -> None:
        self._api = api
        self._node = node
        self._queue: queue.Queue[tuple[Json, str, str, str]] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._send_all, name="events", daemon=True).start()

    def add(self, subject: Json, reason: str, message: str, kind: str = "Warning") -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait((subject, reason, message, kind))

    def _send_all(self) -> None:
        sent: dict[tuple[str, str], float] = {}
        while True:
            subject, reason, message, kind = self._queue.get()
            now = time.monotonic()
            sent = {key: moment for key, moment in sent.items() if now < moment + _REPEAT_AFTER_S}
            if sent.setdefault((subject["uid"], message), now) == now:
                self._send(subject, reason, message, kind)

    def _send(self, subject: Json, reason: str, message: str, kind: str) -> None:
        event = {
            "metadata": {"generateName": "gpu-dra."},
            "involvedObject": subject,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": DRIVER, "host": self._node},
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
            "count": 1,
        }
        path, backoff = f"/api/v1/namespaces/{subject.get('namespace', 'default')}/events", Backoff()
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._api.request("POST", path, event)
                return
            except ApiError as error:
                if not (error.may_pass and attempts_left):
                    log.warning("The event %s was not recorded: %s", reason, error)
                    return
                time.sleep(backoff.next(error))
