"""What a step costs: its time by phase, and how much of its arithmetic was of use."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from oddgrid.grpo.settings import Settings
from oddgrid.runtime.files import Json
from oddgrid.vlm import Bucket, ModelConfig
from oddgrid.vlm.flops import forward_flops

PHASES = ("sample", "reference", "update")
TIMED = ("seconds", *(f"{phase}_seconds" for phase in PHASES), "tokens_per_second", "mfu")  # Differ between runs.


def step_flops(
    config: ModelConfig, settings: Settings, size: Bucket, reply_lengths: Sequence[int], *, kept: bool = False
) -> float:
    """For one prompt and its replies, over all of a step's passes. Rematerialisation does not count.

    With `kept`, one pass of the tower serves both sampling and the gradient.
    """
    tower, decoder = forward_flops(config, size.image_tokens, size.tokens, np.array(reply_lengths))
    # Sampling, the reference and the forward pass; then gradients of the activations, and of the weights.
    passes = 2 + bool(settings.objective.kl_weight) + (1 if settings.model.lora_rank else 2)
    return decoder * passes + tower * (passes - kept if settings.model.train_vision else 1)


@dataclass
class Meter:
    """One step's account."""

    tokens: float = 0  # Each prompt's once, and its replies'.
    flops: float = 0
    padded_flops: float = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """The block must wait for the devices."""
        began = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - began

    def metrics(self, peak_rate: float) -> Json:
        """`peak_rate` is that of all the devices together."""
        total = sum(self.seconds.values())
        return {
            "seconds": round(total, 4),
            **{f"{name}_seconds": round(seconds, 4) for name, seconds in self.seconds.items()},
            "tokens_per_second": round(self.tokens / total, 1),
            "padding": round(1 - self.flops / self.padded_flops, 4),
            "mfu": round(self.flops / total / peak_rate, 4),
        }


def describe(row: Json) -> str:
    phases = ", ".join(f"{phase} {row[f'{phase}_seconds']:.2f}" for phase in PHASES)
    rates = f"{row['tokens_per_second']:,.0f} tokens/s, padding {row['padding']:.0%}, MFU {row['mfu']:.0%}"
    return f"Step {row['step']} took {row['seconds']:.2f} s ({phases}): {rates}"
