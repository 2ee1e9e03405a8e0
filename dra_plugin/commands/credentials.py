"""Finds the user's credentials as kubectl does."""

import os
from pathlib import Path

from kubernetes import config

from dra_plugin.commands.report import CannotTell
from dra_plugin.kube.api import Api, ApiError

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def connect(flag: str | None) -> Api:
    try:
        return Api(_kubeconfig(flag))
    except ApiError as error:
        raise CannotTell(str(error)) from None


def default_namespace(flag: str | None) -> str:
    """Call it after `connect`, which reports a kubeconfig that cannot be read."""
    if path := _kubeconfig(flag):
        return str(config.list_kube_config_contexts(path)[1]["context"].get("namespace") or "default")
    return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"


def _kubeconfig(flag: str | None) -> str | None:
    usual = os.path.expanduser("~/.kube/config")
    return flag or os.environ.get("KUBECONFIG") or (usual if os.path.exists(usual) else None)
