"""Fetching models and datasets from the Hugging Face hub."""

from pathlib import Path
from typing import Literal

from oddgrid.runtime.errors import UserError, first_line


def download(name: str, kind: Literal["model", "dataset"], patterns: list[str] | None = None) -> Path:
    """The local copy of a repository's matching files; the cached one if the hub cannot be reached."""
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type=kind, allow_patterns=patterns, ignore_patterns=["onnx/*"]
        )
    except Exception as error:  # The client lets through whatever its HTTP library raises.
        raise UserError(
            f"The {kind} {name!r} is not a folder, and could not be fetched from the Hugging Face hub "
            f"({first_line(error).rstrip('.')}). Check the name, the network and, if it is gated, HF_TOKEN."
        ) from error
    return Path(str(folder))
