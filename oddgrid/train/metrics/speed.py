"""What a step costs: its time by phase, and how much of its arithmetic was of use."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from oddgrid.io.files import Json
from oddgrid.train.settings import Settings
from oddgrid.vlm import Bucket, ModelConfig
from oddgrid.vlm.flops import forward_flops

PHASES = ("sample", "reference", "update")
TIMED = ("seconds", *(f"{phase}_seconds" for phase in PHASES), "tokens_per_second", "mfu")  # Differ between runs.


def step_flops(
    config: ModelConfig,
    settings: Settings,
    samples: bool,
    reference: bool,
    size: Bucket,
    nodes: int,
    depth: float,
    scored: int = 0,
) -> float:
    """For one prompt and its tree, over all of a step's passes.

    Rematerialisation does not count, nor does the frozen start of the vision tower, whose output is stored.
    """
    total, in_step = 0.0, False
    for part, flops in forward_flops(config, size, nodes, depth, scored)._asdict().items():
        training = settings.model.training(part)
        in_step = in_step or training != "frozen"
        # Sampling, the reference and the forward pass; then the gradients of the activations, and of the weights.
        total += in_step * flops * (samples + reference + 2 + (training == "whole"))
    return total


@dataclass
class Meter:
    """Adds up one step's time, tokens and FLOPs."""

    # Tokens (each prompt's once, and its replies'), FLOPs, and FLOPs with padding.
    work: np.ndarray = field(default_factory=lambda: np.zeros(3))
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @property
    def flops(self) -> float:
        return float(self.work[1])

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """The block must wait for the devices."""
        began = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - began

    def metrics(self, peak_rate: float) -> Json:
        """`peak_rate` is that of all the devices together."""
        total, (tokens, flops, padded_flops) = sum(self.seconds.values()), self.work.tolist()
        return {
            "seconds": round(total, 4),
            **{f"{name}_seconds": round(seconds, 4) for name, seconds in self.seconds.items()},
            "tokens_per_second": round(tokens / total, 1),
            "padding": round(1 - flops / padded_flops, 4) if padded_flops else 0.0,
            "mfu": round(flops / total / peak_rate, 4),
        }


def describe(row: Json) -> str:
    phases = ", ".join(f"{phase} {row[f'{phase}_seconds']:.2f}" for phase in PHASES)
    rates = f"{row['tokens_per_second']:,.0f} tokens/s, padding {row['padding']:.0%}, MFU {row['mfu']:.0%}"
    return f"Step {row['step']} took {row['seconds']:.2f} s ({phases}): {rates}"
