"""Answers `gpu-dra list` and `doctor`, so that they need not open the cards beside a running plugin."""

import functools
import socket
import socketserver
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dra_plugin.model.status import NodeStatus
from dra_plugin.node.unix_server import UnixServer

_NAME = "status.sock"
_TIMEOUT_S = 5


def ask(state_dir: Path) -> NodeStatus | None:
    """None if no plugin answers in a form that this release reads."""
    try:
        with socket.socket(socket.AF_UNIX) as plugin:
            plugin.settimeout(_TIMEOUT_S)
            plugin.connect(str(state_dir / _NAME))
            with plugin.makefile("rb") as answer:
                return _format().validate_json(answer.read())
    except (OSError, ValidationError):
        return None


def serve_status(state_dir: Path, status: Callable[[], NodeStatus]) -> UnixServer:
    class Handler(socketserver.StreamRequestHandler):
        timeout = _TIMEOUT_S

        def handle(self) -> None:
            self.wfile.write(_format().dump_json(status()))

    return UnixServer(state_dir / _NAME, Handler)


@functools.cache
def _format() -> TypeAdapter[NodeStatus]:
    return TypeAdapter(NodeStatus)
