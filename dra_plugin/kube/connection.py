"""Where the API server is, and how to prove who we are."""

import contextlib
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import urllib3

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_CONNECTIONS = 32
_TOKEN_REREAD_S = 60.0  # the kubelet rotates it long before it expires


@dataclass(frozen=True)
class Connection:
    url: str
    pool: urllib3.PoolManager
    credentials: Callable[[], dict[str, str]]  # headers, asked for at each request; may raise OSError

    def close_waiting(self, is_spare: Callable[[object], bool]) -> None:
        """urllib3 has no call for this. It opens a closed connection again when its turn comes."""
        try:
            waiting = self.pool.connection_from_url(self.url).pool
        except urllib3.exceptions.LocationValueError:  # every request reports that
            return
        if waiting:
            with waiting.mutex:
                for connection in waiting.queue:
                    if connection and is_spare(connection):
                        connection.close()


def connect(kubeconfig: str | None) -> Connection:
    """With no kubeconfig, the pod's service account is used."""
    if kubeconfig or os.environ.get("HTTPS_PROXY") or os.environ.get("https_proxy"):
        return _by_client_library(kubeconfig)
    return as_service_account(_ACCOUNT)


def as_service_account(folder: Path, now: Callable[[], float] = time.monotonic) -> Connection:
    """Without the client library, which would cost every node a sixth of the plugin's memory."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise OSError("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set")
    token, read_at = _read_token(folder), now()

    def credentials() -> dict[str, str]:
        nonlocal token, read_at
        if now() >= read_at + _TOKEN_REREAD_S:
            with contextlib.suppress(OSError):  # the one in hand may well be good still
                token, read_at = _read_token(folder), now()
        return {"Authorization": f"Bearer {token}"}

    # By path, so that each new connection trusts what a rotation has put there.
    pool = urllib3.PoolManager(
        maxsize=_CONNECTIONS, cert_reqs=ssl.CERT_REQUIRED, ca_certs=str(folder / "ca.crt")
    )
    return Connection(
        f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}", pool, credentials
    )


def _read_token(folder: Path) -> str:
    if token := (folder / "token").read_text().strip():
        return token
    raise OSError(f"{folder}/token is empty")


def _by_client_library(kubeconfig: str | None) -> Connection:
    from kubernetes import client, config

    settings = client.Configuration()
    if kubeconfig:
        config.load_kube_config(kubeconfig, client_configuration=settings, persist_config=False)
    else:
        config.load_incluster_config(settings)
    settings.connection_pool_maxsize = _CONNECTIONS

    def credentials() -> dict[str, str]:
        try:
            return {s["key"]: s["value"] for s in settings.auth_settings().values() if s["value"]}
        except config.ConfigException as error:
            raise OSError(str(error)) from None

    return Connection(settings.host, client.ApiClient(settings).rest_client.pool_manager, credentials)
