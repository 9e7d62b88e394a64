"""Time to build a benchmark from one crowded scene, beside the same for a tenth of its objects.

    python benchmarks/large_labels.py [--objects=100000]

A ratio of 10 or less means that the time grows no faster than the number of objects.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from map_agent.building import build_benchmark

_SIDE = 12_000
_CLASSES = ("small-vehicle", "large-vehicle", "ship", "plane", "storage-tank")


def _seconds(objects: int, classes: int) -> float:
    corners = np.random.default_rng(0).integers(0, _SIDE - 20, (objects, 2))
    rows = [
        f"{x} {y} {x + 9} {y + 1} {x + 8} {y + 9} {x} {y + 8} {_CLASSES[n % classes]} 0"
        for n, (x, y) in enumerate(corners)
    ]
    with tempfile.TemporaryDirectory() as folder:
        Image.new("L", (_SIDE, _SIDE)).save(Path(folder, "scene.png"), compress_level=1)
        Path(folder, "scene.txt").write_text("\n".join(rows))
        began = time.perf_counter()
        build_benchmark(folder, folder, Path(folder, "out"))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--objects", type=int, default=100_000)
    objects, figures = parser.parse_args().objects, {}
    for classes in (1, len(_CLASSES)):
        few, many = _seconds(objects // 10, classes), _seconds(objects, classes)
        figures[f"{classes} class(es)"] = {"tenth_seconds": few, "seconds": many, "ratio": many / few}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
