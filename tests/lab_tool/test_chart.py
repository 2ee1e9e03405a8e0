"""The Helm chart, rendered by the lab's helm."""

import argparse
import subprocess

import pytest
import yaml

from dra_plugin import __version__
from dra_plugin.cli.options import add_serve_options, add_supervisor_options
from hack.cluster import layout, packages

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def helm():
    packages.fetch()
    return lambda *arguments: subprocess.check_output([packages.program("helm"), *arguments], text=True)


def daemon_sets(helm, *settings):
    rendered = helm("template", "gpu-dra", layout.CHART, *(f"--set={each}" for each in settings))
    found = (each for each in yaml.safe_load_all(rendered) if each["kind"] == "DaemonSet")
    return {each["metadata"]["name"]: each["spec"] for each in found}


def container(helm, *settings, of="gpu-dra"):
    return daemon_sets(helm, *settings)[of]["template"]["spec"]["containers"][0]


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
        ("dra.allowCrossNamespaceSharing=true", "GPU_DRA_ALLOW_CROSS_NAMESPACE_SHARING", "true"),
        ("sharing.allowBurst=false", "GPU_DRA_ALLOW_BURST", "false"),
        ("metrics.port=9400", "GPU_DRA_HTTP_ADDRESS", ":9400"),
    ],
)
def test_values_reach_the_plugin(helm, setting, variable, value):
    assert variables(container(helm, setting))[variable] == value


def test_another_kubelet_root_is_mounted_at_its_host_path(helm):
    mounts = {each["mountPath"] for each in container(helm, "host.kubeletRoot=/data/k/")["volumeMounts"]}
    assert {"/data/k/plugins_registry", "/data/k/plugins/gpu.deckhouse.io"} <= mounts


def test_every_flag_of_the_supervisor_is_set(helm):
    parser = argparse.ArgumentParser()
    add_supervisor_options(parser)
    found = container(helm, "mps.dir=/run/m/", of="gpu-dra-mps-supervisor")
    assert set(variables(found)) == {f"GPU_DRA_{name.upper()}" for name in vars(parser.parse_args([]))}
    assert {"name": "mps", "mountPath": "/run/m", "mountPropagation": "Bidirectional"} in found[
        "volumeMounts"
    ]


def test_the_supervisor_runs_beside_the_plugin_and_is_never_replaced_by_an_upgrade(helm):
    found = daemon_sets(helm, "nodeSelector.gpu=here")
    plugin, supervisor = (found[name]["template"]["spec"] for name in ("gpu-dra", "gpu-dra-mps-supervisor"))
    for field in ("nodeSelector", "tolerations", "priorityClassName", "hostPID"):
        assert supervisor[field] == plugin[field]
    assert supervisor["automountServiceAccountToken"] is False
    assert found["gpu-dra-mps-supervisor"]["updateStrategy"] == {"type": "OnDelete"}


def test_sysfs_is_writable_below_the_read_only_host(helm):
    mounts = {each["mountPath"]: each.get("readOnly", False) for each in container(helm)["volumeMounts"]}
    assert (mounts["/host"], mounts["/host/sys"]) == (True, False)
