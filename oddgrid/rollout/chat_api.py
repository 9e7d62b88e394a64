"""The JSON of OpenAI's chat completions, as real servers write it."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from oddgrid.io.files import Json
from oddgrid.rollout.models import Reply, Request
from oddgrid.vlm.messages import Message, as_messages
from oddgrid.vlm.tool_calls import tool_call

_FILTERED = ("content_filter", "safety", "prohibited_content", "recitation", "refusal", "sensitive", "blocklist")
_CUT_OFF = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_FAILED = ("abort", "error")
# A server's tokenizer is unknown here, so these are the forms that control tokens have in the usual models.
_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s]{1,60}>|\[/?(?:INST|IMG\w*|SYSTEM_PROMPT|TOOL_\w+|gMASK)\]"
    r"|</?(?:s|bos|eos|pad|unk|sop|video|audio|global-img|row_\d+_col_\d+|(?:start|begin|end)_of_\w{1,30}"
    r"|\w{0,30}(?:image|img|IMG|media)\w{0,30})>"
)


def chat_messages(request: Request, urls: Mapping[int, str]) -> list[Json]:
    """`urls` has each image by its `id`. Only a user's text is sent as parts, since some servers take no others."""
    images = ({"type": "image_url", "image_url": {"url": urls[id(image)]}} for image in request.images)

    def content(message: Message) -> Any:
        if message.role != "user" and isinstance(message.content, str):
            return _as_text(message.content)
        return [
            {"type": "text", "text": _as_text(part)} if isinstance(part, str) else next(images)
            for part in message.parts
        ]

    messages = map(_without_tool_role, as_messages(request.prompt, len(request.images)))
    return [{"role": one.role, "content": content(one)} for one in messages]


def _without_tool_role(message: Message) -> Message:
    """The API takes no image from a tool. Qwen's template gives a user's message of this form the same tokens."""
    if message.role != "tool":
        return message
    return Message("user", ("<tool_response>\n", *message.parts, "\n</tool_response>"))


def _written_call(call: Json) -> str:
    """A call that the server took out of the reply's text."""
    arguments = call["function"]["arguments"]
    with contextlib.suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    return tool_call(call["function"]["name"], arguments)


def _as_text(text: str) -> str:
    """Keeps what spells a control token as text, by a zero-width space inside it."""
    return _CONTROL_TOKEN.sub(
        lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text.encode(errors="replace").decode()
    )


def read_completion(completion: Any) -> Reply | None:
    """None is a failure of the server's. Blank text is the model's answer, and so is a cut-off or filtered reply."""
    try:
        choice = completion["choices"][0]
        message, reason = choice.get("message") or {}, str(choice.get("finish_reason") or "").lower()
        text, refusal = message.get("content"), message.get("refusal")
        if isinstance(text, list):  # Parts of other types hold reasoning.
            refusal = next((part["refusal"] for part in text if part.get("type") == "refusal"), refusal)
            text = "".join(p["text"] for p in text if p.get("type") in ("text", "output_text") and not p.get("thought"))
        if calls := message.get("tool_calls"):
            text = "\n".join(filter(None, [text, *map(_written_call, calls)]))
    except (AttributeError, KeyError, IndexError, TypeError):
        return None
    if reason.startswith(_FILTERED) or (refusal and not text):
        text, reason = text or refusal or "", "content_filter"
    elif reason in _CUT_OFF:
        text, reason = text or "", "length"
    if reason in _FAILED or not isinstance(text, str):
        return None

    counts, first_token, logp = (0, 0), dict[str, float](), tuple[float, ...]()
    with contextlib.suppress(KeyError, TypeError, ValueError):  # Each of these is optional.
        counts = int(completion["usage"]["prompt_tokens"]), int(completion["usage"]["completion_tokens"])
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):
        tokens = choice["logprobs"]["content"]
        logp = tuple(float(token["logprob"]) for token in tokens)
        # Where the server took the reasoning out of the text, its first token is not the answer's.
        if not (message.get("reasoning_content") or message.get("reasoning")):
            likeliest = tokens[0]["top_logprobs"]
            first_token = {str(one["token"]): float(one["logprob"]) for one in likeliest if one["logprob"] <= 0}
    return Reply(text, *counts, first_token=first_token, logp=logp, finish_reason=reason)
