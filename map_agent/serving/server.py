"""The HTTP server, on uvicorn."""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import socket
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from map_agent.serving.completions import Completion, Limits
from map_agent.serving.worker import Worker
from map_agent.uhr_micro.agents import Agent
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.rollout import EndpointModel, Model, Outcome

_UPLOADS = 4  # The bodies that are being read may together be this many times the largest.
_HUNG_UP = 499  # No client sees this status.


class Server:
    """An OpenAI-compatible server, started by `serve_forever`. Any `key` must be sent as a bearer token."""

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
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}:{port} ({first_line(error)}). Choose another --port.") from error
        self.agent, self.key, self.limits, self.name = agent, key, limits, str(model.settings.get("name"))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/v1"
        self._model, self._worker, self._stopped = model, Worker(model), threading.Event()
        self._answering = self._uploaded = 0
        app = Starlette(
            routes=[Route("/{path:path}", self._respond, methods=["GET", "POST"])],
            exception_handlers={HTTPException: _refusal},
        )
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1)
        )

    def serve_forever(self) -> None:
        try:
            self._uvicorn.run([self._socket])
        finally:
            self._stopped.set()

    def shutdown(self) -> None:
        """Ends `serve_forever`, from another thread."""
        self._uvicorn.should_exit = True
        self._stopped.wait()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._uvicorn.should_exit = True
        self._worker.close()
        if not self._uvicorn.started:
            self._socket.close()

    async def _respond(self, request: Request) -> Response:
        self._admit(request)
        route = request.method, request.url.path.rstrip("/").removeprefix("/v1")
        if route == ("GET", "/models"):
            model = {"id": self.name, "object": "model", "created": 0, "owned_by": "oddgrid"}
            return Response(json.dumps({"object": "list", "data": [model]}), media_type="application/json")
        if route != ("POST", "/chat/completions"):
            raise HTTPException(404, "This server has POST /v1/chat/completions and GET /v1/models.")
        try:
            return await self._complete(request)
        except ClientDisconnect:
            return Response(status_code=_HUNG_UP)
        except UserError as error:
            raise HTTPException(400, str(error)) from error
        except HTTPException:
            raise
        except Exception as error:
            traceback.print_exc()
            raise HTTPException(500, first_line(error)) from error

    def _admit(self, request: Request) -> None:
        given, host = request.headers.get("Authorization", ""), request.headers.get("Host", "")
        if self.key and not hmac.compare_digest(given.encode(), f"Bearer {self.key}".encode()):
            raise HTTPException(401, "The API key is wrong or missing.")
        # Without this, a web page could reach a server that has no key, under a name of its own.
        if not self.key and not _is_loopback(host.rsplit(":", 1)[0].strip("[]")):
            raise HTTPException(403, "A server without a key answers only to a loopback address.")

    async def _complete(self, request: Request) -> Response:
        body = await self._read_body(request)
        with self._place_in_queue():
            completion = await run_in_threadpool(self._parse, body)
            del body
            outcomes = await self._answer(completion, request)
        if failure := next((outcome.error for outcome in outcomes if outcome.error), None):
            # A local model fails a call only for what was asked.
            is_upstream = isinstance(self._model, EndpointModel) and "the image is damaged" not in failure
            raise HTTPException(502 if is_upstream else 400, failure)
        text = json.dumps(completion.response(outcomes, self.name))
        if completion.is_streamed:
            return Response(f"data: {text}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
        return Response(text, media_type="application/json")

    async def _read_body(self, request: Request) -> bytearray:
        """An upload takes no place in the queue, so one that stalls keeps nobody waiting."""
        kind = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        require(kind == "application/json", "Send application/json.")
        body, most, pieces = bytearray(), self.limits.body_bytes, request.stream()
        try:
            while piece := await asyncio.wait_for(anext(pieces), self.limits.stall_seconds):
                body += piece
                self._uploaded += len(piece)
                if max(len(body), int(request.headers.get("Content-Length", 0))) > most:
                    raise HTTPException(413, f"The request is too large: the limit is {most:,} bytes.")
                if self._uploaded > _UPLOADS * most:
                    raise HTTPException(429, "Too much is being uploaded already.")
        except TimeoutError:
            raise HTTPException(408, f"No byte of the body came for {self.limits.stall_seconds:g} s.") from None
        finally:
            self._uploaded -= len(body)
        return body

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._answering >= self.limits.queue:
            raise HTTPException(429, f"{self.limits.queue} requests are waiting already.")
        self._answering += 1
        try:
            yield
        finally:
            self._answering -= 1

    def _parse(self, body: bytearray) -> Completion:
        try:
            asked = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise UserError(f"The body is not valid JSON ({first_line(error)}).") from error
        return Completion.of(asked, self.agent, self._model, self.limits)

    async def _answer(self, completion: Completion, request: Request) -> list[Outcome]:
        answered = asyncio.wrap_future(self._worker.submit(completion.episodes))
        hung_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())  # The only message after the body.
        try:
            await asyncio.wait([answered, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if not answered.done():
                raise ClientDisconnect
            return answered.result()
        finally:
            answered.cancel()
            hung_up.cancel()


def check_address(host: str, key: str | None) -> None:
    require(key or _is_loopback(host), f"Other machines could reach {host}, so the server needs a key. Set --key_env.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = error.status_code
    refusal = {"message": error.detail, "type": "invalid_request_error" if status < 500 else "server_error"}
    headers = {429: {"Retry-After": "5"}, 408: {"Connection": "close"}}.get(status)
    return Response(json.dumps({"error": refusal}), status, headers, "application/json")
