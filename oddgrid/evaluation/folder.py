"""An evaluation's folder, and whether it holds this very evaluation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from etils import epath

from oddgrid.evaluation.benchmark import Benchmark
from oddgrid.io import files, sources
from oddgrid.io.contents import CONTENTS
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.journal import journal_rows
from oddgrid.io.paths import PathLike, digest
from oddgrid.rollout.secrets import without_secrets

FORMAT_VERSION = 2  # Version 1 has no digests of code, columns, whole weights or whole images.
SETTINGS, SAMPLES = "settings.json", "samples.jsonl"


@dataclass(frozen=True)
class Identity:
    """All that makes an evaluation's results."""

    settings: Json
    images: Mapping[str, Sequence[str]]  # Each sample's digests.

    @classmethod
    def of(cls, benchmark: Benchmark, source: Json) -> "Identity":
        """`source` has the model's settings, or the digest of the predictions."""
        code = sources.digests(sources.place_of(type(benchmark))) | benchmark.settings.get(CONTENTS, {})
        return cls({"benchmark": benchmark.settings | {CONTENTS: code}, **source}, benchmark.image_digests())

    def default_folder(self, stem: str) -> epath.Path:
        """The folder under runs/eval that holds it, or else a new one."""
        root, stem = epath.Path("runs", "eval"), re.sub(r"[^\w.-]+", "_", stem)
        named = root / f"{stem}-{digest([self.settings, dict(self.images)])[:6]}"
        others = [root / name for name in files.visible_names(root) if name.rpartition("-")[0] == stem]
        return next((one for one in [named, *others] if (one / SETTINGS).exists() and not self.changes(one)), named)

    def changes(self, out: epath.Path) -> list[str]:
        """How the folder's evaluation differs. An image may have changed if no reply to it is stored."""
        stored = _read(out)
        if stored["format_version"] == 1:
            return [*files.differences(_as_today(stored["settings"], self.settings), self.settings).values()]
        changed = {id for id, own in stored["images"].items() if own != list(self.images.get(id, own))}
        journals = [out / SAMPLES, *out.glob(f".*.{SAMPLES}")] if changed else []
        answered = (row["id"] for path in journals for row in journal_rows(path) if not row.get("error"))
        images = [f"the image of sample {id!r} has changed" for id in answered if id in changed]
        return [*files.differences(stored["settings"], self.settings).values(), *images]

    def check(self, out: epath.Path) -> None:
        """Refuses a folder that holds anything else."""
        if not (out / SETTINGS).exists():
            found = files.visible_names(out)
            require(not found, f"{out} holds other files ({files.describe_contents(out)}). Choose another --out.")
        elif changes := self.changes(out):
            require(False, f"{out} holds another evaluation: {'; '.join(changes[:3])}. Choose another --out.")

    def write(self, out: epath.Path) -> None:
        stored = {"format_version": FORMAT_VERSION, "settings": self.settings, "images": dict(self.images)}
        files.write_json(out / SETTINGS, stored)


def stored_settings(folder: PathLike) -> Json:
    """Those of the evaluation that the folder holds. Empty if it holds none."""
    return _read(out)["settings"] if ((out := files.resolve(folder)) / SETTINGS).exists() else {}


def has_earlier_scores(out: epath.Path) -> bool:
    """Whether its replies were scored by an earlier release, whose lenient reader may have read them otherwise."""
    return (out / SETTINGS).exists() and _read(out)["format_version"] == 1


def _read(out: epath.Path) -> Json:
    stored = files.read_object(out / SETTINGS)
    files.check_version(stored, FORMAT_VERSION, out / SETTINGS)
    return stored


def _as_today(stored: Json, today: Json) -> Json:
    """Settings of version 1. What they do not record is taken to be as it is today."""
    settings = dict(stored)
    for part in {"benchmark", "model"} & stored.keys() & today.keys():
        settings[part] = stored[part] | {key: today[part][key] for key in [CONTENTS] if key in today[part]}
    if "extra_body" in settings.get("model", ()):
        settings["model"]["extra_body"] = without_secrets(settings["model"]["extra_body"])
    if settings["benchmark"].get("agent_version") == 2 and settings["benchmark"]["agent"] != "search":
        settings["benchmark"]["agent_version"] = 3  # Only the search was rebuilt.
    return settings
