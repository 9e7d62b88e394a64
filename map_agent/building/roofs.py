"""Drawn scenes that cannot be answered without zooming, in UHR-Micro's layout.

Each has one yard with a small roof, whose pattern is made of single pixels. All patterns have the same mean colour, so
any shrunken view shows only a dark spot. With views of 32 px and a lattice of 4 x 4, it takes two zooms to see it.
"""

import json
from pathlib import Path

import filelock
import numpy as np
from PIL import Image

from map_agent.imagery import Rect
from map_agent.questions.dataset import FORMAT_VERSION, PROVENANCE
from oddgrid.io import files, terminal
from oddgrid.io.paths import cache_folder

_VERSION = 1  # Raised when the same seed gives other scenes.
_SCENES = {"Train": 2048, "Validation": 200, "Test": 400}
_SIDE, _PLOT = 512, 32  # The yard is one plot.
_YARD = (60, 40, 30)
_ROOF_SIDES = range(12, 30, 2)
_TASK = "Understanding/Classification"
_PATTERNS = {"plain": (0, 0), "lined across": (1, 0), "lined down": (0, 1), "chequered": (1, 1)}
_QUESTION = "\n".join(
    ["How is the roof patterned?", *(f"{letter}. {name}" for letter, name in zip("ABCD", _PATTERNS, strict=True))]
)


def cached(seed: int = 0) -> Path:
    folder = cache_folder("roofs") / f"v{_VERSION}-seed{seed}"
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            write_roofs(folder, _SCENES, seed)
    return folder


def write_roofs(out: Path, scenes: dict[str, int], seed: int = 0) -> None:
    """`scenes` has each split's count. The patterns take turns, so each letter is right equally often."""
    with files.staged_folder(out) as folder, terminal.progress("drawing roofs", sum(scenes.values())) as advance:
        (folder / "Datasource").mkdir()
        done = 0
        for split, count in scenes.items():
            (folder / split / _TASK).mkdir(parents=True)
            pairs = [{"image": f"Datasource/{split}{n}.png", "qa": f"{split}/{_TASK}/{n}.json"} for n in range(count)]
            for index, pair in enumerate(pairs):
                image, roof = _scene(np.random.default_rng([seed, *split.encode(), index]), index % len(_PATTERNS))
                image.save(folder / pair["image"], compress_level=1)
                question = {"Question": _QUESTION, "Answer": "ABCD"[index % 4], "Targets": json.dumps([roof])}
                (folder / pair["qa"]).write_text(json.dumps(question))
                advance(done := done + 1)
            files.write_json(folder / split / "index.json", {"pairs": pairs})
        made = {
            "format_version": FORMAT_VERSION,
            "description": "Drawn roofs, not UHR-Micro",
            "settings": {"seed": seed},
        }
        files.write_json(folder / PROVENANCE, made)


def _scene(random: np.random.Generator, pattern: int) -> tuple[Image.Image, Rect]:
    plots = np.array([205, 215, 175]) + random.normal(0, 4, (_SIDE // _PLOT, _SIDE // _PLOT, 3))
    pixels = plots.astype(np.uint8).repeat(_PLOT, axis=0).repeat(_PLOT, axis=1)
    side = int(random.choice(_ROOF_SIDES))
    x, y = yard = _PLOT * random.integers(_SIDE // _PLOT, size=2)
    pixels[y : y + _PLOT, x : x + _PLOT] = _YARD
    corner = yard + 2 * random.integers((_PLOT - side) // 2 + 1, size=2)
    (left, top), (down, across) = corner.tolist(), list(_PATTERNS.values())[pattern]
    rows, columns = np.indices((side, side))
    contrast = 60 * bool(pattern) * (-1) ** (down * rows + across * columns)
    pixels[top : top + side, left : left + side] = random.integers(60, 100, 3) + contrast[..., None]
    return Image.fromarray(pixels), Rect(left, top, left + side, top + side)
