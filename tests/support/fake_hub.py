"""A model hub on the loopback address, as much of one as the real client needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


@contextmanager
def serve(repositories, claimed_bytes=None, ranges=True):
    """Yields the endpoint, and a list that collects each request as (method, path, bytes sent)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0].lstrip("/")
            repository = "/".join(path.removeprefix("api/models/").split("/")[:2])
            if (folder := repositories.get(repository)) is None:
                return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            if path.startswith("api/"):
                files = [{"rfilename": file.name} for file in folder.iterdir()]
                return self.answer(200, json.dumps({"id": repository, "sha": COMMIT, "siblings": files}).encode(), {})
            file = folder / path.split("/")[-1]
            data = file.read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
            if claimed_bytes and file.suffix in (".safetensors", ".gguf"):
                headers["X-Linked-Size"] = claimed_bytes
            if ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                return self.answer(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
            return self.answer(200, data, headers)

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            sent = body if self.command == "GET" else b""
            requests.append((self.command, self.path, len(sent)))
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(sent)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
