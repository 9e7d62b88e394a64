"""A chat endpoint on loopback that answers from a script."""

import http.server
import json
import threading
import time


def reply(text, finish_reason="stop", **message):
    choice = {"message": {"content": text, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}


class Server(http.server.ThreadingHTTPServer):
    """Answers from `script` in turn, and then with `usual`.

    A response is a status and a body, a function from the request's body to those, or a number of seconds for which
    to send only spaces.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.usual, self.retry_after = [], reply("B"), "0.01"
        self.bodies, self.keys, self.waiting, self.most = [], set(), [], 0
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.flags = ["--model=openai:m", f"--base_url={self.url}", "--attempts=1"]
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def prompts(self):
        return [body["messages"][-1]["content"][-1]["text"] for body in self.bodies]

    def handle_error(self, *_):
        """A client that timed out has gone."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(asked)
        server.keys.add(self.headers["Authorization"])
        response = server.script.pop(0) if server.script else server.usual
        delay = response if isinstance(response, float) else 0
        status, body = reply("late") if delay else response(asked) if callable(response) else response
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()
        server.waiting.append(self)
        server.most = max(server.most, len(server.waiting))
        for _ in range(round(delay * 10)):
            self.wfile.write(b" ")
            time.sleep(0.1)
        server.waiting.remove(self)
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass
