"""Fetching models and datasets from the Hugging Face hub."""

import difflib
from pathlib import Path
from typing import Literal

from oddgrid.io.errors import UserError, first_line


def download(name: str, kind: Literal["model", "dataset"], patterns: list[str] | None = None) -> Path:
    """The local copy of a repository's matching files; the cached one if the hub cannot be reached."""
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type=kind, allow_patterns=patterns, ignore_patterns=["onnx/*"]
        )
    except Exception as error:  # The client lets through whatever its HTTP library raises.
        near = difflib.get_close_matches(name, map(str, Path(name).parent.glob("*/")), n=1, cutoff=0.8)
        advice = f"Did you mean {near[0]!r}?" if near else "Check the name, the network and, if it is gated, HF_TOKEN."
        raise UserError(
            f"The {kind} {name!r} is not a folder, and could not be fetched from the Hugging Face hub "
            f"({first_line(error).rstrip('.')}). {advice}"
        ) from error
    return Path(str(folder))
