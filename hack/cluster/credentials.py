"""Keys, certificates and kubeconfig files, new for each lab."""

import json
import secrets

from hack.cluster import layout
from hack.cluster.steps import run

CA = layout.CONFIG / "ca.crt"
# One pair serves the API server and the kubelet, and identifies the first to the second.
CERTIFICATE = layout.CONFIG / "node.crt"
KEY = layout.CONFIG / "node.key"
SERVICE_ACCOUNT_KEY = layout.CONFIG / "service-accounts.key"
TOKENS = layout.CONFIG / "tokens.csv"

# The identities of a real cluster, so that RBAC and Node authorisation apply.
_USERS = {
    "admin": ("admin", "system:masters"),
    "controller-manager": ("system:kube-controller-manager", "system:authenticated"),
    "scheduler": ("system:kube-scheduler", "system:authenticated"),
    "kubelet": (f"system:node:{layout.NODE_NAME}", "system:nodes"),
}


def create() -> None:
    _create_keys()
    rows = []
    for name, (user, group) in _USERS.items():
        token = secrets.token_hex(16)
        rows.append(f"{token},{user},{name},{group}\n")
        layout.kubeconfig(name).write_text(json.dumps(_kubeconfig(token), indent=2))
        layout.kubeconfig(name).chmod(0o600)
    TOKENS.write_text("".join(rows))


def admin_token() -> str:
    return str(json.loads(layout.kubeconfig("admin").read_text())["users"][0]["user"]["token"])


def _create_keys() -> None:
    ca_key = layout.CONFIG / "ca.key"
    for key in (ca_key, KEY, SERVICE_ACCOUNT_KEY):
        run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key)
    # The machine's openssl.cnf is left out: it would make every certificate an authority.
    issue = ("openssl", "req", "-config", "/dev/null", "-x509", "-days", "365")
    run(
        *(*issue, "-key", ca_key, "-out", CA, "-subj", "/CN=lab-ca"),
        *("-addext", "basicConstraints=critical,CA:TRUE"),
        *("-addext", "keyUsage=critical,keyCertSign"),
        *("-addext", "subjectKeyIdentifier=hash"),
    )
    addresses = ("127.0.0.1", layout.NODE_ADDRESS, layout.API_ADDRESS)
    names = ",".join(
        [f"DNS:{layout.NODE_NAME}", "DNS:kubernetes.default.svc", *(f"IP:{a}" for a in addresses)]
    )
    run(
        *(*issue, "-key", KEY, "-out", CERTIFICATE, "-subj", "/O=system:masters/CN=apiserver"),
        *("-CA", CA, "-CAkey", ca_key),
        *("-addext", f"subjectAltName={names}"),
        *("-addext", "extendedKeyUsage=serverAuth,clientAuth"),
        *("-addext", "authorityKeyIdentifier=keyid"),
    )


def _kubeconfig(token: str) -> dict[str, object]:
    cluster = {"server": f"https://{layout.API_ADDRESS}:443", "certificate-authority": str(CA)}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
