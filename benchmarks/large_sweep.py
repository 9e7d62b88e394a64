"""Peak memory of sweeping a 30,000 px scene beside a small one, and the time to merge 100,000 boxes beside 10,000.

    python benchmarks/large_sweep.py [--side=30000]

The model is a script behind a loopback endpoint, which lists the same five boxes for every tile. Linux only.
"""

import argparse
import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyvips
import shapely

from map_agent.agent.search import tiles
from map_agent.agent.search.merging import merge

_BOXES = json.dumps([{"bbox_2d": [x, 490, x + 20, 510]} for x in range(300, 700, 80)])


class _Scripted(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": _BOXES}, "finish_reason": "stop"}]}).encode())

    def log_message(self, *_: object) -> None:
        """It is silent."""


def _sweep(folder: Path, side: int, port: int) -> dict[str, float]:
    path, noise = folder / f"{side}.tif", pyvips.Image.gaussnoise(1024, 1024, seed=0).cast("uchar").copy_memory()
    scene = noise.bandjoin([noise.fliphor(), noise.flipver()]).copy(interpretation="srgb")
    scene.embed(0, 0, side, side, extend="repeat").tiffsave(str(path), tile=True, bigtiff=True)
    command = [sys.executable, "-c", "from map_agent.cli.main import main; main()", "ask", str(path), "--object=car"]
    command += [f"--out={folder / str(side)}", "--budget=5000", "--model=openai:script"]
    began = time.perf_counter()
    child = subprocess.Popen([*command, f"--base_url=http://127.0.0.1:{port}/v1"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"map-agent ask failed on the scene of {side} pixels a side.")
    calls = len(json.loads((folder / str(side) / "trace.json").read_text())["trace"])
    return {"calls": calls, "peak_gb": usage.ru_maxrss * 1024 / 1e9, "seconds": time.perf_counter() - began}


def _merge(objects: int) -> dict[str, float]:
    """Objects of 20 px, one to each square of 100 px, with edges that are off by up to 2 px in each tile."""
    random, across = np.random.default_rng(0), round(objects**0.5)
    corners = 100 * np.argwhere(np.ones((across, across))) + random.uniform(0, 70, (across**2, 2))
    truth, size = np.hstack([corners, corners + 20]), (100 * across, 100 * across)
    index, found = shapely.STRtree(shapely.box(*truth.T)), {}
    for tile in tiles.overlapping(shapely.box(0, 0, *size), 1024, size):
        seen = truth[index.query(shapely.box(*tile))]
        seen = np.clip(seen + random.uniform(-2, 2, seen.shape), tile[:2] * 2, tile[2:] * 2)
        found[tile] = list(map(tuple, seen[(seen[:, 2:] > seen[:, :2]).all(axis=1)].tolist()))
    began, merged = time.perf_counter(), merge(found, size)
    seconds = time.perf_counter() - began
    return {"objects": len(truth), "boxes": sum(map(len, found.values())), "merged": len(merged), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--side", type=int, default=30_000)
    side, server = parser.parse_args().side, http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Scripted)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        small, large = (_sweep(Path(folder), own, server.server_port) for own in (1024, side))
    few, many = _merge(10_000), _merge(100_000)
    ratios = {"memory_ratio": large["peak_gb"] / small["peak_gb"], "merge_ratio": many["seconds"] / few["seconds"]}
    print(json.dumps({"small": small, "large": large, "few": few, "many": many, **ratios}, indent=1))


if __name__ == "__main__":
    main()
