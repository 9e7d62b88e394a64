"""OddGridBench as a TFDS dataset, built and read without TensorFlow."""

import dataclasses
import functools
import io
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from oddgrid.bench.records import Record
from oddgrid.bench.sampling import SPLITS
from oddgrid.bench.sources import GENERATED, HUB_DATASET, Generated, Released, Source
from oddgrid.evaluation.datasets import LocalBuilder
from oddgrid.io import terminal
from oddgrid.io.image_file import decode_image
from oddgrid.io.paths import digest
from oddgrid.io.threads import cores, map_ahead

_IMAGES = "image_digest"
_SHARD = 5_000


@dataclasses.dataclass(eq=False)
class OddGridConfig(tfds.core.BuilderConfig):
    source: Source = dataclasses.field(default_factory=Generated)
    splits: Sequence[str] = SPLITS


class OddGridBench(LocalBuilder):
    """Grids of icons, one of which differs in colour, size, rotation or position."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = (
        *(OddGridConfig(name=name, source=Generated(name), description=f"Generated: {name}.") for name in GENERATED),
        OddGridConfig(name="released", source=Released(), description=f"{HUB_DATASET}, from the hub."),
    )

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "id": tfds.features.Text(),
            "image": tfds.features.Image(),
            "grid": tfds.features.Tensor(shape=(2,), dtype=np.int32, doc="Rows and columns."),
            "answer": tfds.features.Tensor(shape=(2,), dtype=np.int32, doc="Row and column, from 1."),
            "record": tfds.features.Text(doc="The record in the released JSON form."),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            homepage="https://arxiv.org/abs/2603.09326",
            # Each split's records again, so that a curriculum can be planned without reading any image.
            metadata=tfds.core.MetadataDict(),
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Iterator[Any]]]]:
        shards: dict[str, list[Callable[[], Iterator[Any]]]] = {}
        for split in self.builder_config.splits:
            self.info.metadata[split] = []
            self.info.metadata[_IMAGES] = digest(self.builder_config.source.image_digests(split))
            indices = range(self.builder_config.source.count(split))
            shards[split] = [
                functools.partial(self._examples, split, indices[start : start + _SHARD]) for start in indices[::_SHARD]
            ]
        return shards

    def _examples(self, split: str, indices: range) -> Iterator[tuple[int, dict[str, Any]]]:
        source, workers = self.builder_config.source, cores()
        samples = map_ahead(functools.partial(source.sample, split), indices, workers=workers, ahead=4 * workers)
        with terminal.progress(f"preparing {split}", source.count(split), indices.start) as advance:
            for index, (record, image) in zip(indices, samples, strict=True):
                released = record.to_released()
                self.info.metadata[split].append(released)
                labels = {"id": record.id, "grid": record.grid, "answer": record.answer}
                yield index, {**labels, "image": io.BytesIO(image), "record": json.dumps(released)}
                advance(index + 1)


@dataclasses.dataclass(frozen=True)
class Grids:
    records: Sequence[Record]
    image: Callable[[int], Image.Image]


def load_split(source: Source, split: str, data_dir: str | None = None) -> Grids:
    """Builds the split if it is not built yet. Each has a config of its own, so a test set comes alone."""
    name, images = f"{source.name}_{split}_{digest(source.identity(split))}", digest(source.image_digests(split))
    for own in (name, f"{name}_{images}"):  # The first may hold other images with the same labels and file sizes.
        builder = OddGridBench(config=OddGridConfig(name=own, source=source, splits=[split]), data_dir=data_dir or None)
        builder.download_and_prepare()
        if builder.info.metadata.get(_IMAGES, images) == images:
            break
    examples = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    records = [Record.from_released(stored, builder.data_dir) for stored in builder.info.metadata[split]]
    return Grids(records, lambda index: decode_image(examples[index]["image"], records[index].image))
