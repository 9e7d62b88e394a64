"""A run's settings, checked. Each class is one section of a config file; docs/training.md lists the keys."""

import dataclasses
import math
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from oddgrid.distributed.placement import STRATEGIES
from oddgrid.io.errors import require, unknown
from oddgrid.io.files import Json
from oddgrid.rollout.features import DISK_GB
from oddgrid.rollout.workers import Workers
from oddgrid.train.algorithms import Objective
from oddgrid.vlm import Compute, ImageOptions, Lora, TinySize
from oddgrid.vlm.config import PARTS
from oddgrid.vlm.flash import KERNELS, kernel_for
from oddgrid.vlm.processor import THINKING

TINY = "tiny"
_TRACKERS = ("wandb", "mlflow")
_TRAINING = ("auto", "frozen", "lora", "whole")


def _at_least(least: float, section: str, settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        require(least <= value < math.inf, f"{section}{key} must be at least {least}, not {value}.")


@dataclass(frozen=True)
class PartSettings:
    """How one part of the model is trained: the vision encoder, the connector or the decoder."""

    train: str = "auto"  # Or "frozen", "lora" or "whole". "auto" goes by `lora_rank` and `train_vision`.
    lr_scale: float = 1.0  # The part's learning rate is this times the phase's.


@dataclass(frozen=True)
class ModelSettings:
    name: str = TINY  # A hub name, a folder, or "tiny" for a new model of the size below.
    dtype: str = "float32"
    remat: bool = False
    attention: str = "auto"  # The devices' flash kernel, or one of `flash.KERNELS`.
    train_vision: bool = True
    lora_rank: int = 0  # 0 trains the weights themselves.
    lora_alpha: float = 32.0
    min_pixels: int = 0  # 0 keeps the checkpoint's limit.
    max_pixels: int = 0
    split_images: bool = False
    tiny: TinySize = field(default_factory=TinySize)
    image_side: int = 0  # Of SmolVLM's tiles, in pixels. 0 keeps the checkpoint's.
    thinking: str = "auto"  # "on" or "off", for a chat template with that switch.
    encoder: PartSettings = PartSettings()
    connector: PartSettings = PartSettings()
    decoder: PartSettings = PartSettings()

    def __post_init__(self) -> None:
        require(
            self.dtype in ("float32", "bfloat16"),
            f"model.dtype must be float32 or bfloat16, not {self.dtype!r}.",
        )
        if self.attention not in ("auto", *KERNELS):
            raise unknown("model.attention", self.attention, ["auto", *KERNELS])
        if self.thinking not in THINKING:
            raise unknown("model.thinking", self.thinking, list(THINKING))
        _at_least(0, "model.", self, "lora_rank", "lora_alpha", "min_pixels", "max_pixels", "image_side")
        require(self.min_pixels <= (self.max_pixels or math.inf), "model.min_pixels is above model.max_pixels.")
        for part in PARTS:
            if self.part(part).train not in _TRAINING:
                raise unknown(f"model.{part}.train", self.part(part).train, _TRAINING)
            _at_least(0, f"model.{part}.", self.part(part), "lr_scale")
            require(
                self.training(part) != "lora" or self.lora_rank, f"model.{part}.train=lora needs a model.lora_rank."
            )
        require(
            set(map(self.training, PARTS)) != {"frozen"}, "Every part of the model is frozen, so nothing could learn."
        )

    def part(self, name: str) -> PartSettings:
        return getattr(self, name)

    def training(self, part: str) -> str:
        """Whether the part is "frozen", has adapters ("lora") or is trained "whole"."""
        if self.part(part).train != "auto":
            return self.part(part).train
        if (part != "decoder" and not self.train_vision) or (part == "connector" and self.lora_rank):
            return "frozen"
        return "lora" if self.lora_rank else "whole"

    @property
    def images(self) -> ImageOptions:
        return ImageOptions(
            self.min_pixels or None, self.max_pixels or None, self.split_images, self.image_side or None
        )

    def compute(self, devices: Sequence[jax.Device]) -> Compute:
        return Compute(self.dtype, self.remat, kernel_for(devices) if self.attention == "auto" else self.attention)

    @property
    def lora(self) -> Lora | None:
        adapted = [self.training(part) == "lora" for part in PARTS]
        return Lora(self.lora_rank, self.lora_alpha, *adapted) if any(adapted) else None


@dataclass(frozen=True)
class WarmupSettings:
    steps: int = 0  # At most.
    prompts: int = 32
    learning_rate: float = 1e-5
    validate_every: int = 10
    stop_accuracy: float = 1.0  # Stops at the first validation that reaches this.
    easiest: float = 1.0  # The share of the examples that it draws from.
    turns: int = 0  # It teaches only this many of an episode's replies, from the first. 0 teaches them all.

    def __post_init__(self) -> None:
        _at_least(0, "warmup.", self, "steps", "learning_rate", "stop_accuracy", "turns")
        _at_least(1, "warmup.", self, "prompts", "validate_every")
        require(0 < self.easiest <= 1, "warmup.easiest must be a share above 0, and at most 1.")


@dataclass(frozen=True)
class GrpoSettings:
    """The main phase, whichever method `objective.name` gives it."""

    steps: int = 100
    prompts: int = 512
    replies: int = 3
    updates: int = 2  # Per step, each on its share of the prompts.
    learning_rate: float = 1e-6
    schedule: str = "constant"  # Or "cosine": a short ramp up, then down to a tenth.
    temperature: float = 1.0
    max_prompt_tokens: int = 2048
    max_reply_tokens: int = 1024
    curriculum: bool = True
    stage_starts: tuple[float, ...] = (0.2, 0.6)  # Of stages 2 and 3, as shares of the steps.
    validate_every: int = 10

    def __post_init__(self) -> None:
        require(self.replies >= 2, "grpo.replies must be at least 2: one reply has no group to be compared with.")
        _at_least(0, "grpo.", self, "steps", "learning_rate")
        _at_least(1, "grpo.", self, "prompts", "updates", "max_prompt_tokens", "max_reply_tokens", "validate_every")
        _at_least(0.01, "grpo.", self, "temperature")
        require(self.schedule in ("constant", "cosine"), "grpo.schedule must be constant or cosine.")
        starts = self.stage_starts
        require(
            len(starts) == 2 and 0 <= starts[0] <= starts[1] <= 1,
            "grpo.stage_starts must be two rising shares, as in (0.2, 0.6).",
        )

    @property
    def stage_steps(self) -> list[int]:
        """The first step of each stage."""
        return [0, *(round(share * self.steps) for share in self.stage_starts)]


@dataclass(frozen=True)
class OptimizerSettings:
    """For both phases."""

    name: str = "adamw"  # Or "muon" for the matrices, which suits a model that starts from random weights.
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.01
    clip_norm: float = 1.0

    def __post_init__(self) -> None:
        require(
            0 <= self.beta1 < 1 and 0 <= self.beta2 < 1,
            "optimizer.beta1 and beta2 must be from 0 to below 1.",
        )
        _at_least(0, "optimizer.", self, "weight_decay")
        require(self.name in ("adamw", "muon"), f"optimizer.name must be adamw or muon, not {self.name!r}.")
        require(self.clip_norm > 0, "optimizer.clip_norm must be above 0.")


@dataclass(frozen=True)
class ParallelSettings:
    strategy: str = "auto"
    micro_batch: int = 1  # Prompts on one device at a time, at most.
    sample_batch: int = 0  # Likewise while decoding. 0 is as many as the device's memory holds.
    validation_batch: int = 0  # Likewise, in validation.
    buckets: int = 8  # Prompt sizes to compile for, at most.
    feature_gb: float = 4.0  # Of each host's memory, for a frozen vision encoder's output.
    feature_disk_gb: float = DISK_GB  # Likewise of its disk, where later runs find it.
    calls: int = Workers.limit  # To a slow reward or tool at a time, on each host.
    attempts: int = Workers.attempts  # At each such call.

    def __post_init__(self) -> None:
        if self.strategy not in ("auto", *STRATEGIES):
            raise unknown("parallel.strategy", self.strategy, ["auto", *STRATEGIES])
        _at_least(1, "parallel.", self, "micro_batch", "buckets", "calls", "attempts")
        _at_least(0, "parallel.", self, "sample_batch", "validation_batch", "feature_gb", "feature_disk_gb")

    @property
    def workers(self) -> Workers:
        return Workers(self.calls, self.attempts)


@dataclass(frozen=True)
class CheckpointSettings:
    every: int = 10
    keep: int = 2
    best: bool = True  # Also keeps the weights that did best in validation.

    def __post_init__(self) -> None:
        _at_least(1, "checkpoint.", self, "every", "keep")


@dataclass(frozen=True)
class LoggingSettings:
    groups: int = 2  # How many groups of each step are written in full to rollouts.jsonl.
    trackers: str = ""  # "wandb", "mlflow" or both, with a comma between.
    project: str = "oddgrid"  # W&B's project, and MLflow's experiment.

    def __post_init__(self) -> None:
        _at_least(0, "logging.", self, "groups")
        for name in set(self.tracker_names) - set(_TRACKERS):
            raise unknown("tracker", name, _TRACKERS)

    @property
    def tracker_names(self) -> list[str]:
        return self.trackers.lower().replace(",", " ").split()


@dataclass(frozen=True)
class Settings:
    """All the settings of a training run. The defaults are the paper's, where it gives a value."""

    preset: str = ""
    seed: int = 0
    profile_step: int = -1  # The step of the main phase to record a profile of, if any.
    task: Json = field(default_factory=lambda: {"name": "oddgrid"})
    model: ModelSettings = field(default_factory=ModelSettings)
    warmup: WarmupSettings = field(default_factory=WarmupSettings)
    grpo: GrpoSettings = field(default_factory=GrpoSettings)
    objective: Objective = field(default_factory=Objective)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    logging: LoggingSettings = field(default_factory=LoggingSettings)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**31, f"seed must be from 0 to 2**31 - 1, not {self.seed}.")
        require("name" in self.task, "The config lacks task.name.")
        require(
            not (self.warmup.turns and self.warmup.steps) or self.objective.name == "sft",
            f"warmup.turns leaves the later replies to SFT. With objective.name={self.objective.name}, set it to 0.",
        )

    @classmethod
    def from_config(cls, config: Any) -> "Settings":
        """Reads a `ConfigDict` or nested dicts. Keys that are left out keep their defaults."""
        settings = cls.read(config).resolved()
        require(not settings.objective.warning, settings.objective.warning)
        return settings

    @classmethod
    def read(cls, config: Any) -> "Settings":
        """As `from_config`, but without importing an algorithm or the checks for new runs, so any stored run opens."""
        sections = as_dict(config)
        objective = dict(sections.get("objective", {}))
        own = {key: objective.pop(key) for key in objective.keys() - Objective().to_config().keys()}
        return _read(cls, sections | {"objective": objective | {"own": dict(sorted(own.items()))}}, "")

    def resolved(self) -> "Settings":
        return dataclasses.replace(self, objective=self.objective.resolved())

    def for_warmup(self) -> "Settings":
        """The warm-up is SFT, whatever the main phase's algorithm is."""
        return dataclasses.replace(self, objective=Objective("sft").resolved())

    def to_config(self) -> Json:
        return dataclasses.asdict(self) | {"objective": self.objective.to_config()}


def as_dict(config: Any) -> Json:
    """From a `ConfigDict` or nested dicts. Each section is a copy."""
    sections = config if isinstance(config, Mapping) else config.to_dict()
    return {name: dict(own) if isinstance(own, Mapping) else own for name, own in sections.items()}


def _read(section: Any, values: Mapping[str, Any], prefix: str) -> Any:
    types, checked = typing.get_type_hints(section), {}
    for key, value in values.items():
        if key not in types:
            raise unknown("config key", prefix + key, [prefix + known for known in types])
        kind: Any = float if types[key] == float | None else typing.get_origin(types[key]) or types[key]
        if value is None and kind is float is not types[key]:
            continue
        accepted = {float: (int, float), tuple: (tuple, list)}.get(
            kind, dict if dataclasses.is_dataclass(kind) else kind
        )
        require(isinstance(value, accepted), f"{prefix}{key} must be of type {kind.__name__}, not {value!r}.")
        checked[key] = _read(kind, value, f"{prefix}{key}.") if dataclasses.is_dataclass(kind) else kind(value)
    return section(**checked)
