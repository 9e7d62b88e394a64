"""Times the grid generator beside a stand-in for the authors': our own code, rasterising each cell's SVG anew.

python benchmarks/generator.py [--count=1400]
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

from oddgrid.bench import Generated, write_released
from oddgrid.bench.icons import IconSet
from oddgrid.bench.svg import rasterise
from oddgrid.io.threads import cores, map_ahead

_BASELINE_IMAGES = 28


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1400)
    count = parser.parse_args().count
    source = Generated(counts={"test": count})
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        source.count("test")
        icon_seconds = time.perf_counter() - began
        write_released(source, "test", Path(out))
        rate = count / (time.perf_counter() - began)

    paths = IconSet().paths

    def cell_by_cell(index: int) -> None:
        record, _ = source.sample("test", index)
        for _ in range(math.prod(record.grid)):
            rasterise(paths[index])

    began = time.perf_counter()
    list(map_ahead(cell_by_cell, range(_BASELINE_IMAGES), workers=cores(), ahead=cores()))
    baseline = _BASELINE_IMAGES / (time.perf_counter() - began)
    figures = {
        "cores": cores(),
        "images_per_second": rate,
        "of_which_icon_seconds": icon_seconds,
        "baseline": baseline,
    }
    print(json.dumps(figures | {"speedup": rate / baseline}, indent=1))


if __name__ == "__main__":
    main()
