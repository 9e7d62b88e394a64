"""Keeps keys from the servers that they are not for, and out of stored files."""

import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from oddgrid.io.paths import digest

# By a name's last word, so that `stop_tokens` and `session_mode` are none. A model's special tokens are none either.
_SECRET_NAME = re.compile(
    r"(?:keys?|(?<!think_)(?<!stop_)(?<!eos_)(?<!bos_)token|secrets?|passw(?:or)?d|auth(?:orization)?|credentials?"
    r"|bearer|signature|cookies?|session(?:.?id)?)$",
    re.IGNORECASE,
)
_PLAIN_NAMES = ("reasoning_effort", "effort", "verbosity", "service_tier", "type", "detail", "stop")


def is_openai_key_for(base_url: str) -> bool:
    """Whether the address is OpenAI's, or one that the environment names beside OPENAI_API_KEY."""
    scheme, host, _ = origin = _origin(base_url)
    paired = [_origin(os.environ.get(name, "")) for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE")]
    return bool(host) and (origin in paired or (scheme == "https" and f".{host}".endswith(".api.openai.com")))


def _origin(url: str) -> tuple[str, str | None, int | None]:
    try:
        address = urllib.parse.urlsplit(url.strip())
        return address.scheme, address.hostname, address.port or {"http": 80, "https": 443}.get(address.scheme)
    except ValueError:
        return "", None, None


def without_secrets(value: Any, name: str = "", *, is_secret: bool = False) -> Any:
    """JSON as it may be stored. Text under a name like a key's is left out, and other text becomes a digest.

    So a key can be replaced in the middle of a run, and any other change makes another run.
    """
    if isinstance(value, dict):
        return {
            key: without_secrets(inner, key, is_secret=is_secret or bool(_SECRET_NAME.search(key)))
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(inner, name, is_secret=is_secret) for inner in value]
    if is_secret and type(value) in (str, int):
        return "[secret]"
    return f"[text {digest(value)}]" if isinstance(value, str) and name not in _PLAIN_NAMES else value


def hidden_texts(value: Any, stored: Any) -> Iterator[tuple[str, bool]]:
    """Each text that `without_secrets` hid to make `stored`, and whether its name says that it is a secret."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from hidden_texts(value[key], stored[key])
    elif value != stored:
        yield str(value), stored == "[secret]"
