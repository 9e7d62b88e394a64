"""Which examples a step trains on: a pure function of the seed and the step."""

import bisect
import functools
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
        """The paper's: easy; then medium; then hard. Each stage keeps the easiest part of those before."""
        order = np.argsort(difficulties, kind="stable")
        easy, medium, hard = np.split(order, [(len(order) + 1) // 2, (len(order) * 5 + 5) // 6])
        easiest = easy[: max(len(easy) // 3, 1)]
        pools = (
            easy,
            np.concatenate([easiest, medium]),
            np.concatenate([easiest, medium[: len(medium) // 2], hard]),
        )
        return cls(pools, starts, seed)

    @classmethod
    def uniform(cls, count: int, seed: tuple[int, ...]) -> "Curriculum":
        return cls([np.arange(count)], [0], seed)

    def stage(self, step: int) -> int:
        """Counts from 1."""
        return bisect.bisect_right(self.starts, step)

    def batch(self, step: int, size: int) -> list[int]:
        stage = self.stage(step)
        pool, first = self.pools[stage - 1], (step - self.starts[stage - 1]) * size
        draws = (divmod(draw, len(pool)) for draw in range(first, first + size))
        return [int(pool[_shuffle((*self.seed, stage, epoch), len(pool))[place]]) for epoch, place in draws]


@functools.lru_cache(maxsize=4)
def _shuffle(seed: tuple[int, ...], count: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)
