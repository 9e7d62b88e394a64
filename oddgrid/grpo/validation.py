"""Validation: the evaluation runner, on the live weights."""

from collections.abc import Sequence

from oddgrid.evaluation import Call, Episode, JaxModel, run_episodes, single_call
from oddgrid.grpo.batching import choose_buckets
from oddgrid.grpo.policy import Policy
from oddgrid.grpo.settings import Settings
from oddgrid.grpo.step import Judge
from oddgrid.grpo.task import Example
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json
from oddgrid.vlm import Bucket
from oddgrid.vlm.model import Weights

_BUCKETS = 2


class Validator:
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
        self._frozen, self._judge = policy.frozen, judge
        self._tower_is_frozen = not settings.model.train_vision
        self._episodes = [
            Episode(
                example.id,
                Call("validate", example.prompt, example.images, settings.grpo.max_reply_tokens),
                single_call,
                draw=lambda load: load(),
            )
            for example in self._examples
        ]
        self._model = JaxModel(
            policy.config,
            {},
            policy.processor,
            policy.placement,
            batch_size=settings.parallel.validation_batch,
            buckets=choose_buckets(sizes, min(_BUCKETS, settings.parallel.buckets)),
        )

    def __call__(self, trainable: Weights) -> Json:
        """Greedy accuracy and reward, as entries of a metrics row."""
        self._model.replace_weights(self._frozen | trainable, same_tower=self._tower_is_frozen)
        outcomes = run_episodes(self._episodes, self._model)
        self._model.replace_weights({}, same_tower=True)  # Or it would keep a stale copy on the devices.
        for outcome in outcomes:
            require(not outcome.error, f"Validation example {outcome.id!r}: {outcome.error}")
        rewards, scores = self._judge(self._examples, [[outcome.response or ""] for outcome in outcomes])
        by_group = {
            group: float(scores[[example.group == group for example in self._examples]].mean(dtype=float))
            for group in self._groups
        }
        return {
            "val_accuracy": float(scores.mean(dtype=float)),
            "val_reward": float(rewards.mean()),
            "val_groups": by_group,
            "val_samples": [
                {"id": example.id, "target": example.target, "reply": outcome.response}
                for example, outcome in zip(self._examples[:3], outcomes, strict=False)
            ],
        }
