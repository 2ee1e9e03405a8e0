"""Warning events. They are sent in the background and may be dropped; nothing waits for one."""

import contextlib
import logging
import queue
import threading
import time
from datetime import UTC, datetime

from dra_plugin.kube.api import Api, ApiError
from dra_plugin.model.claims import Json
from dra_plugin.model.names import DRIVER

log = logging.getLogger(__name__)

_BACKLOG = 256
_REPEAT_AFTER_S = 60.0  # a pod that waits for a card is refused every few seconds


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Events:
    def __init__(self, api: Api, node: str) -> None:
        self._api = api
        self._node = node
        self._queue: queue.Queue[tuple[Json, str, str]] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._send_all, name="events", daemon=True).start()

    def warn(self, subject: Json, reason: str, message: str) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait((subject, reason, message))

    def _send_all(self) -> None:
        sent: dict[tuple[str, str], float] = {}
        while True:
            subject, reason, message = self._queue.get()
            now = time.monotonic()
            sent = {key: moment for key, moment in sent.items() if now < moment + _REPEAT_AFTER_S}
            if sent.setdefault((subject["uid"], message), now) == now:
                self._send(subject, reason, message)

    def _send(self, subject: Json, reason: str, message: str) -> None:
        event = {
            "metadata": {"generateName": "gpu-dra."},
            "involvedObject": subject,
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": DRIVER, "host": self._node},
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
            "count": 1,
        }
        try:
            self._api.request(
                "POST", f"/api/v1/namespaces/{subject.get('namespace', 'default')}/events", event
            )
        except ApiError as error:
            log.warning("The event %s was not recorded: %s", reason, error)
