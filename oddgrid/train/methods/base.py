"""What the training step asks of a method, and what it hands to one."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from jax.typing import ArrayLike
from jaxtyping import Array, Float

from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.rollout import Call, Episode, Outcome
from oddgrid.train.batching import Group, TrainingBatch
from oddgrid.train.env import Env
from oddgrid.train.settings import Settings
from oddgrid.train.task import Example
from oddgrid.vlm import Processor
from oddgrid.vlm.trees import Tokens

# Each metric's total and weight, which are divided only once every micro-batch and device has added its own.
Sums = dict[str, tuple[ArrayLike, ArrayLike]]


class Slot(NamedTuple):
    """One prompt of a step."""

    place: int  # In the step's batch. It seeds the replies, whatever the hosts and devices.
    example: Example


@dataclass(frozen=True)
class StepContext:
    step: int
    run_episodes: Callable[[Sequence[Episode]], list[Outcome]]  # On the current weights.
    substitute: Callable[[int, int], Example]  # For a place and an attempt, another example of the step's stage.


@dataclass(frozen=True)
class Rollout:
    """The training data and the metrics that were collected for one prompt of a step."""

    groups: Sequence[Group]  # One for each token tree. Conversations that open alike share one.
    metrics: dict[str, float | None] = field(default_factory=dict)  # Each is averaged over the slots that have it.
    samples: Sequence[Json] = ()
    log: Json | None = None  # The whole group, for rollouts.jsonl.
    skipped: float = 0.0  # What replies left out of `groups` (they have no gradient) add to the loss's denominator.


class Scores(NamedTuple):
    logp: Float[Array, "prompts replies tokens"]
    entropy: Float[Array, "prompts replies tokens"]
    reference_logp: Float[Array, "prompts replies tokens"]  # The policy's own, held constant, if there is no KL term.


class Method(abc.ABC):
    samples: ClassVar[bool] = False
    may_split: ClassVar[bool] = True  # Whether the loss is a sum over replies, so that a group can be taken in parts.
    metrics: ClassVar[tuple[str, ...]]  # The keys of what `loss` gives. The gradient is that of "loss".

    def __init__(self, settings: Settings, env: Env, processor: Processor) -> None:
        self.settings, self.env, self.processor = settings, env, processor

    @property
    def temperature(self) -> float:
        return self.settings.grpo.temperature

    @property
    def has_reference(self) -> bool:
        return self.settings.objective.kl_weight > 0

    def check(self, examples: Sequence[Example]) -> None:  # noqa: B027
        """Refuses examples that it could not train on, before the long work begins."""

    @abc.abstractmethod
    def collect(self, slots: Sequence[Slot], context: StepContext) -> list[Rollout]:
        """On the host: a rollout for each of this host's slots."""

    @abc.abstractmethod
    def loss(self, scores: Scores, batch: TrainingBatch, on_policy: Array) -> Sums:
        """Under `jit`. `on_policy` says that the weights are still those that `collect` ran on."""

    def _only_call(self, episode: Episode, calls: Sequence[Call] | str) -> Call:
        if isinstance(calls, str) or len(calls) != 1:
            raise UserError(
                f"For SFT or the exact method, the episode of example {episode.id!r} must open with one call, and "
                "make exactly one call for each reply that is trained on."
            )
        return calls[0]

    def _tokens(self, reply: str, what: str, example: Example) -> Tokens:
        tokens, limit = self.processor.encode_reply(reply), self.settings.grpo.max_reply_tokens
        require(
            len(tokens) <= limit,
            f"{what} of example {example.id!r} has {len(tokens)} tokens, more than grpo.max_reply_tokens ({limit}).",
        )
        return tuple(tokens.tolist())
