"""Whether a pod with no claim can reach the cards, from sample files of each runtime."""

import json

import pytest

from dra_plugin.commands.doctor.visible_devices import visible_devices
from dra_plugin.model.status import card_status
from partition.host import Host
from tests.commands.checks import CONFIG, DROP_IN, IMPORTS, PCI, expect, process, write

CARDS = [card_status(PCI, "nvidia", None, None)]
OLD, NEW, CRIO = "containerd://1.7.24", "containerd://2.1.0", "cri-o://1.34.0"
V2 = 'plugins."io.containerd.grpc.v1.cri".containerd'
V3 = 'plugins."io.containerd.cri.v1.runtime".containerd'
PACKAGED, OPERATOR = "/usr/bin/nvidia-container-runtime", "/usr/local/nvidia/toolkit/nvidia-container-runtime"
ETC = "etc/nvidia-container-runtime/config.toml"
BESIDE = "usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml"
REFUSES = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
HOOK = {"path": f"{PACKAGED}-hook"}
HOOK_FILE = {"usr/share/containers/oci/hooks.d/oci-nvidia-hook.json": json.dumps({"hook": HOOK})}
CRIO_1, CRIO_2 = "etc/crio/crio.conf", "etc/crio/crio.conf.d/99-nvidia.toml"
CRIO_HANDLER = f'crio.runtime.runtimes.nvidia.runtime_path = "{PACKAGED}"\n'


def handler(table, program=PACKAGED, name="nvidia"):
    return f'{table}.runtimes.{name}.options.BinaryName = "{program}"\n'


def default(table, name="nvidia"):
    return f'{table}.default_runtime_name = "{name}"\n'


BY_DEFAULT = {CONFIG: f"version = 2\n{default(V2)}{handler(V2)}"}
BY_OPERATOR = {CONFIG: f"version = 3\n{IMPORTS}", DROP_IN: default(V3) + handler(V3, OPERATOR), BESIDE: ""}


@pytest.mark.parametrize(
    ("runtime", "files", "result", "word"),
    [
        (OLD, {}, "ok", "no pod"),
        (OLD, BY_DEFAULT, "warning", f"= false at the top of /{ETC}; or make plain runc"),
        (OLD, BY_DEFAULT | {ETC: f"#{REFUSES}"}, "warning", "every card"),
        (OLD, BY_DEFAULT | {ETC: f"[nvidia-container-cli]\n{REFUSES}"}, "warning", "every card"),
        (OLD, BY_DEFAULT | {ETC: REFUSES}, "ok", "only a privileged pod"),
        (OLD, BY_DEFAULT | {ETC: "= ="}, "unknown", ETC),
        (OLD, {CONFIG: f"version = 2\n{handler(V2)}"}, "ok", "handler nvidia still can"),
        (OLD, {CONFIG: handler(V2, "nvidia-container-runtime.cdi", "runc")}, "warning", "runc, is nvidia"),
        (OLD, {CONFIG: handler(V2, "/usr/bin/linked", "runc")}, "warning", "/usr/bin/linked"),
        (OLD, {CONFIG: IMPORTS + default(V2) + handler(V2), DROP_IN: handler(V2, "crun", "c")}, "ok", ""),
        (
            NEW,
            {CONFIG: IMPORTS + default(V3) + handler(V3), DROP_IN: handler(V3, "crun", "c")},
            "warning",
            "",
        ),
        (NEW, BY_OPERATOR | {ETC: REFUSES}, "warning", "toolkit.env"),
        (NEW, BY_OPERATOR | {BESIDE: REFUSES}, "ok", "only a privileged pod"),
        (
            NEW,
            {CONFIG: f'{V3}.runtimes.runc.base_runtime_spec = "/spec"'}
            | {"spec": json.dumps({"hooks": {"prestart": [HOOK], "poststop": None}})},
            "warning",
            "remove the hook from /spec",
        ),
        (NEW, HOOK_FILE, "ok", "no pod"),
        (CRIO, {CRIO_1: CRIO_HANDLER}, "ok", "still can"),
        (CRIO, {CRIO_1: CRIO_HANDLER, CRIO_2: 'crio.runtime.default_runtime = "nvidia"'}, "warning", "crio"),
        (CRIO, {CRIO_1: CRIO_HANDLER} | process(8, "crio", "--default-runtime=nvidia"), "warning", "crio"),
        (CRIO, HOOK_FILE, "warning", "oci-nvidia-hook.json"),
        (CRIO, HOOK_FILE | {ETC: REFUSES}, "ok", "only a privileged pod"),
        (CRIO, HOOK_FILE | {CRIO_1: 'crio.runtime.hooks_dir = ["/other"]'}, "ok", "no pod"),
        (CRIO, dict.fromkeys(HOOK_FILE, "[]"), "unknown", "oci-nvidia-hook.json"),
        ("docker://27", {}, "unknown", "by hand"),
    ],
)
def test_ways_to_the_cards(tmp_path, runtime, files, result, word):
    write(tmp_path, process(7, "containerd") | process(8, "crio") | {"usr/bin/runc": ""} | files)
    (tmp_path / "usr/bin/linked").symlink_to(PACKAGED)
    expect(visible_devices(Host(tmp_path), CARDS, runtime), result, word)


def test_it_does_not_matter_without_an_nvidia_card(tmp_path):
    write(tmp_path, process(7, "containerd") | BY_DEFAULT)
    expect(visible_devices(Host(tmp_path), [card_status(PCI, "amd", None, None)], OLD), "unused")
