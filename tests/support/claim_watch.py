"""What the scheduler and the plugin write to claims, seen from outside both."""

import contextlib
import json
import subprocess
import threading
import time

from tests.support.conflicts import Held, conflicts_among
from tests.support.lab import LAB


class ClaimHistory:
    """For claims of one device each."""

    def __init__(self):
        self.delays = {}  # by share: seconds from its allocation until each verdict was stored
        self.doubled = {}  # by UID: exclusive devices that were allocated while an overlapping one was
        self._started = {}
        self._exclusive = {}

    def note(self, event, now):
        uid, status = event["object"]["metadata"]["uid"], event["object"].get("status", {})
        self._exclusive.pop(uid, None)
        for result in status.get("allocation", {}).get("devices", {}).get("results", []):
            if share := result.get("shareID"):
                delays = self.delays.setdefault(share, {})
                started = self._started.setdefault(share, now)
                for condition in (c for entry in status.get("devices", []) for c in entry["conditions"]):
                    delays.setdefault(condition["type"], now - started)
            elif event["type"] != "DELETED":
                self._note_exclusive(uid, result["device"])

    def _note_exclusive(self, uid, device):
        for other, held in self._exclusive.items():
            if conflicts_among([Held(held, ""), Held(device, "")]):
                self.doubled |= {other: held, uid: device}
        self._exclusive[uid] = device


@contextlib.contextmanager
def watching_claims():
    history = ClaimHistory()
    path = "/apis/resource.k8s.io/v1/resourceclaims?watch=true"
    command = [LAB, "exec", "--", "kubectl", "get", "--raw", path]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)

    def read():
        for line in process.stdout:
            history.note(json.loads(line), time.monotonic())

    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield history
    finally:
        process.terminate()
        reader.join()
        process.communicate()
