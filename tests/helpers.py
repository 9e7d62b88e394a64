import io
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import rasterio
import safetensors.numpy
from PIL import Image

from oddgrid.vlm import TinySize, create_tiny

ROOT = Path(__file__).parents[1]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def vectors(name, kind):
    rows = map(json.loads, (ROOT / "tests" / "data" / f"{name}.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def write_geotiff(path, pixels, mask=None, **options):
    """`pixels` is (bands, rows, columns). Unless told otherwise, it lies in UTM zone 16 at half a metre a pixel."""
    place = {"driver": "GTiff", "crs": "EPSG:32616", "transform": rasterio.Affine(0.5, 0, 733_600, 0, -0.5, 3_725_000)}
    shape = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    with rasterio.open(path, "w", dtype=pixels.dtype, **shape, **place | options) as dataset:
        dataset.write(pixels)
        if mask is not None:
            dataset.write_mask(mask)
    return path


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def noisy_tiny(folder, tied=False):
    size = TinySize(width=48, layers=3, vision_layers=3, heads=2, patch=4, merge=2, position_side=5, tied=tied)
    create_tiny(folder, ["Which one is odd?", "\\boxed{Row 1, Column 2}"], size)
    random = np.random.default_rng(1)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    noisy = {name: x + np.float32(random.normal(0, 0.05, x.shape)) for name, x in sorted(tensors.items())}
    safetensors.numpy.save_file(noisy, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def svg(shapes):
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 10 10">{shapes}</svg>'


def write_icons(folder):
    folder.mkdir(exist_ok=True)
    for n in range(5):
        (folder / f"wedge{n}.svg").write_text(svg(f'<path d="M1 1L9 {n + 2}L{n + 1} 9z"/>'))
    return folder
