"""Validation: the evaluation runner, on the live weights."""

from collections.abc import Sequence

from oddgrid.evaluation import Call, Episode, JaxModel, run_episodes, single_call
from oddgrid.grpo.batching import choose_buckets
from oddgrid.grpo.policy import Policy
from oddgrid.grpo.settings import Settings
from oddgrid.grpo.step import Judge
from oddgrid.grpo.task import Example
from oddgrid.runtime import hosts
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json
from oddgrid.runtime.placement import DataParallel, FullySharded, Kind
from oddgrid.vlm import Bucket
from oddgrid.vlm.model import Weights

_BUCKETS = 2
_SAMPLES = 4


class Validator:
    """Each host answers its share alone, on a copy of the weights that lies on its own devices."""

    def __init__(
        self,
        examples: Sequence[Example],
        sizes: Sequence[Bucket],
        policy: Policy,
        settings: Settings,
        judge: Judge,
    ) -> None:
        self._groups = list(dict.fromkeys(example.group for example in examples if example.group))
        self._examples = [example for _, example in sorted(zip(sizes, examples, strict=True), key=lambda pair: pair[0])]
        self._policy, self._judge = policy, judge
        sharded = policy.placement.strategy == "fsdp" and policy.sampler_kind is Kind.SHARED
        self._placement = (FullySharded if sharded else DataParallel)(policy.placement.own_devices)
        self._tower_is_frozen = not settings.model.train_vision
        self._sampled = range(0, len(examples), -(-len(examples) // _SAMPLES))
        self.samples = [self._examples[index] for index in self._sampled]  # Those whose replies the metrics quote.
        self._episodes = [
            Episode(
                example.id,
                Call("validate", example.prompt, example.images, settings.grpo.max_reply_tokens),
                single_call,
                draw=lambda load: load(),
            )
            for example in self._examples[hosts.index() :: hosts.count()]  # Sizes alike on every host.
        ]
        self._model = JaxModel(
            policy.config,
            {},
            policy.processor,
            self._placement,
            batch_size=settings.parallel.validation_batch,
            buckets=choose_buckets(sizes, min(_BUCKETS, settings.parallel.buckets)),
        )

    def __call__(self, trainable: Weights) -> Json:
        """Greedy accuracy and reward, as entries of a metrics row."""
        weights = self._placement.adopt(self._policy.sampler_weights(trainable), self._policy.placement)
        self._model.replace_weights(weights, same_tower=self._tower_is_frozen)
        shares = hosts.gather(
            [(outcome.response, outcome.error) for outcome in run_episodes(self._episodes, self._model)]
        )
        self._model.replace_weights({}, same_tower=True)  # Or it would keep a stale copy on the devices.
        replies, errors = zip(
            *(shares[n % len(shares)][n // len(shares)] for n in range(len(self._examples))), strict=True
        )
        for example, error in zip(self._examples, errors, strict=True):
            require(not error, f"Validation example {example.id!r}: {error}")
        rewards, scores = self._judge(self._examples, [[reply] for reply in replies])
        by_group = {
            group: float(scores[[example.group == group for example in self._examples]].mean(dtype=float))
            for group in self._groups
        }
        return {
            "val_accuracy": float(scores.mean(dtype=float)),
            "val_reward": float(rewards.mean()),
            "val_groups": by_group,
            "val_count": len(replies),
            "val_samples": [
                {"id": example.id, "target": example.target, "reply": replies[index]}
                for index, example in zip(self._sampled, self.samples, strict=True)
            ],
        }
