"""Asks whether sight or data limits SmolVLM's first zoom, by fitting linear probes to what its decoder is shown.

    python benchmarks/zoom_probe.py BUILT_BENCHMARK [--split=Test]

It uses the BasicGrounding questions, such as "Locate the topmost ship". A probe gives a softmax over the overview's
8 x 8 image tokens, and zooms into its likeliest cell. The blind one knows only where the targets of a word such as
"topmost" tend to be. The others add, for each class, a linear function of the token, as the pretrained model makes it.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workload import SMOLVLM

from map_agent.agent.zoom import ZoomSettings
from map_agent.agent.zoom.cell import CellAction
from map_agent.questions.dataset import Question, read_dataset
from map_agent.training.pictures import Pictures
from map_agent.uhr_micro.diagnosis import holds_target, targets_of
from oddgrid.distributed.inference import Replicas
from oddgrid.io import terminal
from oddgrid.report.statistics import mean
from oddgrid.rollout.features import DISK_GB, FeatureStore
from oddgrid.vlm import ImageOptions, open_pretrained

_TOKENS, _CELLS = 8, 4  # Along a side.
_STEPS, _DECAY = 300, 0.05


class _Inputs(NamedTuple):
    tokens: np.ndarray  # Questions, image tokens, width.
    words: np.ndarray
    classes: np.ndarray


def _action(question: Question) -> CellAction:
    assert question.size is not None
    return CellAction(ZoomSettings("cell", lattice=_CELLS), question.size)


def _inputs(folder: Path, asked: Sequence[Question]) -> _Inputs:
    """The encoder's features come from the disk, if a run has put them there."""
    pretrained, pictures = open_pretrained(SMOLVLM, ImageOptions(split_images=False)), Pictures(folder)
    processor, model, placement = pretrained.processor, pretrained.model(), Replicas()
    store = FeatureStore(
        pretrained.config, processor.image_rules, placement, 0, connected=False, disk_limit=int(DISK_GB * 1e9)
    )
    store.weights = placement.put({name: weight for name, weight in model.weights().items() if name in store.names})

    def tokens(question: Question) -> np.ndarray:
        tiles = processor.tiles(pictures.draw(question, _action(question).overview()))
        return np.asarray(model.tower.connect(store.images([tiles], _TOKENS**2).levels))[0, 0]

    seen = np.stack(list(map(tokens, asked)))
    words, classes = zip(*((question.text.split()[2], question.extras["Class"]) for question in asked), strict=True)
    numbered = (np.unique(names, return_inverse=True)[1] for names in (words, classes))
    return _Inputs((seen - seen.mean((0, 1))) / seen.std((0, 1)), *numbered)


def _true_token(question: Question) -> int:
    centre, size = targets_of(question)[0].centre, _action(question).size
    column, row = (min(int(x * _TOKENS / side), _TOKENS - 1) for x, side in zip(centre, size, strict=True))
    return row * _TOKENS + column


def _logits(weights: Sequence[jax.Array], inputs: _Inputs) -> jax.Array:
    by_row, by_column, by_class = weights
    places = by_row[inputs.words][:, :, None] + by_column[inputs.words][:, None]
    return places.reshape(len(places), -1) + jnp.einsum("qtw,qw->qt", inputs.tokens, by_class[inputs.classes])


def _hits(asked: Sequence[Question], inputs: _Inputs, is_taught: np.ndarray) -> np.ndarray:
    """For each question, whether the first zoom holds its target, of a probe that is fitted to the taught ones."""
    labels, taught = np.array(list(map(_true_token, asked)))[is_taught], _Inputs(*(x[is_taught] for x in inputs))

    def loss(weights: list[jax.Array], taught: _Inputs) -> jax.Array:
        wrong = optax.softmax_cross_entropy_with_integer_labels(_logits(weights, taught), labels)
        return wrong.mean() + _DECAY * jnp.square(weights[2]).sum()

    count, optimizer = 1 + max(inputs.words.max(), inputs.classes.max()), optax.adam(0.01)
    weights = [jnp.zeros((count, width)) for width in (_TOKENS, _TOKENS, inputs.tokens.shape[-1])]
    state, gradient, taught = optimizer.init(weights), jax.jit(jax.grad(loss)), jax.device_put(taught)
    for _ in range(_STEPS):
        updates, state = optimizer.update(gradient(weights, taught), state)
        weights = optax.apply_updates(weights, updates)

    def hit(question: Question, cell: int) -> bool:
        action = _action(question)
        crop = action.into(action.overview(), (cell // _CELLS + 1, cell % _CELLS + 1))
        return holds_target(crop, targets_of(question))

    by_cell = jax.nn.softmax(_logits(weights, inputs)).reshape(-1, *(_CELLS, _TOKENS // _CELLS) * 2).sum((2, 4))
    return np.array(list(map(hit, asked, by_cell.reshape(len(asked), -1).argmax(-1).tolist())), float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("built", type=Path)
    parser.add_argument("--split", default="Validation")
    flags = parser.parse_args()
    train, unseen = (
        [one for one in read_dataset(flags.built, split).questions if one.task.endswith("/BasicGrounding")]
        for split in ("Train", flags.split)
    )
    if not (train and unseen):
        parser.error(f"{flags.built} needs BasicGrounding questions in Train and in {flags.split}")
    asked, rows = train + unseen, []
    inputs, is_train = _inputs(flags.built, asked), np.arange(len(asked)) < len(train)
    images = np.unique([question.image for question in asked], return_inverse=True)[1]
    for title, own, is_taught in [
        ("blind", inputs._replace(tokens=0 * inputs.tokens), is_train),
        ("on the tokens of a quarter of the images", inputs, is_train & (images % 4 == 0)),
        ("on the tokens", inputs, is_train),
    ]:
        hits = _hits(asked, own, is_taught)
        shares = (f"{100 * hits[which].mean():.1f}" for which in (is_taught, ~is_train))
        rows.append([title, *shares, mean(hits[~is_train].tolist()).span()])
    columns = ["probe", "in training", f"in {len(unseen)} unseen questions", "95% interval"]
    terminal.show(terminal.Table("First zooms that hold the target (%)", columns, rows))


if __name__ == "__main__":
    main()
