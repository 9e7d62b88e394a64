"""Times the grading of a step's replies by a scripted judge that takes a second, beside one call at a time.

    python benchmarks/slow_judge.py

The judge is a local HTTP server that refuses one call with a 503. The policy is a tiny model with random weights.
"""

import http.server
import itertools
import json
import tempfile
import threading
import time
import urllib.request
from typing import Any

from PIL import Image

from oddgrid.train import train

_REFUSED_CALL = 100


class _Judge(http.server.BaseHTTPRequestHandler):
    calls = itertools.count(1)

    def do_GET(self) -> None:
        time.sleep(1)
        self.send_response(503 if next(self.calls) == _REFUSED_CALL else 200)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def main() -> None:
    server = _Server(("127.0.0.1", 0), _Judge)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def judge(reply: str, record: Any) -> float:
        urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}").close()
        return len(reply)

    records = [
        {"image": Image.new("RGB", (32, 32), (n, 0, 0)), "question": "Which?", "answer": "red"} for n in range(32)
    ]

    def seconds(prompts: int, calls: int) -> list[float]:
        grpo = {"steps": 2, "prompts": prompts, "replies": 8, "updates": 1, "max_reply_tokens": 8}
        with tempfile.TemporaryDirectory() as folder:
            config = {"grpo": grpo, "parallel": {"calls": calls}}
            rows = train(config, folder, data=records, validation=records[:1], reward=judge)
        return [row["sample_seconds"] for row in rows[:-1]]

    (first, concurrent), (_, serial) = seconds(32, 64), seconds(1, 1)
    figures = {"seconds_for_256": concurrent, "with_compiling_and_a_503": first, "serial_seconds_for_8": serial}
    print(json.dumps(figures | {"speedup": (serial / 8) / (concurrent / 256)}, indent=1))


if __name__ == "__main__":
    main()
