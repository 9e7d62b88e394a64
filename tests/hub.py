"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub.constants


def serve_hub(tmp_path, monkeypatch):
    """Serves `files`, and notes in `fetched` those that were downloaded."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(self.path.partition("?")[0])
            if "/resolve/" in path:
                body = server.files[name := path.split("/", 6)[6]]
                server.fetched += [name] * (self.command == "GET")
            elif "/tree/" in path:
                listed = [{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in server.files.items()]
                body = json.dumps(listed).encode()
            else:
                body = json.dumps({"id": "a/b", "sha": "c" * 40}).encode()
            self.send_response(200)
            for key, value in {
                "Content-Length": len(body),
                "ETag": hashlib.sha1(body).hexdigest(),
                "X-Repo-Commit": "c" * 40,
            }.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fetched, url = {}, [], f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
