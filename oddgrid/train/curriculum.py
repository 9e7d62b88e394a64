"""Which examples a step trains on: a pure function of the seed and the step."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Curriculum:
    """Stage i draws from `pools[i]`, in shuffled passes, from step `starts[i]` on."""

    pools: Sequence[np.ndarray]
    starts: Sequence[int]
    seed: tuple[int, ...]

    @classmethod
    def three_stage(cls, difficulties: Sequence[float], starts: Sequence[int], seed: tuple[int, ...]) -> "Curriculum":
        """The paper's curriculum: easy, medium, then hard. Each stage keeps the easiest part of the earlier ones."""
        order = _by_difficulty(difficulties, seed)
        easy, medium, hard = np.split(order, [(len(order) + 1) // 2, (len(order) * 5 + 5) // 6])
        easiest = easy[: max(len(easy) // 3, 1)]
        stages = [easy], [easiest, medium], [easiest, medium[: len(medium) // 2], hard]
        pools = [np.sort(np.concatenate(parts)) for parts in stages]
        return cls([pool[np.argsort(np.take(difficulties, pool), kind="stable")] for pool in pools], starts, seed)

    @classmethod
    def easiest(cls, difficulties: Sequence[float], share: float, seed: tuple[int, ...]) -> "Curriculum":
        """One stage, of that share of the examples."""
        return cls([np.sort(_by_difficulty(difficulties, seed)[: math.ceil(share * len(difficulties))])], [0], seed)

    @classmethod
    def uniform(cls, count: int, seed: tuple[int, ...]) -> "Curriculum":
        return cls([np.arange(count)], [0], seed)

    def stage(self, step: int) -> int:
        """Counts from 1."""
        return bisect.bisect_right(self.starts, step)

    def batch(self, step: int, size: int) -> list[int]:
        stage = self.stage(step)
        first = (step - self.starts[stage - 1]) * size
        return [self.draw(stage, number) for number in range(first, first + size)]

    def draw(self, stage: int, number: int) -> int:
        """The example that the stage draws after `number` others."""
        pool = self.pools[stage - 1]
        epoch, place = divmod(number, len(pool))
        return int(pool[_shuffle((*self.seed, stage, epoch), len(pool))[place]])

    def substitute(self, step: int, place: int, attempt: int) -> int:
        """Draws another example from the step's stage, to replace the one at index `place` of the batch."""
        pool = self.pools[self.stage(step) - 1]
        return int(np.random.default_rng((*self.seed, 0, step, place, attempt)).choice(pool))


@dataclass(frozen=True)
class Mixture:
    """Several sources, each with a curriculum of its own. They take turns, each as often as its weight says."""

    curricula: Sequence[Curriculum]
    members: Sequence[Sequence[int]]  # Each source's examples, as indices into all of them.
    weights: Sequence[float]

    def stage(self, step: int) -> int:
        return self.curricula[0].stage(step)

    def batch(self, step: int, size: int) -> list[int]:
        stage = self.stage(step)
        first = (step - self.curricula[0].starts[stage - 1]) * size
        turns = self._turns(first, size)
        return [self.members[source][self.curricula[source].draw(stage, number)] for source, number in turns]

    def substitute(self, step: int, place: int, attempt: int) -> int:
        random = np.random.default_rng((*self.curricula[0].seed, 1, step, place, attempt))
        source = random.choice(len(self.weights), p=np.divide(self.weights, sum(self.weights)))
        return self.members[source][self.curricula[source].substitute(step, place, attempt)]

    def _turns(self, first: int, count: int) -> list[tuple[int, int]]:
        """The source of each draw, and how many came from it before. Its n-th is due at (n + 1/2) / its share."""
        shares, margin = np.divide(self.weights, sum(self.weights)), len(self.weights)
        passed = [int(max(first - margin, 0) * share) for share in shares]  # These surely come before `first`.
        due = [
            ((number + 0.5) / share, source, number)
            for source, share in enumerate(shares)
            for number in range(passed[source], int((first + count + margin) * share) + 1)
        ]
        return [(source, number) for _, source, number in sorted(due)[first - sum(passed) :][:count]]


def _by_difficulty(difficulties: Sequence[float], seed: tuple[int, ...]) -> np.ndarray:
    """Easiest first. Ties are broken at random, since a file's order is often that of its sources or classes."""
    return np.lexsort((np.random.default_rng(seed).permutation(len(difficulties)), np.asarray(difficulties)))


@functools.lru_cache(maxsize=64)
def _shuffle(seed: tuple[int, ...], count: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)
