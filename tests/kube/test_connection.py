import subprocess
import sys

import pytest

from dra_plugin.kube.connection import as_service_account


@pytest.fixture
def account(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    (tmp_path / "token").write_text("first\n")
    return tmp_path


def test_a_rotated_token_is_taken_up_and_a_missing_one_is_not(account):
    now = 0
    connection = as_service_account(account, lambda: now)
    assert connection.url == "https://[::1]:6443"
    (account / "token").unlink()
    now = 61
    assert connection.credentials() == {"Authorization": "Bearer first"}
    (account / "token").write_text("second")
    assert connection.credentials() == {"Authorization": "Bearer second"}


def test_an_empty_token_is_named(account):
    (account / "token").write_text("")
    with pytest.raises(OSError, match="token is empty"):
        as_service_account(account)


@pytest.mark.slow
def test_the_plugin_does_not_load_the_client_library():
    code = "import sys, dra_plugin.cli.serve; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "urllib3" in loaded.split()
    assert {"kubernetes", "aiohttp", "yaml"}.isdisjoint(loaded.split())
