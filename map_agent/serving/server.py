"""The HTTP server. Its threads read requests, and one worker feeds their episodes to the model as they come."""

import hmac
import http.server
import ipaddress
import itertools
import json
import queue
import threading
import traceback
import urllib.parse
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from map_agent.serving.completions import Completion, Limits
from map_agent.uhr_micro.agents import Agent
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.rollout import EndpointModel, Model, Outcome, run_episodes
from oddgrid.rollout.driver import driving


@dataclass(eq=False)
class _Job:
    completion: Completion
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # By the driver's numbers.
    future: Future[list[Outcome]] = field(default_factory=Future)


class Server(http.server.ThreadingHTTPServer):
    """An OpenAI-compatible server, started by `serve_forever`. Any `key` must be sent as a bearer token."""

    request_queue_size = 256

    def __init__(
        self,
        model: Model,
        agent: Agent,
        host: str = "127.0.0.1",
        port: int = 8000,
        key: str | None = None,
        limits: Limits = Limits(),  # noqa: B008
    ) -> None:
        check_address(host, key)
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}:{port} ({first_line(error)}). Choose another --port.") from error
        self.agent, self.key, self.limits = agent, key, limits
        self.name, self.url = str(model.settings.get("name")), f"http://{host}:{self.server_port}/v1"
        self.is_proxy = isinstance(model, EndpointModel)  # A local model fails a call only for what was asked.
        self.room = threading.Semaphore(limits.queue)
        self._model, self._jobs = model, queue.SimpleQueue[_Job | None]()
        threading.Thread(target=self._work, daemon=True).start()

    def answer(self, completion: Completion) -> list[Outcome]:
        self._jobs.put(job := _Job(completion))
        return job.future.result()

    def server_close(self) -> None:
        super().server_close()
        if hasattr(self, "_jobs"):
            self._jobs.put(None)

    def _work(self) -> None:
        while first := self._jobs.get():
            owners: dict[int, _Job] = {}
            try:
                self._run(first, owners)
            except Exception as error:  # One request must not fail those beside it, nor end the worker.
                self._retry_apart(list(dict.fromkeys(owners.values())), error)

    def _run(self, first: _Job, owners: dict[int, _Job]) -> None:
        """Until nothing is left to do. `owners` has the job of each episode that is running."""
        numbers, arrived = itertools.count(), [first]
        with driving(self._model) as driver:
            while arrived or not driver.is_idle:
                for job in arrived:
                    owners |= {next(numbers): job for _ in job.completion.episodes}
                    driver.add(job.completion.episodes)
                for number, outcome in driver.step():
                    job = owners.pop(number)
                    job.outcomes[number] = outcome
                    if len(job.outcomes) == len(job.completion.episodes):
                        job.future.set_result([job.outcomes[own] for own in sorted(job.outcomes)])
                arrived = self._arrived()

    def _arrived(self) -> list[_Job]:
        jobs = [self._jobs.get() for _ in range(self._jobs.qsize())]
        if None in jobs:
            self._jobs.put(None)  # For `_work`, which it ends.
        return [job for job in jobs if job]

    def _retry_apart(self, jobs: list[_Job], error: Exception) -> None:
        if len(jobs) == 1:
            jobs[0].future.set_exception(error)
            return
        for job in jobs:
            try:
                job.future.set_result(run_episodes(job.completion.episodes, self._model))
            except Exception as own:
                job.future.set_exception(own)


def check_address(host: str, key: str | None) -> None:
    require(key or _is_loopback(host), f"Other machines could reach {host}, so the server needs a key. Set --key_env.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    timeout = 120  # Seconds without a byte from the client.

    def do_GET(self) -> None:
        if self._admits("/v1/models"):
            model = {"id": self.server.name, "object": "model", "created": 0, "owned_by": "oddgrid"}
            self._send(200, json.dumps({"object": "list", "data": [model]}))

    def do_POST(self) -> None:
        if not self._admits("/v1/chat/completions"):
            return
        length, most = self.headers.get("Content-Length", ""), self.server.limits.body_bytes
        if self.headers.get_content_type() != "application/json" or not length.isdecimal():
            self._refuse(400, "Send application/json, with a Content-Length.")
        elif int(length) > most:
            self._refuse(413, f"The request is too large: the limit is {most:,} bytes.")
        elif not self.server.room.acquire(blocking=False):
            self._refuse(429, f"{self.server.limits.queue} requests are waiting already.")
        else:
            try:
                self._complete(int(length))
            finally:
                self.server.room.release()

    def _complete(self, length: int) -> None:
        try:
            body = json.loads(self.rfile.read(length))
        except (ValueError, RecursionError) as error:
            self._refuse(400, f"The body is not valid JSON ({first_line(error)}).", is_read=True)
            return
        try:
            completion = Completion.of(body, self.server.agent, self.server.limits)
            del body
            outcomes = self.server.answer(completion)
        except UserError as error:
            self._refuse(400, str(error), is_read=True)
            return
        except Exception as error:
            traceback.print_exc()
            self._refuse(500, first_line(error), is_read=True)
            return
        if failure := next((outcome.error for outcome in outcomes if outcome.error), None):
            is_upstream = self.server.is_proxy and "the image is damaged" not in failure
            self._refuse(502 if is_upstream else 400, failure, is_read=True)
        elif completion.is_streamed:
            text = json.dumps(completion.response(outcomes, self.server.name))
            self._send(200, f"data: {text}\n\ndata: [DONE]\n\n", "text/event-stream")
        else:
            self._send(200, json.dumps(completion.response(outcomes, self.server.name)))

    def _admits(self, path: str) -> bool:
        key, given = self.server.key, self.headers.get("Authorization", "")
        if key and not hmac.compare_digest(given.encode(), f"Bearer {key}".encode()):
            self._refuse(401, "The API key is wrong or missing.")
        # Without this, a web page could reach a server that has no key, under a name of its own.
        elif not key and not _is_loopback(self.headers.get("Host", "").rsplit(":", 1)[0].strip("[]")):
            self._refuse(403, "A server without a key answers only to a loopback address.")
        elif urllib.parse.urlsplit(self.path).path.rstrip("/") not in (path, path.removeprefix("/v1")):
            self._refuse(404, "This server has POST /v1/chat/completions and GET /v1/models.")
        else:
            return True
        return False

    def _refuse(self, status: int, message: str, *, is_read: bool = False) -> None:
        # A client sees the response only once it has sent its whole body.
        length = self.headers.get("Content-Length", "")
        unread = (
            min(int(length), 4 * self.server.limits.body_bytes + 2**24) if length.isdecimal() and not is_read else 0
        )
        while unread > 0 and (piece := self.rfile.read(min(unread, 2**20))):
            unread -= len(piece)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self._send(status, json.dumps({"error": {"message": message, "type": kind}}))

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        if status == 429:
            self.send_header("Retry-After", "5")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: Any) -> None:
        """Requests are not logged."""
