"""The `objective` section of a config, and the `Algorithm` that it names."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oddgrid.io import registry
from oddgrid.io.errors import require, unknown
from oddgrid.io.files import Json
from oddgrid.train.algorithms.algorithm import ALGORITHMS, PARTS, Algorithm
from oddgrid.train.algorithms.losses import distillation_loss

_BOUNDS = {"clip_low": 0.8, "clip_high": 1.3, "dual_clip": 3.0}  # For a loss that has none of its own.


@dataclass(frozen=True)
class Objective:
    """It is plain data, so that a stored run opens without the file that defines its algorithm."""

    name: str = "grpo"  # Or FILE.py:NAME, an `Algorithm` of your own.
    # Each of these five, if it is set, replaces that function of the algorithm: by a name in `PARTS`, or FILE.py:NAME.
    advantages: str = ""
    keep: str = ""
    mask: str = ""
    loss: str = ""
    normaliser: str = ""
    # These three are by default the loss's own: 0.8, 1.3 (under dapo 1.28) and 3.
    clip_low: float | None = None  # The ratio's bounds, not epsilons.
    clip_high: float | None = None
    dual_clip: float | None = None  # Caps the loss of a token with a negative advantage A at this times -A.
    kl_weight: float = 0.01
    entropy_weight: float = 0.0
    max_resamples: int = 3  # How often a group that is not kept may be replaced by a new prompt's.
    skip_zero_variance: bool = False  # Saves the passes over groups without advantages, and so drops their KL term.
    teacher: str = ""  # For `distill`: a model's name. By default it is the starting model, with the task's hints.
    own: Json = field(default_factory=dict)  # The keys of a user's functions. In a config they stand beside the others.

    def __post_init__(self) -> None:
        if ":" not in self.name and self.name not in ALGORITHMS:
            raise unknown("objective.name", self.name, [*ALGORITHMS, "FILE.py:NAME"])
        require(
            0 <= (self.clip_low or 0) <= 1 <= (1 if self.clip_high is None else self.clip_high),
            "objective.clip_low and clip_high are the ratio's bounds, and must enclose 1. For epsilons of 0.2 and "
            "0.28, as TRL and verl have them, give 0.8 and 1.28.",
        )
        require(self.dual_clip is None or self.dual_clip > 1, "objective.dual_clip must be above 1.")
        require(self.kl_weight >= 0, "objective.kl_weight cannot be negative.")
        require(math.isfinite(self.entropy_weight), "objective.entropy_weight must be a finite number.")
        require(self.max_resamples >= 0, "objective.max_resamples cannot be negative.")

    @property
    def warning(self) -> str:
        """Empty, unless `clip_low` looks like an epsilon rather than a bound on the ratio."""
        if self.clip_low is None or not 0 < self.clip_low < 0.5:
            return ""
        return (
            f"objective.clip_low is the ratio's lower bound, not an epsilon as in TRL and verl. For an epsilon of "
            f"{self.clip_low:g}, give {1 - self.clip_low:g}; for no lower bound, give 0."
        )

    @property
    def places(self) -> list[str]:
        """Where the user's code is."""
        return [name for key in ("name", *PARTS) if ":" in (name := getattr(self, key))]

    @property
    def keeps_reference(self) -> bool:
        """Whether the phase's starting weights are needed: for the KL term, or as the teacher."""
        return self.kl_weight > 0 or (self._named.has_teacher and not self.teacher)

    def to_config(self) -> Json:
        keys = dataclasses.asdict(self)
        own = keys.pop("own")
        return keys | own

    def resolved(self) -> "Objective":
        """With the value that applies for every key. It refuses a key that none of the algorithm's functions takes."""
        algorithm, shared = self._named, Objective().to_config()
        defaults = {key: value for one in _functions(algorithm).values() for key, value in _keys_of(one).items()}
        own = {key: value for key, value in defaults.items() if key not in shared}
        for key in self.own.keys() - own.keys():
            raise unknown("config key", f"objective.{key}", [f"objective.{known}" for known in shared | own])
        for key, default in own.items():
            require(key in self.own or default is not inspect.Parameter.empty, f"The config lacks objective.{key}.")
            kind = {float: int | float, int: int, bool: bool, str: str}.get(type(default), object)
            value = own[key] = self.own.get(key, default)
            require(
                isinstance(value, kind), f"objective.{key} must be of type {type(default).__name__}, not {value!r}."
            )
        for key in defaults.keys() & shared.keys() - _BOUNDS.keys():
            require(algorithm.group_loss, f"objective.{key} is the trainer's own key. Name your parameter otherwise.")
        bounds = {key: defaults.get(key, usual) for key, usual in _BOUNDS.items() if getattr(self, key) is None}
        return dataclasses.replace(self, **bounds, kl_weight=self.kl_weight if algorithm.has_kl else 0.0, own=own)

    def algorithm(self) -> Algorithm:
        """With the values of their keys given to its functions."""
        keys, bound = self.resolved().to_config(), dict[str, Any]()
        for name, function in _functions(self._named).items():
            if own := {key: keys[key] for key in _keys_of(function)}:
                bound[name] = functools.partial(function, **own)
        return dataclasses.replace(self._named, **bound)

    @functools.cached_property
    def _named(self) -> Algorithm:
        algorithm = ALGORITHMS.get(self.name) or registry.load("algorithm", self.name)
        require(isinstance(algorithm, Algorithm), f"objective.name={self.name} must be an oddgrid.train.Algorithm.")
        parts: dict[str, Any] = {part: _part(part, name) for part in PARTS if (name := getattr(self, part))}
        require(
            algorithm.samples or not parts,
            f"{self.name} samples nothing, so objective.{min(parts or PARTS)} has no use.",
        )
        require(
            algorithm.samples or not algorithm.has_teacher, f"{self.name} samples nothing for its teacher to score."
        )
        require(algorithm.has_teacher or not self.teacher, "objective.teacher is for objective.name=distill.")
        if algorithm.loss is distillation_loss and ":" not in self.loss:
            require(not self.loss, f"objective.loss={self.loss} would not use the teacher of {self.name}.")
            require(not self.advantages, f"The loss of {self.name} would not use objective.advantages.")
        return dataclasses.replace(algorithm, **parts)


def _part(part: str, name: str) -> Callable[..., Any]:
    if ":" not in name and name not in PARTS[part]:
        raise unknown(f"objective.{part}", name, [*PARTS[part], "FILE.py:NAME"])
    function = PARTS[part].get(name) or registry.load(f"objective.{part}", name)
    require(callable(function), f"objective.{part}={name} must be a function.")
    return function


def _functions(algorithm: Algorithm) -> dict[str, Callable[..., Any]]:
    return {name: value for name, value in vars(algorithm).items() if callable(value)}


def _keys_of(function: Callable[..., Any]) -> Json:
    """Its keyword-only parameters, with their defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}
