"""Answers requests through an OpenAI-compatible chat endpoint."""

import base64
import functools
import io
import math
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from PIL import Image

from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.images import encode_png
from oddgrid.io.threads import cores, map_ahead
from oddgrid.rollout.models import TOP_TOKENS, Reply, Request
from oddgrid.vlm.messages import Message, as_messages

_FATAL = (401, 403, 404)  # A wrong key, model or address would fail every call alike.
_HOPELESS_BATCHES = 3
_SEEDS = 2**31  # Every server takes this many.


class EndpointModel:
    """A time-out, a lost connection, 408, 409, 429 and 5xx are retried with back-off, honouring Retry-After."""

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
    ) -> None:
        """`extra_body` is merged into each request, where None removes a field."""
        import openai  # Slow to import, and most runs have no use for it.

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
        self._secrets = [secret for secret in (key, address.password, *query.values()) if secret and len(secret) > 7]
        self._client = openai.OpenAI(
            base_url=address._replace(query="").geturl(),
            default_query=query,
            api_key=key or "unused",
            timeout=timeout,
            max_retries=attempts - 1,
        )
        self._name, self._concurrency, self._max_tokens = name, concurrency, max_tokens
        self._max_pixels, self._image_format, self._extra_body = max_pixels, image_format, dict(extra_body or {})
        self._unreachable = 0
        self.batch_size = 2 * concurrency
        self.settings = {
            "name": f"openai:{name}",
            "base_url": f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')}",
            "decoding": "temperature 0",
            "max_tokens": max_tokens,
            "images": {"max_pixels": max_pixels, "format": image_format},
            "extra_body": self._extra_body,
        }

    def input_pixels(self, size: tuple[int, int]) -> int:
        return min(size[0] * size[1], self._max_pixels or size[0] * size[1])  # The server may shrink it further.

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        # The questions of one scene show the same overview, which is large and is encoded once.
        images = {id(image): image for request in requests for image in request.images}
        urls = dict(
            zip(images, map_ahead(self._data_url, images.values(), workers=cores(), ahead=cores()), strict=True)
        )
        call = functools.partial(self._call, urls)
        replies = list(map_ahead(call, requests, workers=self._concurrency, ahead=len(requests)))
        if replies:
            lost = all((reply.error or "").startswith("no connection") for reply in replies)
            self._unreachable = self._unreachable + 1 if lost else 0
        require(
            self._unreachable < _HOPELESS_BATCHES,
            f"{self.settings['base_url']} cannot be reached. Once it can, run the same command again.",
        )
        return replies

    def _call(self, urls: Mapping[int, str], request: Request) -> Reply:
        import openai

        limit = min(request.max_tokens, self._max_tokens or request.max_tokens)
        body: dict[str, Any] = {"temperature": 0, "max_tokens": limit}
        if request.first_token:
            body |= {"logprobs": True, "top_logprobs": TOP_TOKENS}
        elif request.sampling:
            body |= {
                "temperature": request.sampling.temperature,
                "seed": request.sampling.seed % _SEEDS,
                "logprobs": True,
            }
        body |= self._extra_body
        messages = _chat(request, urls)
        try:
            completion = self._client.chat.completions.create(
                model=self._name, messages=messages, extra_body={k: v for k, v in body.items() if v is not None}
            )
        except openai.APIStatusError as error:
            message = f"HTTP {error.status_code}: {' '.join(self._redact(error.response.text).split())[:300]}"
            if error.status_code in _FATAL:
                # Not chained, since a traceback would print the server's unredacted words.
                raise UserError(f"{self.settings['base_url']} refused {self._name!r} with {message}") from None
            return Reply("", error=message)
        except openai.APITimeoutError:
            return Reply("", error="the call timed out")
        except openai.APIConnectionError:
            return Reply("", error=f"no connection to {self.settings['base_url']}")
        except (openai.APIError, ValueError):
            completion = None
        return self._read(completion)

    def _read(self, completion: Any) -> Reply:
        """Blank text is the model's answer, and scores 0. No text at all is the server's failure."""
        try:
            text = completion.choices[0].message.content
        except (AttributeError, IndexError, TypeError):
            text = None
        if not isinstance(text, str):
            return Reply("", error="the response holds no reply")
        counts = (getattr(completion.usage, name, None) or 0 for name in ("prompt_tokens", "completion_tokens"))
        try:
            likeliest = {
                one.token: float(one.logprob) for one in completion.choices[0].logprobs.content[0].top_logprobs
            }
        except (AttributeError, IndexError, TypeError, ValueError):  # Not asked for, or not offered.
            likeliest = {}
        first_token = {token: logp for token, logp in likeliest.items() if isinstance(token, str) and logp <= 0}
        try:
            logp = tuple(float(token.logprob) for token in completion.choices[0].logprobs.content)
        except (AttributeError, TypeError, ValueError):
            logp = ()
        reason = getattr(completion.choices[0], "finish_reason", None)
        return Reply(
            self._redact(text),
            next(counts),
            next(counts),
            first_token=first_token,
            logp=logp,
            finish_reason=self._redact(reason) if isinstance(reason, str) else "",
        )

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


def _chat(request: Request, urls: Mapping[int, str]) -> Any:
    """Only a user's text is sent as parts, since some servers take no parts from the other roles."""
    images = ({"type": "image_url", "image_url": {"url": urls[id(image)]}} for image in request.images)

    def content(message: Message) -> Any:
        if message.role != "user" and isinstance(message.content, str):
            return message.content
        return [{"type": "text", "text": part} if isinstance(part, str) else next(images) for part in message.parts]

    return [{"role": one.role, "content": content(one)} for one in as_messages(request.prompt, len(request.images))]
