"""Draws views for training, which comes back to the same scenes and crops in a random order."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path

import cachetools
from PIL import Image

from map_agent.building.scene_labels import SceneLabels
from map_agent.imagery import Raster, View
from map_agent.questions.dataset import Question
from oddgrid.io.errors import require

_SCENE_PIXELS, _VIEW_PIXELS = 200_000_000, 200_000_000  # The sizes of the two caches: at most 1.4 GB and 0.8 GB.
_SCENES = 2048


class Pictures:
    """Safe to call from several threads."""

    def __init__(self, root: Path, bands: Sequence[int] = ()) -> None:
        self._root, self._bands, self._lock = root, bands, threading.Lock()
        self._rasters = cachetools.LRUCache[str, Raster](_SCENE_PIXELS, _cost)
        self._views = cachetools.LRUCache[tuple[str, View], Image.Image](_VIEW_PIXELS, lambda one: math.prod(one.size))

    def draw(self, shown: Question | SceneLabels, view: View) -> Image.Image:
        with self._lock:
            picture, raster = self._views.get((shown.image, view)), self._rasters.get(shown.image)
        if picture is None:
            raster = raster or self.open(shown)
            picture = raster.draw(view)
            with self._lock:
                self._views[shown.image, view], self._rasters[shown.image] = picture, raster
        return picture

    def open(self, shown: Question | SceneLabels) -> Raster:
        """Reads the header alone."""
        raster = Raster(self._root / shown.image, () if shown.is_drawn else self._bands, upright=False)
        require(
            raster.size == shown.size,
            f"{raster.path} is {raster.size} pixels, but the manifest says {shown.size}.",
        )
        return raster


def _cost(raster: Raster) -> int:
    """A very large scene is not held in memory, and a small one still takes an open file."""
    return min(max(math.prod(raster.size), _SCENE_PIXELS // _SCENES), _SCENE_PIXELS // 8)
