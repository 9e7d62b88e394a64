"""Validation: the task's episodes, played greedily on the live weights."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oddgrid.distributed import hosts
from oddgrid.envs import Env, Example, play
from oddgrid.envs.playing import GREEDY
from oddgrid.io.files import Json
from oddgrid.rollout import Model
from oddgrid.train.metrics.groups import mean_metrics
from oddgrid.train.policy.policy import Policy
from oddgrid.train.settings import ParallelSettings
from oddgrid.train.teacher import Teacher
from oddgrid.vlm import Bucket
from oddgrid.vlm.model import Weights

_SAMPLES = 4


class _Answer(NamedTuple):
    reply: str | None
    reward: float
    accuracy: float
    metrics: Json


class Validator:
    """Each host answers its share alone, on a copy of the weights that lies on its own devices."""

    def __init__(
        self, examples: Sequence[Example], sizes: Sequence[Bucket], policy: Policy, env: Env, settings: ParallelSettings
    ) -> None:
        self._examples, self._policy, self._env, self._settings = examples, policy, env, settings
        self._by_size = sorted(range(len(examples)), key=sizes.__getitem__)
        self._quoted = self._by_size[:: -(-len(examples) // _SAMPLES)]  # Those whose replies the metrics hold.
        self.samples = [examples[index] for index in self._quoted]

    def __call__(self, trainable: Weights) -> Json:
        """Greedy accuracy and reward, as entries of a metrics row."""
        with self._policy.serving(trainable, self._settings.validation_batch):
            answers = self._answers(self._env, self._policy.model)

        def accuracy_by(label: Callable[[Example], str]) -> dict[str, float]:
            labels = [label(example) for example in self._examples]
            return {
                name: statistics.fmean(answers[index].accuracy for index in answers if labels[index] == name)
                for name in dict.fromkeys(filter(None, labels))
            }

        optional = {
            "val_sources": accuracy_by(lambda example: example.source),
            "val_metrics": mean_metrics(answer.metrics for answer in answers.values()),
        }
        return {
            "val_accuracy": statistics.fmean(answer.accuracy for answer in answers.values()),
            "val_reward": statistics.fmean(answer.reward for answer in answers.values()),
            "val_groups": accuracy_by(lambda example: example.group),
            **{key: value for key, value in optional.items() if value},
            "val_count": len(answers),
            "val_samples": [
                {"id": example.id, "target": example.target, "reply": answers[index].reply}
                for index, example in zip(self._quoted, self.samples, strict=True)
            ],
        }

    def of_teacher(self, teacher: Teacher, reference: Weights) -> float:
        """Its greedy accuracy. A student has little to gain from a teacher that is not ahead of it."""
        with teacher.serving(reference, self._settings.validation_batch) as model:
            return statistics.fmean(answer.accuracy for answer in self._answers(teacher.env, model).values())

    def _answers(self, env: Env, model: Model) -> dict[int, _Answer]:
        shares = hosts.gather(hosts.together(lambda: self._answer_own_share(env, model)))
        return {index: _Answer(*answer) for share in shares for index, answer in share}

    def _answer_own_share(self, env: Env, model: Model) -> list[tuple[int, _Answer]]:
        """Taking every n-th example gives all hosts prompts of like sizes."""
        own, answers = self._by_size[hosts.index() :: hosts.count()], []
        asked = ((self._examples[index], GREEDY) for index in own)
        for number, group in play(env, asked, model, self._settings.workers):
            group.require_answers()
            answer = _Answer(
                group.outcomes[0].response, group.rewards.item(), group.accuracies.item(), dict(group.metrics)
            )
            answers.append((own[number], answer))
        return sorted(answers, key=lambda pair: pair[0])
