"""The expected reward over all of a prompt's legal replies: what GRPO tends to as its group grows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from oddgrid.io.errors import UserError, require
from oddgrid.rollout import Call, Episode, Outcome, Reply, Turn
from oddgrid.train.advantages import EPSILON
from oddgrid.train.batching import Branch, Group, TrainingBatch
from oddgrid.train.env import grade
from oddgrid.train.methods.base import Method, Rollout, Scores, Slot, StepContext, Sums
from oddgrid.train.task import Example
from oddgrid.vlm.trees import Tokens

MOST_REPLIES = 1024
# All other text has probability 1 minus that of the legal replies. Below this floor, that is float32 rounding error.
_LEAST_OTHER = 1e-6


class Exact(Method):
    may_split = False
    metrics = ("reward", "accuracy", "legal_share", "loss", "kl", "entropy")

    def check(self, examples: Sequence[Example]) -> None:
        for example in {tuple(self._listed(example)): example for example in examples}.values():
            self._legal_replies(example)

    def collect(self, slots: Sequence[Slot], context: StepContext) -> list[Rollout]:
        return [Rollout([self._group(example)]) for _, example in slots]

    def loss(self, scores: Scores, batch: TrainingBatch, on_policy: Array) -> Sums:
        """The expectation is over the legal replies, plus one outcome of reward 0 that stands for all other text."""
        legal, rewards = batch.lengths > 0, batch.weights
        logp, entropy, reference_logp = (per_token.sum(axis=-1, where=batch.mask) for per_token in scores)
        p, reference_p = (jnp.where(legal, jnp.exp(own), 0) for own in (logp, reference_logp))
        other, reference_other = (jnp.maximum(1 - own.sum(axis=1), _LEAST_OTHER) for own in (p, reference_p))

        mean = jnp.sum(p * rewards, axis=1)
        variance = jnp.sum(p * (rewards - mean[:, None]) ** 2, axis=1) + other * mean**2
        policy = -mean / (jnp.sqrt(jax.lax.stop_gradient(variance)) + EPSILON)
        kl = jnp.sum(p * (logp - reference_logp), axis=1) + other * jnp.log(other / reference_other)

        # Per token, as GRPO's loss is, so that the two take the same learning rate and KL weight.
        tokens, prompts = (
            jnp.sum(batch.lengths.sum(axis=1) / jnp.maximum(legal.sum(axis=1), 1)),
            legal.any(axis=1).sum(),
        )
        return {
            "reward": (mean.sum(), prompts),
            "accuracy": (jnp.sum(p * batch.accuracies), prompts),
            "legal_share": (p.sum(), prompts),
            "loss": (jnp.sum(policy + self.settings.objective.kl_weight * kl), tokens),
            "kl": (kl.sum(), tokens),
            "entropy": (jnp.sum(p * entropy), jnp.sum(p * batch.lengths)),
        }

    def _group(self, example: Example) -> Group:
        episode, replies = self.env.episode(example), self._legal_replies(example)
        call = self._only_call(episode, episode.step(episode.state, ())[1])
        prompt = self.processor.encode(call.prompt, [episode.draw(view) for view in call.views])
        grades = grade(self.env, example, [_outcome(episode, reply, tokens) for tokens, reply in replies.items()])
        branches = list(map(Branch, replies, grades.rewards.tolist(), grades.accuracies.tolist()))
        return Group(example.id, prompt, branches)

    def _listed(self, example: Example) -> Sequence[str]:
        if (listing := getattr(self.env, "legal_replies", None)) is None:
            raise UserError(
                "The exact method needs a task with a legal_replies(example) method. Set objective.name to grpo."
            )
        return listing(example)

    def _legal_replies(self, example: Example) -> dict[Tokens, str]:
        """Keyed by their tokens, since a reply counted twice could make the probabilities add up to more than 1."""
        replies = {self._tokens(reply, "A legal reply", example): reply for reply in self._listed(example)}
        require(
            0 < len(replies) <= MOST_REPLIES,
            f"Example {example.id!r} has {len(replies)} legal replies, and the exact method takes 1 to {MOST_REPLIES}.",
        )
        return replies


def _outcome(episode: Episode, reply: str, tokens: Tokens) -> Outcome:
    """What the episode would have come to, had the model given this reply."""
    state, calls = episode.step(episode.state, ())
    answer = episode.step(state, (reply,))[1]
    require(
        isinstance(answer, str),
        f"The episode of example {episode.id!r} goes on after {reply!r}, but the exact method is for single replies.",
    )
    given = Reply(reply, reply_tokens=len(tokens), tokens=tokens, finish_reason="stop")
    return Outcome(episode.id, str(answer), tuple(Turn(call, given, 0.0) for call in calls if isinstance(call, Call)))
