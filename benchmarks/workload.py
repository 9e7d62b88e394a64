"""What both sides of a comparison are given."""

import importlib.resources
import shutil
import tempfile
from pathlib import Path

from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def grids(count: int) -> list[tuple[str, Image.Image]]:
    """Grids of the paper's distribution, each with its training prompt."""
    from oddgrid.bench import Generated, prompts
    from oddgrid.io.image_file import decode_image

    solid = Path(str(importlib.resources.files("fontawesomefree")), "static/fontawesomefree/svgs/solid")
    with tempfile.TemporaryDirectory() as icons:  # A few, since rasterising them all takes seconds.
        for path in sorted(solid.iterdir())[::30]:
            shutil.copy(path, icons)
        source = Generated(icons=icons, counts={"test": count})
        samples = [source.sample("test", index) for index in range(source.count("test"))]
    return [
        (prompts.question(record, prompts.template("short")), decode_image(png, record.id)) for record, png in samples
    ]
