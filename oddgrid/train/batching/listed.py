"""Groups whose replies the task lists, for the algorithms that sample nothing."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oddgrid.envs import Env, Example, Group, grade
from oddgrid.envs.playing import open_episodes, own_metrics
from oddgrid.io.errors import UserError, require
from oddgrid.rollout import Call, Episode, Outcome, Reply, ToolCall, Turn
from oddgrid.rollout.coordinates import fitted
from oddgrid.rollout.episodes import with_tokens
from oddgrid.train.algorithms import Algorithm
from oddgrid.train.settings import Settings
from oddgrid.vlm import Processor, Prompt
from oddgrid.vlm.messages import IMAGE, Conversation, as_messages
from oddgrid.vlm.trees import Tokens

_MOST_EPISODES = 1024


@dataclass(frozen=True)
class ListedReplies:
    """Steps each episode as if the model had given the listed replies."""

    algorithm: Algorithm
    env: Env
    processor: Processor
    settings: Settings
    turns: int = 0  # If not 0, an episode is left after this many replies.

    def check(self, examples: Sequence[Example]) -> None:
        """Refuses replies that could not be trained on, before the long work begins."""
        listing = self.algorithm.replies
        distinct = {tuple(map(tuple, listing(self.env, one))): one for one in examples} if listing else {}
        for example in distinct.values():
            self._scripts(example)
        for example in examples if self._is_supervised else ():
            messages = as_messages(example.prompt, len(example.images)) if example.taught_messages else ()
            for place in example.taught_messages:
                self._tokens(messages[place].text, example)

    def group(self, example: Example) -> Group:
        scripts, workers, prompts = self._scripts(example), self.settings.parallel.workers, dict[object, Prompt]()
        with contextlib.ExitStack() as opened:
            episodes = open_episodes(self.env, example, len(scripts), opened, workers)
            outcomes = [self._follow(one, own, example, prompts) for one, own in zip(episodes, scripts, strict=True)]
            ended = [outcome for outcome in outcomes if outcome.response is not None]
            if self._is_supervised:
                ones = np.ones(len(outcomes))
                metrics = own_metrics(self.env, example, outcomes if self.turns else ended)
                return Group(example, outcomes, ones, ones, metrics=metrics)
            require(
                len(ended) == len(outcomes),
                f"The episode of example {example.id!r} goes on after its listed replies, so they cannot be graded.",
            )
            return grade(self.env, example, outcomes, workers)

    def advantages(self, group: Group) -> np.ndarray:
        """Of each group by itself, since they differ in size."""
        function = self.algorithm.advantages
        return np.asarray(function(group.rewards[None]))[0] if function else np.ones(len(group.outcomes))

    @property
    def _is_supervised(self) -> bool:
        return self.algorithm.advantages is None

    def _scripts(self, example: Example) -> list[Sequence[str]]:
        """Each episode's replies. Only one of those with the same tokens stays, or it would count twice."""
        assert self.algorithm.replies is not None
        listed = [script[: self.turns or None] for script in self.algorithm.replies(self.env, example)]
        distinct = {tuple(self._tokens(reply, example) for reply in script): script for script in listed}
        require(
            0 < len(distinct) <= _MOST_EPISODES,
            f"Example {example.id!r} has {len(distinct)} legal replies, and the method takes 1 to {_MOST_EPISODES}.",
        )
        return list(distinct.values())

    def _follow(
        self, episode: Episode, script: Sequence[str], example: Example, prompts: dict[object, Prompt]
    ) -> Outcome:
        """Its response is None if the episode would go on. `prompts` keeps those that have been encoded."""

        def turn(call: Call, prompt: Conversation, views: Sequence[object], text: str) -> Turn:
            if (key := (prompt, tuple(views))) not in prompts:
                images = list(map(episode.draw, views))
                if episode.coordinates and self.processor.boxes_in_pixels:
                    images = [fitted(image, episode.coordinates, self.processor.input_pixels) for image in images]
                prompts[key] = self.processor.encode(prompt, images)
            tokens = self._tokens(text, example)
            reply = Reply(text, reply_tokens=len(tokens), tokens=tokens, finish_reason="stop", prompt=prompts[key])
            return Turn(call, reply, 0.0)

        earlier, turns = list[Turn](), list[Turn]()
        state, wanted = self._step(episode, episode.state, ())
        for text in script:
            if isinstance(wanted, str) or len(wanted) != 1 or not isinstance(call := wanted[0], Call):
                raise UserError(
                    f"For SFT or the exact method, the episode of example {episode.id!r} must open with one call, and "
                    "make exactly one call for each reply that is trained on."
                )
            for place in example.taught_messages if self._is_supervised and not turns else ():
                *before, reply = as_messages(call.prompt, len(call.views))[: place + 1]
                shown = call.views[: sum(message.parts.count(IMAGE) for message in before)]
                earlier.append(turn(call, tuple(before), shown, reply.text))
            turns.append(turn(call, with_tokens(call, turns), call.views, text))
            state, wanted = self._step(episode, state, (text,))
        return Outcome(episode.id, wanted if isinstance(wanted, str) else None, (*earlier, *turns), state=state)

    def _step(
        self, episode: Episode, state: object, told: tuple[object, ...]
    ) -> tuple[object, Sequence[Call | ToolCall] | str]:
        """Goes on to the next calls to the model, through any calls to tools."""
        state, wanted = episode.step(state, told)
        if not (tools := [call for call in wanted if isinstance(call, ToolCall)]) or len(tools) < len(wanted):
            return state, wanted
        work = (functools.partial(tool.function, *tool.arguments) for tool in tools)
        return self._step(episode, state, tuple(self.settings.parallel.workers.call("A tool", one) for one in work))

    def _tokens(self, reply: str, example: Example) -> Tokens:
        tokens, limit = self.processor.encode_reply(reply), self.settings.grpo.max_reply_tokens
        what = "The target" if self._is_supervised else "A legal reply"
        require(
            len(tokens) <= limit,
            f"{what} of example {example.id!r} has {len(tokens)} tokens, more than grpo.max_reply_tokens ({limit}).",
        )
        return tuple(tokens.tolist())
