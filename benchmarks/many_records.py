"""Time and memory until training begins on a parquet file of 100,000 images, beside a hundredth of them.

    python benchmarks/many_records.py [--records=100000]

Each run is ended when it has checked every record, opened the model and printed what it will train. Linux only.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from oddgrid.io.images import encode_png

_ROOT = Path(__file__).parent.parent
_PICTURES, _SIDE = 1000, 96  # Noise of this size takes 28 kB as a PNG.


def _write(path: Path, records: int) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (_PICTURES, _SIDE, _SIDE, 3), np.uint8)
    rows: list[dict[str, Any]] = [
        {"problem": "<image>How many?", "answer": str(n % 7), "images": [encode_png(Image.fromarray(pixels))]}
        for n, pixels in enumerate(noise)
    ]
    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
        for start in range(0, records, _PICTURES):
            # Bytes after a PNG's end leave its pixels alone, and make each record's image a file of its own.
            own = [row | {"images": [row["images"][0] + b"%d" % start]} for row in rows[: records - start]]
            writer.write_table(pyarrow.Table.from_pylist(own))


def _start(folder: Path, records: int) -> dict[str, float]:
    _write(data := folder / f"{records}.parquet", records)
    command = [sys.executable, f"{_ROOT}/train.py", f"--config={_ROOT}/configs/vqa.py:smolvlm"]
    command += [f"--config.task.train={data}", f"--workdir={folder / str(records)}"]
    environment, began = os.environ | {"ODDGRID_CACHE": str(folder), "PYTHONUNBUFFERED": "1"}, time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    if not any(line.startswith("Its parts") for line in child.stdout or ()):
        sys.exit(f"Training did not begin on {records} records.")
    seconds = time.perf_counter() - began
    os.kill(child.pid, signal.SIGKILL)
    peak = os.wait4(child.pid, 0)[2].ru_maxrss * 1024
    return {"file_gb": data.stat().st_size / 1e9, "seconds": seconds, "peak_gb": peak / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=100_000)
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        few, many = (_start(Path(folder), count) for count in (records // 100, records))
    ratios = {f"{key}_ratio": many[key] / few[key] for key in ("seconds", "peak_gb")}
    print(json.dumps({"few": few, "many": many, **ratios}, indent=1))


if __name__ == "__main__":
    main()
