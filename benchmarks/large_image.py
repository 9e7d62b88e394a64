"""Peak memory of answering about a 30,000 x 30,000 tiled TIFF, beside the same question about a small image.

    python benchmarks/large_image.py [--side=30000] [model flags of map-agent ask]

The difference between the two is what the image costs beyond the model. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyvips

_QUESTION = "Locate the only plane. Answer with one box as [x1,y1,x2,y2]."


def _ask(folder: Path, side: int, flags: list[str]) -> dict[str, float]:
    path, noise = folder / f"{side}.tif", pyvips.Image.gaussnoise(1024, 1024, seed=0).cast("uchar").copy_memory()
    scene = noise.bandjoin([noise.fliphor(), noise.flipver()]).copy(interpretation="srgb")
    scene.embed(0, 0, side, side, extend="repeat").tiffsave(str(path), tile=True, bigtiff=True)
    command = [sys.executable, "-c", "from map_agent.cli.main import main; main()", "ask", str(path), _QUESTION]
    began = time.perf_counter()
    child = subprocess.Popen(
        [*command, f"--out={folder / str(side)}", "--agent=map", *flags], stdout=subprocess.DEVNULL
    )
    usage = os.wait4(child.pid, 0)[2]
    if not (folder / str(side) / "trace.json").exists():  # Not by its status, which is 1 too if it finds no plane.
        sys.exit(f"map-agent ask failed on the image of {side} pixels a side.")
    return {"peak_gb": usage.ru_maxrss * 1024 / 1e9, "seconds": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--side", type=int, default=30_000)
    own, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        small, large = (_ask(Path(folder), side, flags) for side in (1024, own.side))
    extra, ratio = large["peak_gb"] - small["peak_gb"], large["peak_gb"] / small["peak_gb"]
    print(json.dumps({"small": small, "large": large, "extra_gb": extra, "memory_ratio": ratio}, indent=1))


if __name__ == "__main__":
    main()
