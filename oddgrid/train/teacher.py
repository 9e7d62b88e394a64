"""The frozen teacher of `objective.name=distill`, which scores the tokens that the student has sampled."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oddgrid.distributed.inference import Replicas
from oddgrid.envs import Env, Group, Hint
from oddgrid.envs.hints import Hinted, hint_for, with_hint
from oddgrid.io.errors import require
from oddgrid.rollout import JaxModel, Request, Sampling, Turn
from oddgrid.rollout.engine.sizes import USABLE, choose_shards, sharded
from oddgrid.rollout.episodes import with_tokens
from oddgrid.train.policy.budget import Budget
from oddgrid.train.policy.policy import Policy
from oddgrid.train.settings import Settings
from oddgrid.vlm import ModelConfig, Pretrained
from oddgrid.vlm.memory import Memory
from oddgrid.vlm.model import Weights
from oddgrid.vlm.trees import Tokens
from oddgrid.vlm.unstacked import for_inference


class Teacher:
    """Either `other`, which sees what the student saw, or the phase's starting weights with the task's hints."""

    def __init__(self, settings: Settings, env: Env, policy: Policy, other: Pretrained | None = None) -> None:
        self._env, self._policy, self._other = env, policy, other and _OtherModel(other, settings, policy)
        self._sampling = Sampling(settings.grpo.temperature, 0)  # Both models' probabilities are at one temperature.
        self._rows = settings.parallel.sample_batch * settings.grpo.replies
        self.env: Any = env if other else Hinted(env)  # The task as the teacher sees it.

    @contextlib.contextmanager
    def serving(self, reference: Weights, most_rows: int) -> Iterator[JaxModel]:
        """Every host must take part."""
        with self._other.serving(most_rows) if self._other else self._policy.serving(reference, most_rows):
            yield self._other.model if self._other else self._policy.model

    def score(self, reference: Weights, groups: Mapping[int, Group]) -> dict[int, Group]:
        """The same groups, with `teacher_logp` in each sampled turn. A prompt is read once, as is a repeated reply."""
        requests: dict[Hashable, Request] = {}
        replies: dict[Hashable, dict[Tokens, None]] = {}
        for place, group in groups.items():
            hint = Hint() if self._other else hint_for(self._env, group.example)
            for outcome in group.outcomes:
                for number, turn in enumerate(outcome.turns):
                    if turn.reply.prompt:
                        asked = with_tokens(turn.call, outcome.turns[:number])
                        prompt, images = with_hint(group.example, asked, turn.images, hint.text, hint.images)
                        requests[_key(place, turn)] = Request(prompt, images, 1, sampling=self._sampling)
                        replies.setdefault(_key(place, turn), {})[turn.reply.tokens] = None
        with self.serving(reference, self._rows) as model:
            scores = model.score_tokens(list(requests.values()), [list(own) for own in replies.values()])
        logp = {key: dict(zip(replies[key], own, strict=True)) for key, own in zip(replies, scores, strict=True)}

        def scored(place: int, turn: Turn) -> Turn:
            own = logp[_key(place, turn)][turn.reply.tokens] if turn.reply.prompt else ()
            return dataclasses.replace(turn, teacher_logp=own, images=())

        def with_scores(place: int, group: Group) -> Group:
            turns = [tuple(map(functools.partial(scored, place), outcome.turns)) for outcome in group.outcomes]
            outcomes = [dataclasses.replace(one, turns=own) for one, own in zip(group.outcomes, turns, strict=True)]
            return dataclasses.replace(group, outcomes=outcomes)

        return {place: with_scores(place, group) for place, group in groups.items()}


def room_for_teacher(config: ModelConfig, budget: Budget) -> tuple[int, int]:
    """Over how many devices another model lies while it scores, and the bytes that each of them then holds."""
    config = dataclasses.replace(config, compute=budget.memory.config.compute)
    state = budget.state - budget.gradients
    shards = choose_shards(config, budget.host_devices, budget.limit and budget.limit - state)
    held = state + Memory(sharded(config, shards)).weights
    require(
        not budget.limit or held < USABLE * budget.limit,
        f"With objective.teacher, the weights take {held / 1e9:.1f} GB of each device, which is too much. Choose a "
        "smaller teacher, or set model.lora_rank.",
    )
    return shards, held


def _key(place: int, turn: Turn) -> Sequence[Hashable]:
    """Equal for the turns of a group that have one prompt."""
    assert turn.reply.prompt is not None
    return place, turn.reply.prompt.tokens.tobytes(), turn.reply.prompt.tile_keys


class _OtherModel:
    """Its weights wait in the host's memory, so that they take no room from sampling or from the update."""

    def __init__(self, pretrained: Pretrained, settings: Settings, policy: Policy) -> None:
        config = pretrained.config
        shards, held = room_for_teacher(config, policy.budget)
        self._placement = Replicas(policy.placement.own_devices, shards)
        self._dtype = config.compute.dtype
        self._weights = pretrained.weights(lambda _, weight: np.asarray(weight, self._dtype))
        limits: Any = {"max_tokens": settings.grpo.max_reply_tokens, "held_bytes": held}
        self.model = JaxModel(config, {}, pretrained.processor, self._placement, **limits)

    @contextlib.contextmanager
    def serving(self, most_rows: int) -> Iterator[None]:
        def placed(name: str) -> Any:
            return self._placement.put({name: for_inference(name, self._weights[name], self._dtype)})[name]

        self.model.replace_weights({name: placed(name) for name in self._weights})
        self.model.limit_rows(most_rows)
        try:
            yield
        finally:
            self.model.replace_weights({})
