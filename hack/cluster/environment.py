"""The environment of commands run on the node."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hack.cluster import layout


def variables() -> dict[str, str]:
    """The caller's, less what hack/env added, plus the cluster's clients and the plugin's settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    python_path = inherited.pop("PYTHONPATH", "").split(":")
    if own := [entry for entry in python_path if entry and not _is_checkout(Path(entry))]:
        inherited["PYTHONPATH"] = ":".join(own)
    path = [
        entry for entry in inherited.get("PATH", layout.SYSTEM_PATH).split(":") if not _is_venv(Path(entry))
    ]
    return inherited | {
        "PATH": ":".join([str(layout.CLIENTS), str(layout.SIM / "usr/bin"), *path]),
        "KUBECONFIG": str(layout.kubeconfig("admin")),
        "KUBECACHEDIR": str(layout.STATE / "kubectl"),
        "HELM_CACHE_HOME": str(layout.STATE / "helm/cache"),
        "HELM_CONFIG_HOME": str(layout.STATE / "helm/config"),
        "HELM_DATA_HOME": str(layout.STATE / "helm/data"),
        "CONTAINERD_NAMESPACE": "k8s.io",
        "GPU_DRA_CACHE": str(layout.CACHE),
        "GPU_DRA_NODE_NAME": layout.NODE_NAME,
        "GPU_DRA_DRIVER_ROOT": str(layout.SIM),
        "GPU_DRA_SYS_ROOT": str(layout.SIM / "sys"),
        "GPU_DRA_PROC_ROOT": str(layout.SIM / "proc"),
        "GPU_DRA_CDI_HOOK": str(layout.CDI_HOOK),
    }


def _is_checkout(entry: Path) -> bool:
    return entry.resolve() == layout.CHECKOUT


def _is_venv(entry: Path) -> bool:
    return entry.parent.name.startswith("venv-") and entry.parent.parent.resolve() == layout.CACHE


def execute(command: Sequence[str], directory: str) -> NoReturn:
    """Becomes the command, failing with the statuses that a shell uses."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.chdir(directory)
    except OSError:
        os.write(2, f"lab: the node does not have the current directory, {directory}\n".encode())
        os._exit(1)
    try:
        os.execvpe(command[0], list(command), variables())
    except OSError as error:
        os.write(2, f"lab: {command[0]}: {error.strerror}\n".encode())
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
