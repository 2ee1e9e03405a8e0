"""A local stand-in for the API server, which serves plain objects by path."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextlib.contextmanager
def serving(kubeconfig, answers, namespace=None):
    """An answer is an object or a status. A POST is echoed, as a dry run with every gate on is."""

    def answer(method, path, body):
        return answers.get("POST", body) if method == "POST" else answers.get(path, 404)

    with answering(kubeconfig, answer, namespace) as seen:
        yield seen


@contextlib.contextmanager
def answering(kubeconfig, respond, namespace=None):
    """`respond` is given one request at a time."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            self.answer(respond(self.command, self.path.partition("?")[0], body))

        do_POST = do_PUT = do_DELETE = do_GET

        def answer(self, found):
            seen.append(f"{self.command} {self.path}")
            is_status = isinstance(found, int)
            self.send_response(found if is_status else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"message": "refused"} if is_status else found).encode())

        def log_message(self, *_):
            pass

    class Server(HTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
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
