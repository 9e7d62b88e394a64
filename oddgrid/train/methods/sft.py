"""Supervised fine-tuning: it teaches the example's target or the task's demonstration."""

from collections.abc import Sequence

from jaxtyping import Array
from PIL import Image

from oddgrid.rollout import Call, Outcome, Reply, Turn
from oddgrid.rollout.episodes import with_tokens
from oddgrid.train.batching import Branch, TrainingBatch, group_turns
from oddgrid.train.env import own_metrics
from oddgrid.train.methods.base import Method, Rollout, Scores, Slot, StepContext, Sums
from oddgrid.train.task import Example
from oddgrid.vlm import Prompt
from oddgrid.vlm.messages import IMAGE, as_messages


class Sft(Method):
    metrics = ("loss", "entropy")
    temperature = 1.0
    has_reference = False

    def check(self, examples: Sequence[Example]) -> None:
        distinct = {reply: example for example in examples for reply in self._taught(example)}
        for reply, example in distinct.items():
            self._tokens(reply, "The target", example)

    def collect(self, slots: Sequence[Slot], context: StepContext) -> list[Rollout]:
        return [self._rollout(example) for _, example in slots]

    def loss(self, scores: Scores, batch: TrainingBatch, on_policy: Array) -> Sums:
        real = batch.mask
        return {
            "loss": (-scores.logp.sum(where=real), real.sum()),
            "entropy": (scores.entropy.sum(where=real), real.sum()),
        }

    def _replies(self, example: Example) -> Sequence[str]:
        return self.env.demonstration(example) if hasattr(self.env, "demonstration") else [example.target]

    def _taught(self, example: Example) -> list[str]:
        messages = as_messages(example.prompt, len(example.images))
        return [*(messages[place].text for place in example.taught_messages), *self._replies(example)]

    def _earlier_replies(
        self, example: Example, call: Call, images: Sequence[Image.Image]
    ) -> list[tuple[Prompt, Branch]]:
        """Each with the prompt that the model would have had for it."""
        messages, taught = as_messages(call.prompt, len(images)), []
        for place in example.taught_messages:
            shown = images[: sum(message.parts.count(IMAGE) for message in messages[:place])]
            tokens = self._tokens(messages[place].text, "An earlier reply", example)
            taught.append((self.processor.encode(messages[:place], shown), Branch(tokens)))
        return taught

    def _rollout(self, example: Example) -> Rollout:
        """Steps the episode as if the model had given those replies."""
        episode, turns, taught = self.env.episode(example), list[Turn](), list[tuple[Prompt, Branch]]()
        state, wanted = episode.step(episode.state, ())
        for text in self._replies(example):
            call, tokens = self._only_call(episode, wanted), self._tokens(text, "The target", example)
            images = [episode.draw(view) for view in call.views]
            taught += [] if turns else self._earlier_replies(example, call, images)
            taught.append((self.processor.encode(with_tokens(call, turns), images), Branch(tokens)))
            turns.append(Turn(call, Reply(text, tokens=tokens), 0.0))
            state, wanted = episode.step(state, (text,))
        outcomes = [Outcome(episode.id, wanted, tuple(turns), state=state)] if isinstance(wanted, str) else []
        metrics = own_metrics(self.env, example, outcomes) if outcomes else {}
        return Rollout(group_turns(example.id, taught, self.processor.config), metrics)
