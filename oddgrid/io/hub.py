"""Fetching models and datasets from the Hugging Face hub."""

import difflib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from oddgrid.io import archives, terminal
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.threads import map_ahead

_TRANSFERS = 8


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


def download_dataset(name: str, layout: archives.Layout, is_needed: Callable[[str], bool] = lambda _: True) -> Path:
    """The needed files, unpacked. They are listed first, so that nothing is fetched that could not be read or held."""
    import huggingface_hub.constants

    try:
        api = huggingface_hub.HfApi()
        revision = api.dataset_info(name).sha
        listed = api.list_repo_tree(name, repo_type="dataset", revision=revision, recursive=True)
        sizes = {entry.path: entry.size for entry in listed if isinstance(entry, huggingface_hub.RepoFile)}
    except Exception:  # As in `download`, which gives the cached copy or says what is wrong.
        root = download(name, "dataset", patterns=[])
        return archives.unpacked(root, list(filter(is_needed, archives.visible_files(root))), layout)
    needed = [path for path in sizes if is_needed(path)]
    if any(map(layout.index.search, needed)):
        needed = [path for path in needed if not path.lower().endswith(".parquet")]  # A copy, for the hub's viewer.
    parts = [path for path in needed if re.search(r"\.(?:7z|rar|z?[0-9]{2,3}|part[\w-]*|a[a-z])$", path)]
    require(
        not parts and any(layout.index.search(path) or archives.is_packed(path) for path in needed),
        f"The dataset {name!r} is not in a layout that can be read, so nothing was downloaded. Its {len(sizes)} files "
        f"include {', '.join((parts or list(sizes))[:8])}. Download and unpack it, and give --data the folder.",
    )
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    root = cache / f"datasets--{name.replace('/', '--')}" / "snapshots" / str(revision)
    if missing := [path for path in needed if not (root / path).exists()]:
        size = sum(sizes[path] for path in missing)
        archives.require_room(cache, size, f"Downloading {name}", "HF_HOME")
        terminal.say(f"Downloading {len(missing)} file(s) of {name}, {size / 1e9:.2f} GB, into {cache}.", stderr=True)

        def fetch(path: str) -> None:
            try:
                huggingface_hub.hf_hub_download(name, path, repo_type="dataset")
            except Exception as error:
                raise UserError(f"{path} of {name!r} could not be fetched ({first_line(error)}).") from error

        list(map_ahead(fetch, missing, workers=_TRANSFERS, ahead=_TRANSFERS))
    return archives.unpacked(root, needed, layout)
