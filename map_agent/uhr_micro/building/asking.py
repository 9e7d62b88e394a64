"""What the question makers share: the draft of a question, and the tests for being small and unambiguous."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from map_agent.imagery.geometry import Rect
from map_agent.uhr_micro.building.scene import Scene, Thing

Item = TypeVar("Item")

MOST_BOXES = 30  # In one answer.

_REGION_SIDES = (250, 900)
_MARKS = ("red", "yellow", "cyan", "magenta", "blue")


@dataclass(frozen=True)
class Draft:
    """For a choice, `answer` is the right option's text and `wrong` has the three others."""

    text: str
    answer: str
    targets: Sequence[Thing]
    wrong: Sequence[str] = ()
    marked: bool = False  # It is asked of the copy of the image that has rings drawn on it.


@dataclass(frozen=True)
class Split:
    """A line that no object of some class touches, and the side of it that is meant."""

    words: str
    keeps: Callable[[Thing], bool]


class Asker:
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

    def small(self, things: Iterable[Thing]) -> bool:
        return all(self.scene.share(thing) < self._max_share and not thing.doubtful for thing in things)

    @functools.cached_property
    def targets(self) -> list[Thing]:
        return [
            thing
            for thing in self.scene.things
            if self.small([thing]) and not thing.difficult and thing.name in self.families
        ]

    @functools.cached_property
    def _unknown(self) -> list[Thing]:
        return [thing for thing in self.scene.things if thing.name not in self.families]

    def fully_labelled(self, name: str, region: Rect | None = None) -> bool:
        """False where one of that class could hide: in an ignored region, or under its family's own name."""
        hiding = (t for t in self._unknown if t.name == self.families.get(name) or t.name not in self.families.values())
        return name in self.families and not any(region is None or t.box.clip(region).area for t in hiding)

    def classes(self) -> list[tuple[str, list[Thing]]]:
        """Those about which something can be said for the whole scene, in a random order."""
        return self.shuffled((name, things) for name, things in self.scene.classes.items() if self.fully_labelled(name))

    def regions(self) -> Iterator[tuple[Rect, list[Thing]]]:
        """Regions around targets, with all of the target's class that is inside. None of it lies on the border."""
        for target in self.shuffled(self.targets)[:200]:
            sides = np.maximum(self.random.uniform(*_REGION_SIDES, 2), 3 * max(target.box.width, target.box.height))
            x, y = target.box.centre + sides * self.random.uniform(-0.3, 0.3, 2)
            region = Rect.centred((x, y), *sides).clip(Rect.of(self.scene.size)).outward()
            near = [thing for thing in self.scene.classes[target.name] if thing.box.grown(2).clip(region).area]
            if (
                self.small(near)
                and all(region.covers(thing.box) for thing in near)
                and self.fully_labelled(target.name, region)
            ):
                yield region, near

    def split(self, things: Sequence[Thing], axis: int) -> Split | None:
        at = round(self.scene.size[axis] * self.random.uniform(0.15, 0.85))
        if any(thing.box[axis] - 2 <= at <= thing.box[axis + 2] + 2 for thing in things):
            return None
        before = bool(self.random.integers(2))
        side = (("to the right of", "to the left of"), ("below the line", "above the line"))[axis][before]
        return Split(f"{side} {'xy'[axis]} = {at} pixels", lambda thing: (thing.box.centre[axis] < at) == before)

    def described(self) -> list[tuple[str, Thing]]:
        """Targets that a few words pick out: the only one of a class, or its clear outermost."""
        found = []
        for name, things in self.classes():
            if len(things) == 1:
                found.append((f"the only {name}", things[0]))
                continue
            for word, axis, sign in (
                ("leftmost", 0, 1),
                ("rightmost", 0, -1),
                ("topmost", 1, 1),
                ("bottommost", 1, -1),
            ):
                spans = sorted(
                    (sorted(sign * edge for edge in thing.box[axis::2]), n) for n, thing in enumerate(things)
                )
                if spans[0][0][1] < spans[1][0][0]:  # Wholly beyond the next one.
                    found.append((f"the {word} {name}", things[spans[0][1]]))
        return self.shuffled((words, thing) for words, thing in found if self.small([thing]) and not thing.difficult)

    @functools.cached_property
    def marks(self) -> dict[str, Thing]:
        """Targets to ring, by colour, far enough apart that their rings cannot be confused."""
        chosen: list[Thing] = []
        for index in np.random.default_rng(self._seed).permutation(len(self.targets)):
            thing = self.targets[index]
            if all(
                distance(thing, other) > max(0.08 * max(self.scene.size), 2 * (ring(thing) + ring(other)))
                for other in chosen
            ):
                chosen.append(thing)
            if len(chosen) == len(_MARKS):
                break
        return dict(zip(_MARKS, chosen, strict=False))


def distance(first: Thing, second: Thing) -> float:
    return math.dist(first.box.centre, second.box.centre)


def ring(thing: Thing) -> int:
    """The radius of the ring that marks it."""
    return math.ceil(math.hypot(thing.box.width, thing.box.height) / 2) + 12


def plural(name: str) -> str:
    if name.endswith("y") and name[-2:-1] not in "aeiou":
        return f"{name[:-1]}ies"
    return f"{name}es" if name.endswith(("s", "x", "ch", "sh")) else f"{name}s"
