"""The package, installed as a user would, serves the kubelet with nothing from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support.lab import CHECKOUT, LAB
from tests.support.manifests import mig, workload

pytestmark = pytest.mark.lab


def uv(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"UV_SYSTEM_CERTS": "1", "UV_CACHE_DIR": str(cwd.parent / "uv-cache")}
    subprocess.run(["uv", "--quiet", *map(str, arguments)], cwd=cwd, env=environment, check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_the_kubelet_once_the_other_instance_is_gone(fresh_lab, tmp_path, source):
    package = f"git+file://{CHECKOUT}"
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, CHECKOUT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    uv("venv", "--python", sys.executable, ".venv", cwd=tmp_path)
    uv("pip", "install", "--constraint", CHECKOUT / "requirements/runtime.txt", package, cwd=tmp_path)
    lab = fresh_lab("H100-80GB")
    log = tmp_path / "log"

    with log.open("w") as output:
        command = [LAB, "exec", "--", tmp_path / ".venv/bin/gpu-dra", "serve"]
        plugin = subprocess.Popen(
            command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        lab.until(lambda: "Another gpu-dra holds" in log.read_text())
        lab.run("plugin", "kill")
        lab.until(lambda: "Registered with the kubelet" in log.read_text())
        lab.apply(*workload("part", mig("1g.10gb")))
        lab.wait_running("part")
        assert "MIG 1g.10gb" in lab.shell("part", "nvidia-smi -L")
        assert "Prepared claim default/part" in log.read_text()
        lab.finish()
    finally:
        plugin.terminate()
        status = plugin.wait(60)
    assert status == 0, log.read_text()
