"""Fetching models and datasets from the Hugging Face hub."""

import difflib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from oddgrid.io import archives, terminal
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.threads import map_ahead

_TRANSFERS = 8
_ANNOUNCED_BYTES = 10_000_000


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


class Repository:
    """A dataset's files and their sizes, listed before any is fetched. Offline, they are those in the cache."""

    def __init__(self, name: str) -> None:
        import huggingface_hub.constants

        self.name, self._cache = name, Path(huggingface_hub.constants.HF_HUB_CACHE)
        try:
            api = huggingface_hub.HfApi()
            revision = api.dataset_info(name).sha
            listed = api.list_repo_tree(name, repo_type="dataset", revision=revision, recursive=True)
            self.sizes = {entry.path: entry.size for entry in listed if isinstance(entry, huggingface_hub.RepoFile)}
            self.root = self._cache / f"datasets--{name.replace('/', '--')}" / "snapshots" / str(revision)
        except Exception:  # As in `download`, which gives the cached copy or says what is wrong.
            self.root = download(name, "dataset", patterns=[])
            self.sizes = dict.fromkeys(archives.visible_files(self.root), 0)

    def fetch(self, paths: Sequence[str]) -> None:
        """Afterwards they lie under `root`."""
        import huggingface_hub

        def fetch(path: str) -> None:
            try:
                huggingface_hub.hf_hub_download(self.name, path, repo_type="dataset")
            except Exception as error:
                raise UserError(f"{path} of {self.name!r} could not be fetched ({first_line(error)}).") from error

        missing = [path for path in paths if not (self.root / path).exists()]
        if (size := sum(self.sizes[path] for path in missing)) > _ANNOUNCED_BYTES:
            archives.require_room(self._cache, size, f"Downloading {self.name}", "HF_HOME")
            terminal.say(f"Downloading {size / 1e9:.2f} GB of {self.name} into {self._cache}.", stderr=True)
        list(map_ahead(fetch, missing, workers=_TRANSFERS, ahead=_TRANSFERS))


def download_dataset(name: str, layout: archives.Layout, is_needed: Callable[[str], bool] = lambda _: True) -> Path:
    """The needed files, unpacked. Nothing is fetched if their names show that they could not be read."""
    repository = Repository(name)
    needed = list(filter(is_needed, repository.sizes))
    if any(map(layout.index.search, needed)):
        needed = [path for path in needed if not path.lower().endswith(".parquet")]  # A copy, for the hub's viewer.
    parts = [path for path in needed if re.search(r"\.(?:7z|rar|z?[0-9]{2,3}|part[\w-]*|a[a-z])$", path)]
    require(
        not parts and any(layout.index.search(path) or archives.is_packed(path) for path in needed),
        f"The dataset {name!r} is not in a layout that can be read, so nothing was downloaded. Its files include "
        f"{', '.join((parts or list(repository.sizes))[:8])}. Download and unpack it, and give --data the folder.",
    )
    repository.fetch(needed)
    return archives.unpacked(repository.root, needed, layout)
