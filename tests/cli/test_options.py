import re
import subprocess
import sys
from pathlib import Path

import pytest

from dra_plugin.cli.main import build_parser

ROOT = Path(__file__).parents[2]


def parse(*flags):
    return build_parser().parse_args(["serve", *flags])


def test_a_flag_beats_its_variable_which_beats_the_default(monkeypatch):
    for name, value in {
        "NODE_NAME": "node-1\r\n",
        "OFFERS": " Card, MIG ",
        "PIN_LAYOUT": "True",
        "CDI_DIR": "",
    }.items():
        monkeypatch.setenv(f"GPU_DRA_{name}", value)
    options = parse()
    assert (options.node_name, options.offers, options.pin_layout) == ("node-1", {"card", "mig"}, True)
    assert (options.cdi_dir, options.http_address) == (Path("/var/run/cdi"), ("", 8080))
    assert not parse("--pin-layout=false").pin_layout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--node-name="], "the node's name is required (also set by GPU_DRA_NODE_NAME)"),
        (["--node-name=a,spec.x=b"], "is not a Node's name"),
        (["--offers=mps"], '"mps" is neither all nor a list of card, mig'),
        (["--driver-root=run/nvidia"], "is not an absolute path"),
        (["--poll-interval=nan"], "is not a number of seconds"),
        (["--http-address=host:99999"], "is not [HOST]:PORT"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        parse("--node-name=node-1", *flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, "", "clusters: [", "- 1"])
def test_a_bad_kubeconfig_ends_with_one_line_that_names_it(tmp_path, content):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content)
    command = [sys.executable, "-m", "dra_plugin.cli.main", "serve", "--node-name=n", f"--kubeconfig={path}"]
    done = subprocess.run(
        [*command, f"--kubelet-root={tmp_path}"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert f"Cannot serve: cannot use the kubeconfig {path}" in done.stderr
    assert "Traceback" not in done.stderr


def test_every_flag_and_metric_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in vars(parse("--node-name=n")) if name != "command"]
    metrics = re.findall(r'"(gpu_dra_\w+)"', (ROOT / "dra_plugin/metrics.py").read_text())
    assert metrics
    assert [name for name in (*flags, *metrics) if f"`{name}" not in reference] == []
