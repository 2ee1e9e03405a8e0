"""A local stand-in for the API server, which serves plain objects by path."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextlib.contextmanager
def serving(kubeconfig, answers, namespace=None):
    """An answer is an object or a status. A POST is echoed, as a dry run with every gate on is."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(answers.get(self.path.partition("?")[0], 404))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(answers.get("POST", body))

        def answer(self, found):
            seen.append(f"{self.command} {self.path}")
            is_status = isinstance(found, int)
            self.send_response(found if is_status else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"message": "refused"} if is_status else found).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        content = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": namespace}}],
            "current-context": "c",
        }
        kubeconfig.parent.mkdir(parents=True, exist_ok=True)
        kubeconfig.write_text(json.dumps(content))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()
