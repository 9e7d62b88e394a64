"""Holds records out for validation, so that no image or scene is on both sides."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import scipy.cluster.hierarchy

from oddgrid.io.contents import same_pixels
from oddgrid.io.image_file import ImageFile
from oddgrid.vlm.messages import transcript
from oddgrid.vqa.records import Record

Keys = Callable[[Record], Sequence[Hashable]]  # Records that share one of these stay together.


def by_pixels(records: Sequence[Record]) -> Keys:
    """Keys that are equal for copies of an image, under any name and in any lossless format."""
    distinct = {
        mark: (picture, size)
        for record in records
        for picture, size, mark in zip(record.pictures, record.sizes, record.digests, strict=True)
    }
    pictures, sizes = [picture for picture, _ in distinct.values()], [size for _, size in distinct.values()]
    found = same_pixels(sizes, lambda index: ImageFile(pictures[index].source, name=pictures[index].name))
    keys = dict(zip(distinct, found, strict=True))
    return lambda record: [keys[mark] for mark in record.digests]


def by_path(record: Record) -> list[Hashable]:
    """The keys of runs that began under version 1 or 2 of the workdir, which keep their split."""
    return [picture.key for picture in record.pictures]


def hold_out(
    records: Sequence[Record], images: Keys, split_by: str, wanted: float, seed: int
) -> tuple[list[Record], list[Record]]:
    """About `wanted` records are held out, or none if they all belong together."""
    kin, first = scipy.cluster.hierarchy.DisjointSet(range(len(records))), dict[Hashable, int]()
    for index, record in enumerate(records):
        keys = [*images(record)] or [("text", transcript(record.messages))]
        for key in keys + ([("column", str(record.column(split_by)))] if split_by else []):
            kin.merge(index, first.setdefault(key, index))
    groups = collections.defaultdict(list)
    for index in range(len(records)):
        groups[kin[index]].append(index)
    if len(members := list(groups.values())) == 1:
        return list(records), []
    held: set[int] = set()
    for index in np.random.default_rng(seed).permutation(len(members))[:-1]:
        if len(held) < wanted and len(held) + len(members[index]) <= 2 * math.ceil(wanted):
            held.update(members[index])
    held = held or min(map(set, members), key=len)
    return [record for index, record in enumerate(records) if index not in held], [records[n] for n in sorted(held)]
