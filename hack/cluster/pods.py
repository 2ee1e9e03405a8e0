"""The chart's pods: finding one, signalling it, and keeping its log."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from hack.cluster import api, layout, runtime
from hack.cluster.errors import LabError, tail

NAMESPACE = "gpu-dra"


@dataclass(frozen=True)
class Component:
    label: str
    name: str  # of its container and of its log

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/component={self.label}"

    def pod(self) -> api.Object:
        """Empty while there is none."""
        pods = [pod for pod in api.items(self.path) if "deletionTimestamp" not in pod["metadata"]]
        return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default={})

    def container(self, pod: api.Object) -> api.Object:
        statuses = pod.get("status", {}).get("containerStatuses", [])
        return next((status for status in statuses if status["name"] == self.name), {})

    def pids(self, pod: api.Object) -> set[int]:
        return runtime.container_pids(self.container(pod))

    def restarts(self) -> int:
        return int(self.container(self.pod()).get("restartCount", 0))

    def check_start(self, pod: api.Object, allowed_restarts: int) -> None:
        container = self.container(pod)
        hopeless = container.get("state", {}).get("waiting", {}).get("reason") == "ErrImageNeverPull"
        if hopeless or container.get("restartCount", 0) > allowed_restarts:
            raise LabError(f"the {self.name} does not start. {self.diagnosis()}")

    def diagnosis(self) -> str:
        events = api.items(f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=type=Warning")
        warnings = "\n".join(f"{event['reason']}: {event['message']}" for event in events)
        return f"Its warnings:\n{tail(warnings, 5)}\nThe end of its log:\n{tail(self._current_log())}"

    def keep_log(self) -> None:
        """Moves the log out of the kubelet's reach, which deletes it with the pod."""
        with layout.log_file(self.name).open("a") as kept:
            kept.write(self._current_log())
        for file in self._log_files():
            file.unlink(missing_ok=True)

    def log(self) -> str:
        """Of every instance since `up`, killed ones too."""
        kept = layout.log_file(self.name)
        return (kept.read_text() if kept.exists() else "") + self._current_log()

    def _log_files(self) -> list[Path]:
        files = layout.POD_LOGS.glob(f"{NAMESPACE}_*/{self.name}/*.log")
        return sorted(files, key=lambda file: file.stat().st_mtime)

    def _current_log(self) -> str:
        lines = (line for file in self._log_files() for line in file.read_text(errors="replace").splitlines())
        # Each line is: time, stream, F (full) or P (partial), text.
        parts = (line.split(" ", 3) for line in lines)
        return "".join(part[3] + ("\n" if part[2] == "F" else "") for part in parts if part[3:])


PLUGIN = Component("kubelet-plugin", "plugin")
SUPERVISOR = Component("mps-supervisor", "mps-supervisor")
CONTROLLER = Component("controller", "controller")
BY_NAME = {component.name: component for component in (PLUGIN, SUPERVISOR, CONTROLLER)}


def keep_logs() -> None:
    for component in BY_NAME.values():
        component.keep_log()


def send(pids: set[int], number: int) -> None:
    for process in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
