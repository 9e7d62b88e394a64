"""What an endpoint's error means: try again, ask in another way, fail the sample, or stop the run."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_UNSUPPORTED = (
    r"unsupported|not (?:\w+ ){0,2}(?:support|allow|enabl|avail|permit)|unknown|unrecogni|invalid|only|deprecat"
)
# The fields that a request can do without, each with the words by which servers refuse it.
_OPTIONAL = {
    "max_tokens": r"max_completion_tokens\W* instead|max_tokens\W* is not supported|unsupported[^.]*max_tokens",
    "temperature": rf"^(?=.*temperature).*(?:{_UNSUPPORTED}|must be)",
    "logprobs": r"log[\s_-]?prob",
    "seed": rf"^(?=.*\bseed\b).*(?:{_UNSUPPORTED})",
}


@dataclass(frozen=True)
class Refusal:
    words: str  # The server's own.
    status: int = 0  # 0 where there was no HTTP error: a time-out, no connection, or a response without a reply.
    wait: float | None = None  # Seconds, from Retry-After.

    def __str__(self) -> str:
        text = f"HTTP {self.status}: {self.words[:600]}" if self.status else self.words[:600]
        if self.status == 413 or self._says(r"(?:image|request|payload|body)[^.]{0,80}(?:too (?:large|big)|exceed)"):
            return f"{text} To send smaller images, lower --max_pixels or add --image_format=jpeg."
        if self._says(r"context (?:length|size|window)|max(?:imum)?[\s_]model[\s_]len|tokens.{0,40}too large"):
            return f"{text} To need fewer tokens, lower --max_pixels or --max_tokens."
        if self._says(r"\btool"):
            return f"{text} To zoom without tools, add --action=cell."
        return text

    @property
    def is_retryable(self) -> bool:
        return self.status in (0, 408, 409, 429) or self.status >= 500

    @property
    def is_fatal(self) -> bool:
        """A wrong key, model or address would fail every call alike."""
        return self.status in (401, 404)

    @property
    def is_moderation(self) -> bool:
        return self._says(r"content[\s_](?:policy|filter|management)|moderation|flagged|safety|inappropriate")

    @property
    def is_out_of_tokens(self) -> bool:
        """OpenAI gives an error, and not an empty reply, if the reasoning used up a very small limit."""
        return self.status == 400 and self._says("output limit was reached")

    @property
    def gist(self) -> tuple[int, str]:
        """Equal for refusals that differ only in their numbers and request ids."""
        return self.status, re.sub(r"\S*\d\S*", "", self.words)

    def refused_field(self, sent: Iterable[str]) -> str | None:
        """The optional field, among those that were sent, that the server objects to."""
        fields = (field for field in _OPTIONAL if field in sent and self._says(_OPTIONAL[field]))
        return next(fields, None) if self.status in (400, 403, 422) else None

    def _says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.words[:2000], re.IGNORECASE))


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The header holds seconds or a date."""
    text = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(float(text), 0) if math.isfinite(float(text)) else None
    date = email.utils.parsedate_tz(text)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else None
