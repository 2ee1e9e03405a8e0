"""The plugin's Helm release and its pod."""

import contextlib
import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from hack.cluster import api, environment, images, layout, linux, packages, runtime
from hack.cluster.errors import LabError, tail
from hack.cluster.steps import run, wait_for

RELEASE = NAMESPACE = "gpu-dra"
_DAEMON_SET = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/{RELEASE}"
_PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
_SELECTOR = "labelSelector=app.kubernetes.io/component=kubelet-plugin"
_CONTAINER = "plugin"
# A DaemonSet bound to a node that does not exist runs nowhere. Each start is then a new pod, which knows
# no crash-loop back-off.
_NOWHERE = "held-down-by-the-lab"


def _helm(*arguments: str | Path) -> None:
    run(packages.program("helm"), f"--namespace={NAMESPACE}", *arguments, env=environment.variables())


def install(image_tag: str, settings: Sequence[str]) -> None:
    values = {
        "image": {"repository": images.PLUGIN_REPOSITORY, "tag": image_tag, "pullPolicy": "Never"},
        "host": {
            "driverRoot": str(layout.SIM),
            "sysRoot": f"{layout.SIM}/sys",
            "procRoot": f"{layout.SIM}/proc",
        },
    }
    values_file = layout.CONFIG / "values.json"
    values_file.write_text(json.dumps(values))
    _helm(
        *("install", RELEASE, layout.CHART, "--create-namespace", f"--values={values_file}"),
        *(f"--set={setting}" for setting in settings),
    )


def uninstall() -> None:
    keep_log()
    _helm("uninstall", RELEASE, "--ignore-not-found")


def _pod() -> api.Object:
    """Empty while there is none."""
    pods = [pod for pod in api.items(f"{_PODS}?{_SELECTOR}") if "deletionTimestamp" not in pod["metadata"]]
    return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default={})


def _container(pod: api.Object) -> api.Object:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((status for status in statuses if status["name"] == _CONTAINER), {})


def _pids(pod: api.Object) -> set[int]:
    return runtime.container_pids(_container(pod))


def _page(pod: api.Object, path: str) -> str | None:
    (container,) = (each for each in pod["spec"]["containers"] if each["name"] == _CONTAINER)
    return api.page(pod["status"]["podIP"], container["ports"][0]["containerPort"], path)


def _running_pod() -> api.Object:
    pod = _pod()
    if not _pids(pod):
        hint = "; `hack/lab plugin start` starts it" if is_held_down() else ""
        raise LabError(f"the plugin is not running{hint}")
    return pod


def is_running() -> bool:
    return bool(_pids(_pod()))


def is_held_down() -> bool:
    return bool(api.get(_DAEMON_SET).get("spec", {}).get("template", {}).get("spec", {}).get("nodeName"))


def is_installed() -> bool:
    return bool(api.get(_DAEMON_SET))


def restarts() -> int:
    return int(_container(_pod()).get("restartCount", 0))


def wait_until_ready(allowed_restarts: int = 0) -> None:
    def is_ready() -> bool:
        pod = _pod()
        container = _container(pod)
        hopeless = container.get("state", {}).get("waiting", {}).get("reason") == "ErrImageNeverPull"
        if hopeless or container.get("restartCount", 0) > allowed_restarts:
            raise LabError(f"the plugin does not start. {diagnosis()}")
        # The pod's status lags, so ask the process too.
        return api.is_marked_ready(pod) and bool(_pids(pod)) and _page(pod, "/readyz") is not None

    wait_for("the plugin to be ready", is_ready, diagnosis)


def diagnosis() -> str:
    events = api.items(f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=type=Warning")
    warnings = "\n".join(f"{event['reason']}: {event['message']}" for event in events)
    return f"Its warnings:\n{tail(warnings, 5)}\nThe end of its log:\n{tail(_current_log())}"


def _bind_to(node: str | None) -> None:
    if not is_installed():
        raise LabError("the plugin's chart is not installed; `hack/lab reset` installs it")
    api.patch(_DAEMON_SET, {"spec": {"template": {"spec": {"nodeName": node}}}})


def _signal(pids: set[int], number: int) -> None:
    for process in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


def kill() -> None:
    pod = _pod()
    # Frozen where it stands, it can neither act on SIGTERM nor be restarted before its pod is deleted.
    _signal(_pids(pod), signal.SIGSTOP)
    try:
        _bind_to(_NOWHERE)
        wait_for("the plugin's pod to be deleted", lambda: not _pod())
        keep_log()
    finally:
        _signal(_pids(pod), signal.SIGKILL)
    api.delete(f"{_PODS}?{_SELECTOR}")
    wait_for("the plugin to end", lambda: not _pids(pod))


def start() -> None:
    _bind_to(None)
    crashed = _container(_pod()) and not is_running()  # and the kubelet is about to restart it
    wait_until_ready(restarts() + (1 if crashed else 0))


def pid() -> int:
    pids = _pids(_running_pod())
    return min(process for process in pids if linux.parent(process) not in pids)


def metrics() -> str:
    page = _page(_running_pod(), "/metrics")
    if page is None:
        raise LabError("the plugin does not answer on /metrics")
    return page


def _log_files() -> list[Path]:
    return sorted(layout.POD_LOGS.glob(f"{NAMESPACE}_*/{_CONTAINER}/*.log"), key=lambda f: f.stat().st_mtime)


def _current_log() -> str:
    lines = (line for file in _log_files() for line in file.read_text(errors="replace").splitlines())
    # Each line is: time, stream, F (full) or P (partial), text.
    parts = (line.split(" ", 3) for line in lines)
    return "".join(part[3] + ("\n" if part[2] == "F" else "") for part in parts if part[3:])


def keep_log() -> None:
    """Moves the log out of the kubelet's reach, which deletes it with the pod."""
    with layout.log_file("plugin").open("a") as kept:
        kept.write(_current_log())
    for file in _log_files():
        file.unlink(missing_ok=True)


def log() -> str:
    """Of every instance since `up`, killed ones too."""
    kept = layout.log_file("plugin")
    return (kept.read_text() if kept.exists() else "") + _current_log()
