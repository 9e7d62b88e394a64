"""What the question makers share: the draft of a question, and the tests for being small and unambiguous."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from map_agent.building.scene import Annotation, Scene
from map_agent.imagery.geometry import Rect

Item = TypeVar("Item")

MOST_BOXES = 30  # In one answer.

_REGION_SIDES = (250, 900)
_MARKS = ("red", "yellow", "cyan", "magenta", "blue")


@dataclass(frozen=True)
class Draft:
    """For a choice, `answer` is the right option's text and `wrong` has the three others."""

    text: str
    answer: str
    targets: Sequence[Annotation]
    wrong: Sequence[str] = ()
    marked: bool = False  # It is asked of the copy of the image that has rings drawn on it.
    is_naming: bool = False  # Its options are classes, and `wrong` has all that may be offered.


@dataclass(frozen=True)
class Split:
    """A line that no object of some class touches, and the side of it that is meant."""

    words: str
    keeps: Callable[[Annotation], bool]


class QuestionGenerator:
    """One scene, seen by the question makers."""

    def __init__(self, scene: Scene, families: Mapping[str, str], max_share: float, seed: Sequence[int]) -> None:
        self.scene, self.families = scene, families  # The family of each class that can be asked about.
        self._max_share, self._seed = max_share, seed
        self.random = np.random.default_rng(seed)

    def reseed(self, task: int) -> None:
        """So that a task's questions do not depend on which other tasks are made."""
        self.random = np.random.default_rng([*self._seed, task])

    def shuffled(self, items: Iterable[Item]) -> list[Item]:
        items = list(items)
        return [items[index] for index in self.random.permutation(len(items))]

    def small(self, annotations: Iterable[Annotation]) -> bool:
        return all(
            self.scene.share(annotation) < self._max_share and not annotation.doubtful for annotation in annotations
        )

    @functools.cached_property
    def targets(self) -> list[Annotation]:
        return [
            annotation
            for annotation in self.scene.annotations
            if self.small([annotation]) and not annotation.difficult and annotation.name in self.families
        ]

    @functools.cached_property
    def _family_names(self) -> set[str]:
        return set(self.families.values())

    def fully_labelled(self, name: str, region: Rect | None = None) -> bool:
        """Whether every object of the class is labelled as such, in the region or else in the whole scene.

        One could be hidden in an ignored region, or be labelled only with the name of its family.
        """
        unknown = (
            {one.name for one in self.scene.near(region) if one.box.clip(region).area} if region else self.scene.classes
        )
        family, families = self.families.get(name), self._family_names
        return family is not None and not any(
            other not in self.families and (other == family or other not in families) for other in unknown
        )

    def classes(self) -> list[tuple[str, list[Annotation]]]:
        """The classes that are fully labelled in this scene, with their objects, in a random order."""
        return self.shuffled(
            (name, annotations) for name, annotations in self.scene.classes.items() if self.fully_labelled(name)
        )

    def regions(self) -> Iterator[tuple[Rect, list[Annotation]]]:
        """Yields regions around targets, each with its objects of the target's class. No border cuts one of those."""
        for target in self.shuffled(self.targets)[:200]:
            sides = np.maximum(self.random.uniform(*_REGION_SIDES, 2), 3 * max(target.box.width, target.box.height))
            x, y = target.box.centre + sides * self.random.uniform(-0.3, 0.3, 2)
            region = Rect.centred((x, y), *sides).clip(Rect.of(self.scene.size)).outward()
            near = [
                annotation
                for annotation in self.scene.near(region.grown(2))
                if annotation.name == target.name and annotation.box.grown(2).clip(region).area
            ]
            if (
                self.small(near)
                and all(region.covers(annotation.box) for annotation in near)
                and self.fully_labelled(target.name, region)
            ):
                yield region, near

    def split(self, annotations: Sequence[Annotation], axis: int) -> Split | None:
        at = round(self.scene.size[axis] * self.random.uniform(0.15, 0.85))
        if any(annotation.box[axis] - 2 <= at <= annotation.box[axis + 2] + 2 for annotation in annotations):
            return None
        before = bool(self.random.integers(2))
        side = (("to the right of", "to the left of"), ("below the line", "above the line"))[axis][before]
        return Split(
            f"{side} {'xy'[axis]} = {at} pixels", lambda annotation: (annotation.box.centre[axis] < at) == before
        )

    def described(self) -> list[tuple[str, Annotation]]:
        """Targets that a few words pick out. Classes take turns, the rarest first, so a lone object is asked about."""
        by_class = [
            self.shuffled(pair for pair in _picked_out(name, own) if self.small([pair[1]]) and not pair[1].difficult)
            for name, own in sorted(self.classes(), key=lambda pair: len(pair[1]))
        ]
        return list(filter(None, itertools.chain(*itertools.zip_longest(*by_class))))

    @functools.cached_property
    def marks(self) -> dict[str, Annotation]:
        """Targets to ring, by colour, far enough apart that their rings cannot be confused."""
        chosen: list[Annotation] = []
        for index in np.random.default_rng(self._seed).permutation(len(self.targets)):
            annotation = self.targets[index]
            if all(
                distance(annotation, other) > max(0.08 * max(self.scene.size), 2 * (ring(annotation) + ring(other)))
                for other in chosen
            ):
                chosen.append(annotation)
            if len(chosen) == len(_MARKS):
                break
        return dict(zip(_MARKS, chosen, strict=False))


def _picked_out(name: str, annotations: Sequence[Annotation]) -> Iterator[tuple[str, Annotation]]:
    """The only object of a class, or its clear outermost ones, each with the words for it."""
    if len(annotations) == 1:
        yield f"the only {name}", annotations[0]
        return
    for word, axis, sign in (("leftmost", 0, 1), ("rightmost", 0, -1), ("topmost", 1, 1), ("bottommost", 1, -1)):
        spans = sorted((sorted(sign * edge for edge in one.box[axis::2]), n) for n, one in enumerate(annotations))
        if spans[0][0][1] < spans[1][0][0]:  # Wholly beyond the next one.
            yield f"the {word} {name}", annotations[spans[0][1]]


def distance(first: Annotation, second: Annotation) -> float:
    return math.dist(first.box.centre, second.box.centre)


def ring(annotation: Annotation) -> int:
    """The radius of the ring that marks it."""
    return math.ceil(math.hypot(annotation.box.width, annotation.box.height) / 2) + 12


def plural(name: str) -> str:
    if name.endswith("y") and name[-2:-1] not in "aeiou":
        return f"{name[:-1]}ies"
    return f"{name}es" if name.endswith(("s", "x", "ch", "sh")) else f"{name}s"
