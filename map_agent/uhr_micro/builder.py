"""UHR-Micro as a TFDS dataset. Many questions share an image, so a record names its image and holds no pixels."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from map_agent.building.synthetic import write_sample
from map_agent.questions.dataset import HUB_DATASET, SPLITS, Dataset, Question, read_dataset, split_name
from map_agent.questions.packed import LAYOUT
from oddgrid.evaluation.datasets import LocalBuilder
from oddgrid.io import hub, store, terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.paths import digest

_TEXT_FIELDS = ("id", "task", "text", "answer", "image", "image_sha256")


@dataclasses.dataclass(eq=False)
class UhrMicroConfig(tfds.core.BuilderConfig):
    location: str = "sample"  # A folder in the released layout, "hub", or "sample".
    manifests: str | None = None
    splits: Sequence[str] = ()  # By default, all that the data has.


class UhrMicro(LocalBuilder):
    """Questions about tiny objects in very large overhead images."""

    portable = False  # Its records name images on this machine.
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = (  # The first is the default, and must not be the download.
        UhrMicroConfig(name="sample", location="sample", description="A few drawn scenes; not UHR-Micro."),
        UhrMicroConfig(name="hub", location="hub", description=f"{HUB_DATASET}, a download of 48 GB."),
    )

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            **{name: tfds.features.Text() for name in _TEXT_FIELDS},
            "size": tfds.features.Tensor(shape=(2,), dtype=np.int32, doc="Width and height; zeros if unknown."),
            "extras": tfds.features.Text(doc="The question's other fields, as JSON."),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            homepage="https://arxiv.org/abs/2605.12237",
            metadata=tfds.core.MetadataDict(),  # The `root` that `image` is relative to, and a `description`.
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Iterator[Any]]]]:
        config = self.builder_config
        if config.location == "hub":
            root = hub.download_dataset(HUB_DATASET, LAYOUT)
        elif config.location == "sample":
            root = write_sample(Path(self.data_dir_root) / "uhr_micro_sample" / str(self.version))
        else:
            root = store.data_folder(config.location)
        if config.splits:
            datasets = [read_dataset(root, split, config.manifests) for split in config.splits]
        else:
            datasets = _readable_splits(root, config.manifests)
        description = f"UHR-Micro ({HUB_DATASET})" if config.location == "hub" else datasets[0].description
        self.info.metadata.update(root=str(datasets[0].root), description=description)
        return {dataset.split.lower(): [functools.partial(_examples, dataset)] for dataset in datasets}


def _readable_splits(root: Path, manifests: str | None) -> list[Dataset]:
    """A flaw in one split must not cost the others, least of all after a download of 48 GB."""
    datasets, errors = [], {}
    for split in SPLITS:
        try:
            datasets.append(read_dataset(root, split, manifests))
        except UserError as error:
            errors[split] = error
    if not datasets:
        raise errors["Test"]
    for split in (split for split in errors if (datasets[0].root / split).exists()):
        terminal.warn(f"The {split} split is left out. {errors[split]}")
    return datasets


def _examples(dataset: Dataset) -> Iterator[tuple[str, dict[str, Any]]]:
    for question in dataset.questions:
        texts = {name: getattr(question, name) for name in _TEXT_FIELDS}
        yield question.id, {**texts, "size": question.size or (0, 0), "extras": json.dumps(question.extras)}


def load_dataset(
    location: str | None, split: str, manifests: str | None = None, data_dir: str | None = None
) -> Dataset:
    """With no location: the released data if it has been prepared, and otherwise the synthetic sample."""
    if location not in (None, "hub", "sample"):  # Read in place, since a prepared copy could only go stale.
        return read_dataset(str(location), split, manifests)
    split = split_name(split)
    with_manifests = UhrMicroConfig(name=f"hub_{digest(manifests)}", location="hub", manifests=manifests)
    released = UhrMicro(config=with_manifests if manifests else "hub", data_dir=data_dir)
    use_released = location == "hub" or (location is None and released.is_prepared())
    builder = released if use_released else UhrMicro(config="sample", data_dir=data_dir)
    builder.download_and_prepare()
    require(
        split.lower() in builder.info.splits, f"This data has no {split} split, only {', '.join(builder.info.splits)}."
    )
    questions = [
        Question(
            **{name: example[name].decode() for name in _TEXT_FIELDS},
            size=tuple(example["size"].tolist()) if example["size"].all() else None,
            extras=json.loads(example["extras"]),
        )
        for example in builder.as_data_source(split.lower())
    ]
    root, description = Path(builder.info.metadata["root"]), builder.info.metadata["description"]
    return Dataset(root, split, questions, description, is_from_hub=use_released)
