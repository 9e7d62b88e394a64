"""Names of places: local or remote, and in the cache."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from oddgrid.io.errors import require

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    """Whether the path is in an object store, which has no append, lock or folder rename."""
    return "://" in os.fspath(path)


def local_path(path: PathLike) -> Path:
    """For what can only be written to a disk."""
    require(not is_remote(path), f"{path}: this must be a local folder. Copy it to the bucket afterwards.")
    return Path(path).expanduser()


def cache_folder(name: str = "") -> Path:
    """Where this host keeps what it can fetch or make again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "oddgrid")
    return Path(os.environ.get("ODDGRID_CACHE") or default).expanduser().resolve() / name


def digest(value: Any) -> str:
    """A short, stable fingerprint of bytes or of anything that JSON can hold."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:12]
