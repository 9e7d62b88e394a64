"""95% intervals. They treat samples as independent, so questions that share a scene make them somewhat narrow."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats

_RESAMPLES, _AT_A_TIME = 2000, 20
_FEW = 30


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def span(self, sign: str = "") -> str:
        """The interval, in percent."""
        return f"{100 * self.low:{sign}.1f} to {100 * self.high:{sign}.1f}"


def proportion(share: float, count: int) -> Estimate:
    """Wilson's interval."""
    return Estimate(
        share, *map(float, scipy.stats.binomtest(round(share * count), count).proportion_ci(method="wilson"))
    )


def mean(scores: Sequence[float]) -> Estimate:
    is_share = set(scores) <= {0, 1} or (len(scores) == 1 and 0 <= scores[0] <= 1)
    return proportion(float(np.mean(scores)), len(scores)) if is_share else mean_of_means([scores])


def mean_of_means(strata: Iterable[Sequence[float]], least: float = 0) -> Estimate:
    """A seeded bootstrap within each stratum, of values from `least` to 1: scores, or paired differences from -1."""
    random, arrays = np.random.default_rng(0), [np.asarray(stratum, float) for stratum in strata]
    pooled = np.concatenate(arrays)

    def resample(own: np.ndarray) -> np.ndarray:
        if len(own) == 1:  # It has no spread of its own, and borrows that of all.
            return own + random.choice(pooled - pooled.mean(), _RESAMPLES)
        shape = _AT_A_TIME, len(own) - 1  # One fewer, or the variance is too low.
        return np.concatenate([random.choice(own, shape).mean(axis=1) for _ in range(_RESAMPLES // _AT_A_TIME)])

    bounds = np.percentile(np.mean([resample(own) for own in arrays], axis=0), [2.5, 97.5])
    low, high = bounds.clip(pooled.min(), pooled.max()).tolist()
    value = float(np.mean([own.mean() for own in arrays]))
    if len(pooled) >= _FEW and not np.isclose(low, high):
        return Estimate(value, low, high)
    # A bootstrap knows only the values that it was given, here few or all alike. This share might lie at either end.
    unseen = proportion(0, len(pooled)).high
    lowest, highest = value + unseen * min(least - value, 0), value + unseen * max(1 - value, 0)
    return Estimate(value, min(low, lowest), max(high, highest))


def mean_of_few(values: Sequence[float]) -> Estimate:
    """Student's interval, for the means of two or more runs."""
    margin = float(scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values))
    return Estimate(centre := float(np.mean(values)), centre - margin, centre + margin)


def logistic_fit(x: Sequence[float], correct: Sequence[float]) -> tuple[float, float]:
    """The intercept and slope of the log-odds. A slight penalty keeps them finite if the data separate."""
    centre, spread = float(np.mean(x)), float(np.std(x)) or 1.0
    z, signs = (np.asarray(x) - centre) / spread, 2 * np.asarray(correct) - 1

    def loss(line: np.ndarray) -> float:
        return 0.01 * line @ line - scipy.special.log_expit(signs * (line[0] + line[1] * z)).sum()

    intercept, slope = scipy.optimize.minimize(loss, np.zeros(2)).x.tolist()
    return intercept - slope * centre / spread, slope / spread
