"""Trains the calls of the search's sweep: one tile and one noun at a time, rewarded against the scene's labels."""

import functools
import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import shapely

from map_agent.agent import Contract
from map_agent.agent.search import tiles
from map_agent.agent.search.sweep import Sweep, SweepSettings, read_boxes
from map_agent.agent.search.terrain import Terrain
from map_agent.building.asking import plural
from map_agent.building.scene_labels import SceneLabels
from map_agent.imagery import Rect
from map_agent.imagery.geometry import Shape
from map_agent.questions.metrics import GATES, soft_f1
from map_agent.training.pictures import Pictures
from oddgrid.envs import Example, Hint
from oddgrid.io.contents import file_digests
from oddgrid.io.errors import require
from oddgrid.reading import AnswerType, read_count
from oddgrid.rollout import Call, Episode, Outcome, single_call
from oddgrid.rollout.coordinates import Coordinates

Item = TypeVar("Item")

_MOST_EMPTY = 0.5  # Of the tiles. In a large scene nearly all are empty, and the model would learn to say "none".
_LEAST_VISIBLE = 0.15  # Of an object's box, for a tile's list of boxes to have it.


class Tile(NamedTuple):
    """An example's `answer`."""

    scene: SceneLabels
    name: str  # The class that is asked about.
    frame: Rect
    objects: Sequence[Rect]  # In the scene's pixels, cut to the tile.


class SweepEnv:
    def __init__(self, settings: SweepSettings, pictures: Pictures) -> None:
        self._settings, self._pictures = settings, pictures
        self._gives_boxes = settings.tile_answer == "boxes"
        self._sweeps: dict[str, Sweep] = {}  # By image.

    def examples(
        self,
        root: Path,
        split: str,
        scenes: Sequence[SceneLabels],
        classes: Sequence[str],
        count: int,
        max_boxes: float,
        seed: int,
    ) -> list[Example]:
        """Up to `count` tiles. Scenes take turns, and empty tiles come as often as in a sweep, up to half."""
        random, occupied, empty, without = np.random.default_rng(seed), [], [], 0
        for scene in _shuffled(scenes, random):
            own = list(self._tiles(scene, classes))
            own = _shuffled([one for one in own if not self._gives_boxes or len(one.objects) <= max_boxes], random)
            occupied.append([one for one in own if one.objects])
            without += len(own) - len(occupied[-1])
            empty.append([one for one in own if not one.objects][:count])
        with_objects = sum(map(len, occupied))
        require(
            with_objects, f"No tile of the {split} split of {root} shows a clearly labelled {' or '.join(classes)}."
        )
        share = min(without / (with_objects + without), _MOST_EMPTY)
        chosen = _in_turn(occupied, max(round((1 - share) * count), 1))
        chosen += _in_turn(empty, min(round(len(chosen) * share / (1 - share)), count - len(chosen)))
        digests = file_digests([root / tile.scene.image for tile in chosen])
        # A question has the plural, and `--object` may have either.
        nouns = [plural(tile.name) if random.integers(2) else tile.name for tile in chosen]
        return list(map(self._example, chosen, nouns, digests))

    def _tiles(self, scene: SceneLabels, classes: Sequence[str]) -> Iterator[Tile]:
        """Those of a sweep, of three more that are shifted by half a tile, and the quarters of crowded ones."""
        self._pictures.open(scene)
        contract = Contract("", scene.size, AnswerType.COUNT)
        sweep = self._sweeps[scene.image] = Sweep(contract, 0, self._settings, Terrain())
        shifts = [(0, sweep.side // 2) if length > 1.5 * sweep.side else (0,) for length in scene.size]
        areas = [shapely.box(x, y, scene.size[0] - x, scene.size[1] - y) for x, y in itertools.product(*shifts)]
        frames = [frame for area in areas for frame in sweep.tiles_for(area, overlap=self._gives_boxes)]
        unclear = _index(scene.unclear)
        for name in classes:
            boxes, waiting = scene.objects.get(name, ()), list(dict.fromkeys(frames))
            index, listed = _index(boxes), set(waiting)
            while waiting:
                frame = waiting.pop()
                outline = shapely.box(*frame)
                near = [boxes[number] for number in sorted(index.query(outline))]
                objects = [box.clip(frame) for box in near if self._belongs(box, frame)]
                if sweep.is_crowded(frame, len(objects), is_for_boxes=self._gives_boxes):
                    parts = [part for part in tiles.quarters(frame, overlap=self._gives_boxes) if part not in listed]
                    waiting += parts
                    listed.update(parts)
                if not len(unclear.query(outline)):
                    yield Tile(scene, name, frame, objects)

    def _belongs(self, box: Rect, frame: Rect) -> bool:
        """As the calls ask. An object counts for just one of the tiles that share no pixel."""
        if self._gives_boxes:
            return box.clip(frame).area >= _LEAST_VISIBLE * box.area
        x, y = box.centre
        return frame.left <= x < frame.right and frame.top <= y < frame.bottom

    def _example(self, tile: Tile, noun: str, image_digest: str) -> Example:
        sweep = self._sweeps[tile.scene.image]
        call = (sweep.boxes_call if self._gives_boxes else sweep.count_call)(noun, tile.frame)
        (view,) = call.views
        return Example(
            f"{tile.scene.image} {tile.name} {list(tile.frame)}",
            call.prompt,
            (functools.partial(self._pictures.draw, tile.scene, view),),
            (view.canvas,),
            self._listed(tile) if self._gives_boxes else str(len(tile.objects)),
            (tile, call),
            group=tile.name if tile.objects else "empty",
            image_digests=(image_digest,),
        )

    def episode(self, example: Example) -> Episode:
        tile, call = example.answer
        draw = functools.partial(self._pictures.draw, tile.scene)
        return Episode(example.id, call, single_call, draw, coordinates=Coordinates.THOUSANDTHS)

    def rewards(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, list[float]]:
        """Each object too many or too few halves a count's. The official score, a ratio, would favour too few."""
        if self._gives_boxes:
            return {"boxes": [self.accuracy(example, outcome) for outcome in outcomes]}
        errors = (self._error(example, outcome) for outcome in outcomes)
        return {"count": [0.0 if error is None else 0.5 ** abs(error) for error in errors]}

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        """Whether a count is exact. For boxes, the official score of detection."""
        tile, call = example.answer
        if not self._gives_boxes:
            return float(self._error(example, outcome) == 0)
        if (shapes := _shapes(call, outcome)) is None:
            return 0.0
        return soft_f1(shapes, tile.objects)[GATES[0]].score if tile.objects else float(not shapes)

    def metrics(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
        """A scene's count is a sum over its tiles, so the mean of their signed errors is what matters there."""
        errors = [error for outcome in outcomes if (error := self._error(example, outcome)) is not None]
        return {
            "bias": statistics.fmean(errors) if errors else None,
            "error": statistics.fmean(map(abs, errors)) if errors else None,
        }

    def hint(self, example: Example) -> Hint:
        return Hint(f"Their boxes, from 0 to 1000, are known to be these: {self._listed(example.answer[0])}")

    def _error(self, example: Example, outcome: Outcome) -> int | None:
        """How many objects too many the reply gives. None if it cannot be read."""
        tile, call = example.answer
        if self._gives_boxes:
            count = None if (shapes := _shapes(call, outcome)) is None else len(shapes)
        else:
            count = read_count(outcome.response or "")
        return None if count is None else count - len(tile.objects)

    def _listed(self, tile: Tile) -> str:
        """From top to bottom."""
        view = self._sweeps[tile.scene.image].view(tile.frame)
        boxes = sorted(tile.objects, key=lambda box: (box.top, box.left))
        return json.dumps([{"bbox_2d": list(map(round, view.to_units(box)))} for box in boxes])


def _shapes(call: Call, outcome: Outcome) -> list[Shape] | None:
    shapes = read_boxes(outcome.response or "")
    return None if shapes is None else [call.views[0].to_source(shape) for shape in shapes]


def _index(boxes: Sequence[Rect]) -> shapely.STRtree:
    return shapely.STRtree([shapely.box(*box) for box in boxes])


def _shuffled(items: Sequence[Item], random: np.random.Generator) -> list[Item]:
    return [items[index] for index in random.permutation(len(items))]


def _in_turn(by_scene: Sequence[Sequence[Tile]], count: int) -> list[Tile]:
    return list(itertools.islice(filter(None, itertools.chain(*itertools.zip_longest(*by_scene))), count))
