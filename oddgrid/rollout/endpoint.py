"""Answers requests through an OpenAI-compatible chat endpoint."""

import asyncio
import base64
import contextlib
import dataclasses
import io
import json
import math
import random
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import cachetools
from PIL import Image

from oddgrid.io import terminal
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json
from oddgrid.io.images import encode_png
from oddgrid.rollout import secrets
from oddgrid.rollout.chat_api import chat_messages, read_completion
from oddgrid.rollout.coordinates import IN_PIXELS
from oddgrid.rollout.endpoint_stream import EndpointStream, Result, calling
from oddgrid.rollout.models import TOP_TOKENS, Reply, Request
from oddgrid.rollout.refusals import Refusal, retry_after
from oddgrid.vlm.messages import offered_tools

if TYPE_CHECKING:
    import openai

_HOPELESS_BATCHES = 3  # In a row, with no connection.
_HOPELESS_PROMPTS = 2  # In a row, refused alike, with different pictures.
_ANNOUNCED_WAIT, _LONGEST_WAIT = 10, 3600  # Seconds.
_REMEMBERED_IMAGES = 16
_SEEDS = 2**31  # Every server takes this many.
_WITHOUT = {
    "temperature": "Its replies are sampled as the server sees fit, and may differ between runs.",
    "logprobs": "Where a choice is asked for, the reply's words decide.",
    "seed": "Its replies may differ between runs.",
}


class EndpointModel:
    """A time-out, a lost connection, 408, 409, 429 and 5xx are retried with back-off, honouring Retry-After.

    If the server refuses an optional field, as reasoning models do, the call is made again without it.
    """

    def __init__(
        self,
        name: str,
        base_url: str,
        api_key: str | None = None,
        *,
        concurrency: int = 8,
        timeout: float = 300,
        attempts: int = 5,
        max_tokens: int | None = None,
        max_pixels: int | None = None,
        image_format: Literal["png", "jpeg"] = "png",
        extra_body: Mapping[str, Any] | None = None,
        boxes_in_pixels: bool = False,
    ) -> None:
        """`max_tokens` replaces every request's limit. `extra_body` is merged into each, and None removes a field."""
        try:
            address = urllib.parse.urlsplit(base_url)
            _ = address.port
        except ValueError as error:
            raise UserError(f"--base_url is not a URL ({first_line(error)}).") from error
        require(
            address.scheme in ("http", "https") and address.hostname, "--base_url must start with http:// or https://."
        )
        key = (api_key or "").strip()
        require(key.isascii() and key.isprintable(), "The API key holds a character that cannot be sent in a header.")
        query = dict(urllib.parse.parse_qsl(address.query))
        self._extra_body = dict(extra_body or {})
        stored_body = secrets.without_secrets(self._extra_body)
        hidden = dict(secrets.hidden_texts(self._extra_body, stored_body))
        known = (key, address.password, *query.values(), *filter(hidden.get, hidden))
        self._secrets = [secret for secret in known if secret and len(secret) > 7]
        self._unquoted = [text for text in hidden if len(text) > 3]  # A server's error may repeat the request.
        self._is_openai, self._has_key = secrets.is_openai_key_for(base_url), bool(key)
        self._connection: Json = {
            "base_url": address._replace(query="").geturl(),
            "default_query": query,
            "api_key": key or "unused",
        }
        self._timeout, self._attempts = timeout, attempts
        self._name, self._concurrency, self._max_tokens = name, concurrency, max_tokens
        self._max_pixels, self._image_format = max_pixels, image_format
        self._refused_fields: set[str] = set()
        self._unreachable, self._has_replied = 0, False
        self._refusals: list[tuple[Refusal, object]] = []  # Since the last reply, each with its prompt's pictures.
        self.batch_size = 2 * concurrency
        self.settings = {
            "name": f"openai:{name}",
            "base_url": f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')}",
            "decoding": "temperature 0",
            "max_tokens": max_tokens,
            "images": {"max_pixels": max_pixels, "format": image_format},
            **({IN_PIXELS: True} if boxes_in_pixels else {}),
            "extra_body": stored_body,
        }

    def input_pixels(self, size: tuple[int, int]) -> int:
        return min(size[0] * size[1], self._max_pixels or size[0] * size[1])  # The server may shrink it further.

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        replies: dict[Any, Reply] = {}
        with self.stream() as stream:
            stream.submit(dict(enumerate(requests)))
            while len(replies) < len(requests):
                replies |= stream.step()
        return [replies[index] for index in range(len(requests))]

    @contextlib.contextmanager
    def stream(self) -> Iterator[EndpointStream]:
        import openai  # Slow to import, and most runs have no use for it.

        # The questions of one scene show the same overview, which is large and is encoded once.
        encoded = cachetools.LRUCache[int, tuple[Image.Image, asyncio.Future[str]]](_REMEMBERED_IMAGES)

        async def url(image: Image.Image) -> str:
            if id(image) not in encoded:
                encoded[id(image)] = image, asyncio.ensure_future(asyncio.to_thread(self._data_url, image))
            return await asyncio.shield(encoded[id(image)][1])

        async def call(client: "openai.AsyncOpenAI", request: Request) -> Result:
            urls = {id(image): await url(image) for image in request.images}
            return await self._call(client, request, chat_messages(request, urls)), hash(tuple(urls.values()))

        # The client would take these from the environment, and send them anywhere.
        headers = {} if self._is_openai else dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
        client = openai.AsyncOpenAI(
            **self._connection, default_headers=cast("Any", headers), timeout=None, max_retries=0
        )
        with calling(client, call, self._concurrency) as start:
            yield EndpointStream(start, self._stop_if_hopeless, self.batch_size)

    def _stop_if_hopeless(self, batch: Sequence[Result]) -> None:
        results, pictures = zip(*batch, strict=True)
        url, refusals = self.settings["base_url"], [result for result in results if isinstance(result, Refusal)]
        if fatal := next((refusal for refusal in refusals if refusal.is_fatal), None):
            advice = " No key was sent: name its variable with --api_key_env." * (
                fatal.status == 401 and not self._has_key
            )
            raise UserError(f"{url} refused {self._name!r} with {fatal}{advice}")
        if len(refusals) < len(results):
            self._unreachable, self._refusals, self._has_replied = 0, [], True
            return
        last = refusals[-1]
        self._unreachable = (
            self._unreachable + 1 if all(one.words.startswith("no connection") for one in refusals) else 0
        )
        require(
            self._unreachable < _HOPELESS_BATCHES, f"{url} cannot be reached. Once it can, run the same command again."
        )
        self._refusals = [*self._refusals[-self.batch_size :], *zip(refusals, pictures, strict=True)]
        alike = {shown for refusal, shown in self._refusals if refusal.gist == last.gist}
        # The crops of one flagged scene can fill a batch, and that must not keep the run from the other scenes.
        if 400 <= last.status < 500 and not (last.is_moderation and self._has_replied):
            whole_batch = all(refusal.gist == last.gist for refusal in refusals)
            require(not whole_batch or len(alike) < _HOPELESS_PROMPTS, f"{url} refused a whole batch with {last}")

    async def _call(self, client: "openai.AsyncOpenAI", request: Request, messages: Any) -> Reply | Refusal:
        failures = 0
        while True:
            fields, left_out = self._fields(request)
            result = await self._post(client, messages, fields)
            if isinstance(result, Reply):
                return dataclasses.replace(result, text=self._redact(result.text), refused=left_out)
            if result.is_out_of_tokens:
                return Reply("", finish_reason="length", refused=left_out)
            if field := result.refused_field(fields.keys() - self._extra_body.keys()):
                if field in _WITHOUT and field not in self._refused_fields:
                    terminal.warn(f"{self._name} takes no {field}, so that is left out. {_WITHOUT[field]} ({result})")
                self._refused_fields.add(field)
                continue
            failures += 1
            wait = min(2**failures / 4, 8) * random.uniform(0.75, 1) if result.wait is None else result.wait
            if not result.is_retryable or failures >= self._attempts or wait > _LONGEST_WAIT:
                return result
            if wait >= _ANNOUNCED_WAIT:
                terminal.say(f"Waiting {wait:.0f} s, as the server asks (Retry-After), after {result}", stderr=True)
            await asyncio.sleep(wait)

    def _fields(self, request: Request) -> tuple[Json, tuple[str, ...]]:
        """All of the body but its messages, and the names of the fields that it lacks for the server's sake."""
        renamed = "max_tokens" in self._refused_fields or "max_completion_tokens" in self._extra_body
        fields: Json = {"max_completion_tokens" if renamed else "max_tokens": self._max_tokens or request.max_tokens}
        if request.first_token or not request.sampling:
            fields |= {"temperature": 0} | ({"logprobs": True} if request.first_token else {})
        else:
            sampling = request.sampling
            fields |= {"temperature": sampling.temperature, "seed": sampling.seed % _SEEDS, "logprobs": True}
            fields |= {"top_p": sampling.top_p} if sampling.top_p < 1 else {}
        if tools := offered_tools(request.prompt):
            fields["tools"] = tools
        left_out = tuple(sorted(fields.keys() & self._refused_fields))
        fields = {key: value for key, value in fields.items() if key not in left_out} | self._extra_body
        if request.first_token and fields.get("logprobs"):
            fields.setdefault("top_logprobs", TOP_TOKENS)
        return {key: value for key, value in fields.items() if value is not None}, left_out

    async def _post(self, client: "openai.AsyncOpenAI", messages: Any, fields: Json) -> Reply | Refusal:
        import openai

        try:
            # The client's own time-out starts again with each byte, so a server that trickles would never meet it.
            async with asyncio.timeout(self._timeout):
                response = await client.chat.completions.with_raw_response.create(
                    model=self._name, messages=messages, extra_body=fields
                )
        except openai.APIStatusError as error:
            return Refusal(self._quote(error.response.text), error.status_code, retry_after(error.response.headers))
        except TimeoutError:
            return Refusal(f"the call timed out after {self._timeout:g} s (--timeout)")
        except openai.APIConnectionError:
            return Refusal(f"no connection to {self.settings['base_url']}")
        try:
            reply = read_completion(json.loads(response.text))
        except (ValueError, RecursionError):
            reply = None
        return reply or Refusal(f"the response holds no reply: {self._quote(response.text) or 'it is empty'}")

    def _quote(self, text: str) -> str:
        for hidden in self._unquoted:
            text = text.replace(hidden, "[hidden]")
        return " ".join(self._redact(text).split())

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _data_url(self, image: Image.Image) -> str:
        if self._max_pixels and (scale := math.sqrt(self._max_pixels / (image.width * image.height))) < 1:
            size = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
            image = image.resize(size, Image.Resampling.BICUBIC)
        if self._image_format == "png":
            data = encode_png(image)
        else:
            image.save(buffer := io.BytesIO(), "JPEG", quality=95)
            data = buffer.getvalue()
        return f"data:image/{self._image_format};base64,{base64.b64encode(data).decode()}"
