"""Writes the images of a built benchmark."""

import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyvips
from PIL import Image, ImageDraw

from map_agent.building.asking import ring
from map_agent.building.scene import Annotation, Scene
from map_agent.imagery import Raster
from oddgrid.io.errors import UserError, first_line

_JPEG = {"Q": 95}
_TIFF = {"tile": True, "compression": "deflate", "bigtiff": True}
_OPTIONS: dict[str, Mapping[str, object]] = {
    **{".png": {"compression": 3}, ".jpg": _JPEG, ".jpeg": _JPEG},
    **{".tif": _TIFF, ".tiff": _TIFF},
}


def drawn_suffix(scene: Scene) -> str:
    """Of a copy that is saved anew."""
    return suffix if (suffix := scene.image.suffix.lower()) in _OPTIONS else ".tif"


def write_plain(scene: Scene, path: Path) -> None:
    """The file as it is. A photo that was labelled after its EXIF rotation is saved upright, with no such tag."""
    if scene.is_turned:
        write_marked(scene, {}, path, ())
    else:
        shutil.copyfile(scene.image, path)


def write_marked(scene: Scene, marks: Mapping[str, Annotation], path: Path, bands: Sequence[int]) -> None:
    """An RGB copy with a ring of each colour around its object, written without holding it in memory."""
    raster = Raster(scene.image, bands, upright=scene.is_turned)
    saving: list[pyvips.Image] = []

    def write() -> None:
        image = raster.rgb
        for color, annotation in marks.items():
            side = 2 * ring(annotation)
            overlay = Image.new("RGBA", (side, side))
            ImageDraw.Draw(overlay).ellipse((0, 0, side - 1, side - 1), outline=color, width=6)
            x, y = (round(middle - side / 2) for middle in annotation.box.centre)
            layer = pyvips.Image.new_from_array(np.asarray(overlay)).embed(x, y, *scene.size)
            image = layer[3].ifthenelse(layer[:3], image).copy(interpretation="srgb")
        saving.append(image)
        image.write_to_target(pyvips.Target.new_to_file(str(path)), path.suffix, **_OPTIONS[path.suffix])

    raster.decode()
    # libvips calls back into Python to log, and Ctrl-C would be lost if it arrived in such a call on this thread.
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(write).result()
        except pyvips.Error as error:
            raise UserError(f"{path}: cannot be written ({first_line(Exception(error.detail or error))}).") from error
        except KeyboardInterrupt:
            for image in saving:
                image.set_kill(True)
            raise
