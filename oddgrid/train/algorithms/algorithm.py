"""An algorithm is a record of small functions. The shipped methods are values of it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oddgrid.envs import Env, Example
from oddgrid.rollout import Outcome
from oddgrid.train.algorithms import exact, losses
from oddgrid.train.algorithms.advantages import centred_rewards, group_advantages, plain_rewards


def every_group(rewards: np.ndarray) -> bool:
    return True


def varied_groups(rewards: np.ndarray) -> bool:
    """DAPO's dynamic sampling."""
    return bool(np.ptp(rewards))


def no_episode(outcome: Outcome) -> bool:
    return False


def cut_off(outcome: Outcome) -> bool:
    """DAPO's overlong filtering."""
    return any(turn.reply.finish_reason == "length" for turn in outcome.turns)


def demonstration(env: Env, example: Example) -> list[Sequence[str]]:
    return [env.demonstration(example) if hasattr(env, "demonstration") else [example.target]]


@dataclass(frozen=True)
class Algorithm:
    """Its defaults are GRPO. A keyword-only parameter of any of its functions is a config key, `objective.NAME`."""

    title: str = "RL"
    # From rewards to advantages, both [prompts, replies]. With None nothing is graded, and every advantage is 1.
    advantages: Callable[..., Any] | None = group_advantages
    # From a group's rewards, whether to train on it. If not, another example is tried in its place.
    keep: Callable[..., bool] = every_group
    # From an outcome, whether to leave it out of the loss. Its reward still counts in the others' advantages.
    mask: Callable[..., bool] = no_episode
    # From `Scores` to each token's loss, under jit. Or to a dict of such arrays: "loss", and others that are logged.
    loss: Callable[..., Any] = losses.clipped_loss
    # From the replies' lengths and their limit, to the weight of each one's tokens and its share of the divisor.
    normaliser: Callable[..., tuple[Any, Any]] = losses.per_token
    # From the `Env` and an example, to the replies of each episode to train on. With None they are sampled.
    replies: Callable[..., list[Sequence[str]]] | None = None
    # From `Scores` to `Sums`, in place of `loss`, `normaliser`, the KL term and the entropy bonus. Groups stay whole.
    group_loss: Callable[..., losses.Sums] | None = None
    has_kl: bool = True  # If not, `objective.kl_weight` is 0.
    has_teacher: bool = False  # If so, a frozen model scores the sampled tokens, as `Scores.teacher_logp`.

    @property
    def samples(self) -> bool:
        return self.replies is None


GRPO = Algorithm("GRPO")
GSPO = Algorithm("GSPO", loss=losses.sequence_loss, normaliser=losses.per_reply)
DR_GRPO = Algorithm("Dr. GRPO", advantages=centred_rewards, normaliser=losses.per_limit)
DAPO = Algorithm(
    "DAPO", keep=varied_groups, mask=cut_off, loss=functools.partial(losses.clipped_loss, clip_high=1.28), has_kl=False
)
EXACT = Algorithm("exact RL", replies=exact.legal_replies, advantages=plain_rewards, group_loss=exact.expected_reward)
SFT = Algorithm("SFT", replies=demonstration, advantages=None, loss=losses.likelihood_loss, has_kl=False)
DISTILL = Algorithm("distillation", loss=losses.distillation_loss, has_kl=False, has_teacher=True)

ALGORITHMS = {
    "grpo": GRPO,
    "gspo": GSPO,
    "dapo": DAPO,
    "dr_grpo": DR_GRPO,
    "exact": EXACT,
    "sft": SFT,
    "distill": DISTILL,
}

# What a config may name in place of each function, as in `objective.keep=varied`.
PARTS: dict[str, dict[str, Callable[..., Any]]] = {
    "advantages": {"standardised": group_advantages, "centred": centred_rewards},
    "keep": {"all": every_group, "varied": varied_groups},
    "mask": {"none": no_episode, "cut_off": cut_off},
    "loss": {"clipped": losses.clipped_loss, "sequence": losses.sequence_loss},
    "normaliser": {"tokens": losses.per_token, "replies": losses.per_reply, "limit": losses.per_limit},
}
