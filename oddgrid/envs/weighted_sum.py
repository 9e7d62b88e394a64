"""A reward that a config spells out, as in "choice,0.1*format" or "distance,0.5*my_rewards.py:brevity"."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oddgrid.envs.env import OVERALL, split_reward
from oddgrid.envs.examples import Example
from oddgrid.envs.reward_functions import RewardRecord, start_reward
from oddgrid.io import registry
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.rollout import Outcome
from oddgrid.rollout.workers import Pending, Workers

Parts = dict[str, np.ndarray]
Shipped = Mapping[str, Callable[[Example, Sequence[Outcome]], Sequence[float]]]


class Term(NamedTuple):
    name: str
    weight: float
    function: Callable[..., Any] | None = None  # None for a shipped one.
    place: str = ""  # As in "rewards.py:right".


class WeightedSum:
    """Of a task's shipped rewards and a user's functions. `record_of` says what those are told of an example."""

    def __init__(self, text: str, shipped: Shipped, record_of: Callable[[Example], RewardRecord]) -> None:
        self._shipped, self._record_of = shipped, record_of
        self.terms = [self._term(*one) for one in weighted_names(text, "reward")]
        require(self.terms, f"Name a reward: {', '.join(shipped)} or MODULE:FUNCTION.")
        self.places = [term.place for term in self.terms if term.function]

    def start(self, example: Example, outcomes: Sequence[Outcome], workers: Workers) -> Pending[Parts]:
        """Each outcome's named parts, before weighting. Where the reward is not their sum, `overall` gives it.

        A part that a reply lacks, or that is None, is 0.
        """
        record = self._record_of(example) if self.places else None
        started = {
            number: start_reward(term.name, term.function, record, outcomes, workers)
            for number, term in enumerate(self.terms)
            if term.function and record
        }

        def combine() -> Parts:
            parts, overall, is_sum = Parts(), np.zeros(len(outcomes)), True
            for number, term in enumerate(self.terms):
                results = started[number].combine() if term.function else self._shipped[term.name](example, outcomes)
                own = _columns(term.name, results, record.place if record else example.id)
                is_sum = is_sum and term.weight == 1 and OVERALL not in own
                total, named = split_reward(own)
                overall += term.weight * total
                for name, part in (named or {term.name: total}).items():
                    while name in parts:
                        name = f"{term.name}_{name}"
                    parts[name] = part
            return parts if is_sum else {OVERALL: overall} | parts

        return Pending([call for own in started.values() for call in own.calls], combine)

    def _term(self, name: str, weight: float | None) -> Term:
        weight = 1 if weight is None else weight
        if name.lower() in self._shipped:
            return Term(name.lower(), weight)
        if ":" not in name:
            raise unknown("reward", name, [*self._shipped, "MODULE:FUNCTION"])
        function = registry.load("reward", name)
        require(callable(function), f"The reward {name!r} is not a function.")
        return Term(name.rpartition(":")[2], weight, function, name)


def weighted_names(text: str, kind: str) -> list[tuple[str, float | None]]:
    """From "a,0.5*b". A name without a weight has None."""
    pairs = []
    for item in filter(None, map(str.strip, text.split(","))):
        weight, _, name = (part.strip() for part in item.rpartition("*"))
        try:
            pairs.append((name, float(weight) if weight else None))
        except ValueError:
            raise UserError(f"In the {kind} {item!r}, expected a number before the *.") from None
    return pairs


def _columns(reward: str, results: Sequence[Any], place: str) -> dict[str, np.ndarray]:
    """One function's results, by part. Beside `overall`, what is no number is left out, as verl's `pred` is."""
    columns: dict[str, np.ndarray] = {}
    for index, result in enumerate(results):
        named = result if isinstance(result, Mapping) else {reward: result}
        for name, value in named.items():
            value = value.item() if getattr(value, "size", None) == 1 or hasattr(value, "detach") else value
            if value is None or (isinstance(value, numbers.Real) and math.isfinite(value)):
                columns.setdefault(str(name), np.zeros(len(results)))[index] = value or 0
            elif OVERALL not in named or name == OVERALL:
                raise UserError(f"The reward {reward} gave {value!r:.60} for {place}, not a number.")
    if OVERALL in columns and reward in columns:  # It gave bare numbers for some replies, as verl's functions may.
        columns[OVERALL] += columns.pop(reward) * [not isinstance(result, Mapping) for result in results]
    return columns or {reward: np.zeros(len(results))}
