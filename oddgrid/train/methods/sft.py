"""Supervised fine-tuning: a tree with one branch, the example's target."""

from collections.abc import Sequence

from jaxtyping import Array

from oddgrid.train.batching import Branch, Group, TrainingBatch
from oddgrid.train.methods.base import Method, Rollout, Scores, Slot, StepContext, Sums
from oddgrid.train.task import Example


class Sft(Method):
    metrics = ("loss", "entropy")
    temperature = 1.0
    has_reference = False

    def check(self, examples: Sequence[Example]) -> None:
        for example in {example.target: example for example in examples}.values():
            self._target(example)

    def collect(self, slots: Sequence[Slot], context: StepContext) -> list[Rollout]:
        return [
            Rollout([Group(example.id, self._first_prompt(self.env.episode(example)), [self._target(example)])])
            for _, example in slots
        ]

    def loss(self, scores: Scores, batch: TrainingBatch, on_policy: Array) -> Sums:
        real = batch.mask
        return {
            "loss": (-scores.logp.sum(where=real), real.sum()),
            "entropy": (scores.entropy.sum(where=real), real.sum()),
        }

    def _target(self, example: Example) -> Branch:
        return Branch(self._tokens(example.target, "The target", example))
