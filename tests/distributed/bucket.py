"""Enough of Cloud Storage's JSON API, on loopback. Like the real one it has no append and no folders to rename."""

import hashlib
import json
import re
import threading
import time
import uuid
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c


class Bucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.handle_error = lambda *_: None  # A client that was killed has gone.
        self.objects, self.uploads, self.downloads, self.lock = {}, {}, [], threading.RLock()
        threading.Thread(target=self.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{address}"
        # Every client comes here, for credentials too, so that none asks a metadata server.
        self.environment = {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        }

    def put(self, name, data):
        self.objects[name] = data, time.time_ns() // 1000

    def put_folder(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def read(self, name):
        return self.objects[name][0]

    def describe(self, name):
        data, generation = self.objects[name]
        written = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(generation // 10**6))
        return {
            **{"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(data))},
            **{"generation": str(generation), "metageneration": "1", "updated": written, "timeCreated": written},
            "md5Hash": b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": b64encode(google_crc32c.value(data).to_bytes(4)).decode(),
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match = re.fullmatch(r"(/upload|/download)?/storage/v1/b/bucket(/o(?:/(.*))?)?/?", url.path)
        with self.server.lock:
            reply = self._route(match, dict(parse_qsl(url.query)), body) if match else (404, {}, {})
        status, content, headers = reply
        content = content if isinstance(content, bytes) else json.dumps(content).encode() * (status not in (204, 304))
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _route(self, match, query, body):
        bucket, name = self.server, unquote(match[3] or query.get("name", ""))
        generation = str(bucket.objects.get(name, (None, 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "precondition failed"}}, {}
        if match[1] == "/upload":
            return self._upload(name, query, body)
        if not match[2]:
            return 200, {"kind": "storage#bucket", "name": "bucket"}, {}
        if not name:
            return self._list(query.get("prefix", ""), query.get("delimiter"))
        if self.command == "POST":
            return 400, {"error": {"code": 400, "message": "no copy, compose or rename here"}}, {}
        if name not in bucket.objects:
            return 404, {"error": {"code": 404, "message": "no such object"}}, {}
        if self.command == "DELETE":
            del bucket.objects[name]
            return 204, {}, {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, {}, {}
        if query.get("alt") != "media":
            return 200, bucket.describe(name), {}
        bucket.downloads.append(name)
        data, headers = bucket.read(name), {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))) or not data:
            return 200, data, headers
        first, last = (int(span[1]), int(span[2] or len(data))) if span[1] else (len(data) - int(span[2]), len(data))
        part = data[first : last + 1]
        return 206, part, headers | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}

    def _list(self, prefix, delimiter):
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        nested = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in nested})
        items = [self.server.describe(name) for name in names if name not in nested]
        return (
            200,
            {"kind": "storage#objects"} | {k: v for k, v in {"items": items, "prefixes": folders}.items() if v},
            {},
        )

    def _upload(self, name, query, body):
        bucket = self.server
        if query.get("uploadType") == "multipart":
            boundary = re.search(r'boundary="?([^";]+)', self.headers["Content-Type"])[1].encode()
            described, content = (
                re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in body.split(b"--" + boundary)[1:3]
            )
            name, body = json.loads(described)["name"], content[:-1]
        elif "upload_id" in query:
            name, so_far = bucket.uploads[query["upload_id"]]
            so_far += body
            if self.headers.get("Content-Range", "").endswith("*"):
                return 308, b"", {"Range": f"bytes=0-{len(so_far) - 1}"}
            body = bytes(so_far)
        elif query.get("uploadType") == "resumable":
            key = uuid.uuid4().hex
            bucket.uploads[key] = name or json.loads(body)["name"], bytearray()
            return 200, {}, {"Location": f"{bucket.url}/upload/storage/v1/b/bucket/o?upload_id={key}"}
        bucket.put(name, body)
        return 200, bucket.describe(name), {}
