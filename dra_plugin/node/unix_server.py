"""A socket in the state folder, for root alone."""

import socketserver
import threading
from pathlib import Path


def serve_unix(path: Path, handler: type[socketserver.BaseRequestHandler]) -> socketserver.BaseServer:
    path.unlink(missing_ok=True)
    server = socketserver.ThreadingUnixStreamServer(str(path), handler, bind_and_activate=False)
    server.daemon_threads, server.request_queue_size = True, 128
    server.server_bind()
    path.chmod(0o600)
    server.server_activate()
    threading.Thread(target=server.serve_forever, args=(3600,), name=path.stem, daemon=True).start()
    return server
