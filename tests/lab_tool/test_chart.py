"""The Helm chart, rendered by the lab's helm."""

import argparse
import subprocess

import pytest
import yaml

from dra_plugin import __version__
from dra_plugin.cli.options import add_serve_options
from hack.cluster import layout, packages

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def helm():
    packages.fetch()
    return lambda *arguments: subprocess.check_output([packages.program("helm"), *arguments], text=True)


def container(helm, *settings):
    rendered = helm("template", "gpu-dra", layout.CHART, *(f"--set={each}" for each in settings))
    (daemon_set,) = (each for each in yaml.safe_load_all(rendered) if each["kind"] == "DaemonSet")
    return daemon_set["spec"]["template"]["spec"]["containers"][0]


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_the_chart_passes_lint(helm):
    helm("lint", "--strict", layout.CHART)


def test_the_default_image_has_the_packages_version(helm):
    assert container(helm)["image"].endswith(f":{__version__}")


def test_every_flag_is_set_but_the_kubeconfig(helm):
    parser = argparse.ArgumentParser()
    add_serve_options(parser)
    flags = {f"GPU_DRA_{name.upper()}" for name in vars(parser.parse_args(["--node-name=n"]))}
    assert set(variables(container(helm))) == flags - {"GPU_DRA_KUBECONFIG"}


@pytest.mark.parametrize(
    ("setting", "variable", "value"),
    [
        ("dra.pinLayout=true", "GPU_DRA_PIN_LAYOUT", "true"),
        ("dra.offers=card", "GPU_DRA_OFFERS", "card"),
        ("dra.offers={card,mig}", "GPU_DRA_OFFERS", "card,mig"),
        ("dra.pollInterval=0.5", "GPU_DRA_POLL_INTERVAL", "0.5"),
        ("metrics.port=9400", "GPU_DRA_HTTP_ADDRESS", ":9400"),
    ],
)
def test_values_reach_the_plugin(helm, setting, variable, value):
    assert variables(container(helm, setting))[variable] == value


def test_another_kubelet_root_is_mounted_at_its_host_path(helm):
    mounts = {each["mountPath"] for each in container(helm, "host.kubeletRoot=/data/k/")["volumeMounts"]}
    assert {"/data/k/plugins_registry", "/data/k/plugins/gpu.deckhouse.io"} <= mounts
