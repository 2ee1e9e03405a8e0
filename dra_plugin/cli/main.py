"""The `gpu-dra` command."""

import argparse
import sys
from collections.abc import Sequence

from dra_plugin import __version__
from dra_plugin.cli.options import add_serve_options, add_supervisor_options


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu-dra", description="A Kubernetes DRA kubelet plugin for GPUs.")
    parser.add_argument("--version", action="version", version=f"gpu-dra {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "publish this node's GPUs and prepare them for the kubelet"
    add_serve_options(commands.add_parser("serve", help=about, description=about, allow_abbrev=False))
    about = "run this node's MPS daemons, which must outlive the plugin"
    add_supervisor_options(
        commands.add_parser("mps-supervisor", help=about, description=about, allow_abbrev=False)
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    # Imported late, so that neither --help nor the supervisor loads gRPC.
    if options.command == "mps-supervisor":
        from dra_plugin.cli.supervise import supervise

        return supervise(options)
    from dra_plugin.cli.serve import serve

    return serve(options)


if __name__ == "__main__":
    sys.exit(main())
