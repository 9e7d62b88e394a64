"""Validation: the task's episodes, run greedily on the live weights."""

import statistics
from collections.abc import Sequence

from oddgrid.distributed import hosts
from oddgrid.io.files import Json
from oddgrid.rollout.driver import stream_episodes
from oddgrid.train.env import Env, grade, mean_metrics, own_metrics
from oddgrid.train.policy import Policy
from oddgrid.train.settings import ParallelSettings
from oddgrid.train.task import Example
from oddgrid.vlm import Bucket
from oddgrid.vlm.model import Weights

_SAMPLES = 4


class Validator:
    """Each host answers its share alone, on a copy of the weights that lies on its own devices."""

    def __init__(
        self, examples: Sequence[Example], sizes: Sequence[Bucket], policy: Policy, env: Env, settings: ParallelSettings
    ) -> None:
        self._groups = list(dict.fromkeys(example.group for example in examples if example.group))
        self._examples = [example for _, example in sorted(zip(sizes, examples, strict=True), key=lambda pair: pair[0])]
        self._policy, self._env = policy, env
        self._most_rows = settings.validation_batch
        self._quoted = slice(None, None, -(-len(examples) // _SAMPLES))  # Those whose replies the metrics hold.
        self.samples = self._examples[self._quoted]

    def __call__(self, trainable: Weights) -> Json:
        """Greedy accuracy and reward, as entries of a metrics row."""
        with self._policy.serving(trainable, self._most_rows):
            shares = hosts.gather(hosts.together(self._answer_own_share))
        replies, rewards, accuracies, metrics = zip(
            *(shares[n % len(shares)][n // len(shares)] for n in range(len(self._examples))), strict=True
        )
        graded = list(zip(self._examples, accuracies, strict=True))
        return {
            "val_accuracy": statistics.fmean(accuracies),
            "val_reward": statistics.fmean(rewards),
            "val_groups": {
                group: statistics.fmean(accuracy for example, accuracy in graded if example.group == group)
                for group in self._groups
            },
            **({"val_metrics": own} if (own := mean_metrics(metrics)) else {}),
            "val_count": len(replies),
            "val_samples": [
                {"id": example.id, "target": example.target, "reply": reply}
                for example, reply in zip(self.samples, replies[self._quoted], strict=True)
            ],
        }

    def _answer_own_share(self) -> list[tuple[str | None, float, float, Json]]:
        """Taking every n-th example gives all hosts prompts of like sizes."""
        examples, answers = self._examples[hosts.index() :: hosts.count()], {}
        for number, outcome in stream_episodes(map(self._env.episode, examples), self._policy.model):
            grades = grade(self._env, examples[number], [outcome])
            metrics = own_metrics(self._env, examples[number], [outcome])
            answers[number] = outcome.response, grades.rewards.item(), grades.accuracies.item(), metrics
        return [answers[number] for number in range(len(examples))]
