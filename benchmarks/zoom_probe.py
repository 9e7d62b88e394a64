"""How well a linear probe on SmolVLM's frozen encoder chooses the first zoom, beside one that sees no pixels.

    python benchmarks/zoom_probe.py WINDOWS

WINDOWS is from `map-agent build --window=512`, and its BasicGrounding questions are used, such as "Locate the topmost
ship". Each probe gives a softmax over the overview's patches. The blind one knows only where the targets of a word like
"topmost" tend to be. The other adds, for each class, a linear function of the patch's features. Both learn from the
Train split, and zoom into their likeliest cell.
"""

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workload import SMOLVLM

from map_agent.agent.zoom import ZoomSettings
from map_agent.agent.zoom.cell import CellAction
from map_agent.imagery import Raster, Rect
from map_agent.questions.dataset import Question, read_dataset
from map_agent.uhr_micro.diagnosis import holds_target, targets_of
from oddgrid.io import terminal
from oddgrid.report.statistics import mean
from oddgrid.vlm import VLM, ImageOptions, open_pretrained
from oddgrid.vlm.prompts import Patches, collate_patches

_ACTION = CellAction(ZoomSettings("cell", side=256), (512, 512))
_PATCHES, _CELLS = 16, 4  # Along a side. The encoder gives the patches cell by cell.
_STEPS, _DECAY = 300, 0.05


class _Split(NamedTuple):
    features: np.ndarray  # Questions, patches, width.
    words: np.ndarray
    classes: np.ndarray
    targets: list[Rect]


@jax.jit
def _encode(model: VLM, patches: Patches) -> jax.Array:
    return model.tower.encode(patches).reshape(_PATCHES**2, -1)


def _read(folder: Path) -> dict[str, _Split]:
    pretrained = open_pretrained(SMOLVLM, ImageOptions(split_images=False, image_side=256))
    model, numbers = pretrained.model(), dict[str, int]()

    @functools.cache
    def features(image: str) -> np.ndarray:
        tiles = pretrained.processor.tiles(Raster(folder / image).draw(_ACTION.overview()))
        return np.asarray(_encode(model, collate_patches([tiles], pretrained.config, _CELLS**2)))

    def split(asked: list[Question]) -> _Split:
        names = [(question.text.split()[2], question.extras["Class"]) for question in asked]
        words, classes = np.array([[numbers.setdefault(name, len(numbers)) for name in pair] for pair in names]).T
        targets = [targets_of(question)[0] for question in asked]
        return _Split(np.stack([features(question.image) for question in asked]), words, classes, targets)

    return {
        name: split([one for one in read_dataset(folder, name).questions if one.task.endswith("/BasicGrounding")])
        for name in ("Train", "Test")
    }


def _patch(target: Rect) -> int:
    column, row = (min(int(x * _PATCHES / _ACTION.size[0]), _PATCHES - 1) for x in target.centre)
    return int(np.ravel_multi_index((row // _CELLS, column // _CELLS, row % _CELLS, column % _CELLS), (_CELLS,) * 4))


def _hits(splits: dict[str, _Split], sees: bool) -> dict[str, list[float]]:
    """For each question, whether the probe's first zoom holds its target."""
    train = splits["Train"]
    count = 1 + max(int(max(split.words.max(), split.classes.max())) for split in splits.values())
    centre, spread = train.features.mean((0, 1)), train.features.std((0, 1))
    inputs = {name: ((own.features - centre) / spread * sees, own.words, own.classes) for name, own in splits.items()}
    labels, optimizer = np.array(list(map(_patch, train.targets))), optax.adam(0.01)

    def logits(weights: list[jax.Array], features: jax.Array, words: Any, classes: Any) -> jax.Array:
        by_row, by_column, by_class = weights
        places = by_row[words].reshape(-1, _CELLS, 1, _CELLS, 1) + by_column[words].reshape(-1, 1, _CELLS, 1, _CELLS)
        return places.reshape(len(words), -1) + jnp.einsum("qpw,qw->qp", features, by_class[classes])

    def loss(weights: list[jax.Array], *given: jax.Array) -> jax.Array:
        wrong = optax.softmax_cross_entropy_with_integer_labels(logits(weights, *given), labels)
        return wrong.mean() + _DECAY * jnp.square(weights[2]).sum()

    weights = [jnp.zeros((count, width)) for width in (_PATCHES, _PATCHES, len(centre))]
    state, gradient, given = optimizer.init(weights), jax.jit(jax.grad(loss)), jax.device_put(inputs["Train"])
    for _ in range(_STEPS):
        updates, state = optimizer.update(gradient(weights, *given), state)
        weights = optax.apply_updates(weights, updates)

    def hits(name: str) -> list[float]:
        cells = jax.nn.softmax(logits(weights, *inputs[name])).reshape(-1, _CELLS**2, _CELLS**2).sum(-1).argmax(-1)
        crops = [_ACTION.into(_ACTION.overview(), (cell // _CELLS + 1, cell % _CELLS + 1)) for cell in cells.tolist()]
        return [float(holds_target(crop, [target])) for crop, target in zip(crops, splits[name].targets, strict=True)]

    return {name: hits(name) for name in splits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("windows", type=Path)
    splits, rows = _read(parser.parse_args().windows), []
    for title, sees in {"blind": False, "on the encoder": True}.items():
        for name, own in _hits(splits, sees).items():
            rows.append([title, name, str(len(own)), f"{100 * np.mean(own):.1f}", mean(own).span()])
    columns = ["probe", "split", "questions", "holds the target (%)", "95% interval"]
    terminal.show(terminal.Table("The first zoom", columns, rows))


if __name__ == "__main__":
    main()
