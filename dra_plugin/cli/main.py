"""The `gpu-dra` command."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from dra_plugin import __version__
from dra_plugin.cli.options import (
    add_controller_options,
    add_host_options,
    add_option,
    add_serve_options,
    add_supervisor_options,
)
from dra_plugin.model.terms import parse_kinds, parse_switch

_KUBECONFIG = "a kubeconfig file; else $KUBECONFIG, ~/.kube/config or the pod's service account"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu-dra", description="A Kubernetes DRA kubelet plugin for GPUs.")
    parser.add_argument("--version", action="version", version=f"gpu-dra {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, statuses: str = "", writes: bool = False) -> argparse.ArgumentParser:
        promise = "" if writes else "It changes nothing. "
        epilog = f"{promise}Exit status: {statuses}; 2 for wrong usage." if statuses else None
        added = commands.add_parser(name, help=about, description=about, epilog=epilog, allow_abbrev=False)
        if statuses:
            added.add_argument(
                "-o", "--output", choices=("text", "json"), default="text", help="default text"
            )
        return added

    add_serve_options(command("serve", "publish this node's GPUs and prepare them for the kubelet"))
    add_supervisor_options(
        command("mps-supervisor", "run this node's MPS daemons, which must outlive the plugin")
    )
    add_controller_options(
        command("controller", "keep the DeviceClasses of GPUClasses, and serve the webhook")
    )
    about = "show this node's cards, their partitions and who holds them"
    _add_node_options(command("list", about, "0, or 3 if something could not be read"))
    about = "check this node and its cluster, and say how to mend each fault"
    _add_doctor_options(
        command("doctor", about, "0 with no fault, 1 with one, 3 if a check could not be made")
    )
    about = "say why a pod has no GPU yet"
    _add_explain_options(
        command("explain", about, "0 if it has its GPU, 1 if a cause is found, 3 if none is")
    )
    about = "compare this machine's cards with the simulator's table, for a bug report"
    add_host_options(
        command("compare", about, "0 with no difference, 1 with one, 3 if a card could not be read")
    )
    statuses = "0 if it is so now, 1 if that is refused, 3 if the API server could not be used"
    _add_grant_options(
        command("grant", "let a namespace use cards", statuses, writes=True),
        "reserve them: no other namespace may use them",
    )
    _add_grant_options(
        command("revoke", "take a namespace's grants of cards back", statuses, writes=True),
        "makes no difference: a reservation ends with its grant",
    )
    return parser


def _add_node_options(parser: argparse.ArgumentParser) -> None:
    name = _matching(r"([a-z0-9][a-z0-9.-]{0,252})?", "a Node's name")
    add_option(parser, "node-name", name, "", "the name of this Node; else the plugin's, or the host's")
    add_host_options(parser)


def _add_doctor_options(parser: argparse.ArgumentParser) -> None:
    _add_node_options(parser)
    option = functools.partial(add_option, parser)
    switch = functools.partial(add_option, parser, nargs="?", const="true")
    option("kubeconfig", str, None, _KUBECONFIG)
    option(
        "cdi-dir",
        lambda text: Path(_matching("/.*", "an absolute path")(text)),
        "/var/run/cdi",
        "as for serve",
    )
    option("offers", parse_kinds, "all", "as for serve")
    for flag in ("vfio", "vfio-allow-virtual-machines", "evict-on-failure"):
        switch(flag, parse_switch, "false", "as for serve")


def _add_explain_options(parser: argparse.ArgumentParser) -> None:
    pod = _matching(r"[a-z0-9][a-z0-9.-]{0,252}", "a pod's name")
    parser.add_argument(
        "pod", metavar="POD", type=lambda text: pod(text.removeprefix("pod/")), help="its name"
    )
    namespace = _matching(r"[a-z0-9][a-z0-9-]{0,62}", "a namespace's name")
    parser.add_argument(
        "-n", "--namespace", type=namespace, help="the pod's; else that of the current context"
    )
    add_option(parser, "kubeconfig", str, None, _KUBECONFIG)


def _add_grant_options(parser: argparse.ArgumentParser, exclusive: str) -> None:
    namespace = _matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name")
    parser.add_argument("namespace", metavar="NAMESPACE", type=namespace, help="its name")
    parser.add_argument(
        "--device",
        metavar="CARD",
        type=_matching(r".{1,300}", "a card's name"),
        action="append",
        required=True,
        help="a PhysicalGPU's name, or its card's UUID; may be repeated",
    )
    parser.add_argument("--exclusive", action="store_true", help=exclusive)
    add_option(parser, "kubeconfig", str, None, _KUBECONFIG)


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        return text

    return checked


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    # Imported late, so that no command loads another's libraries, and --help loads none.
    if options.command == "mps-supervisor":
        from dra_plugin.cli.supervise import supervise

        return supervise(options)
    if options.command == "controller":
        from dra_plugin.cli.controller import control

        return control(options)
    if options.command == "serve":
        from dra_plugin.cli.serve import serve

        return serve(options)
    from dra_plugin.commands.run import run

    return run(options)


if __name__ == "__main__":
    sys.exit(main())
