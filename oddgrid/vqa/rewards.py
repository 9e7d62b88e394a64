"""A run's reward: a weighted sum of shipped functions and the user's own."""

import collections
import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oddgrid.envs import Example
from oddgrid.envs.reward_functions import RewardRecord, reply_text
from oddgrid.envs.weighted_sum import WeightedSum
from oddgrid.io import registry, sources, terminal
from oddgrid.io.errors import require
from oddgrid.io.paths import digest
from oddgrid.rollout import Outcome
from oddgrid.rollout.workers import Workers
from oddgrid.vqa.answer_forms import AnswerForms, accepted_answers, has_alternatives
from oddgrid.vqa.records import Record
from oddgrid.vqa.shipped import SHIPPED, as_text, tagged_format

AUTO = "auto"

_GRADING = (AUTO, *(name for name in SHIPPED if name != "format"))  # Those that compare a reply with the answer.


class Rewards:
    """A weighted sum of functions, named as in "choice,0.1*format" or "my_rewards.py:accuracy"."""

    def __init__(self, names: str = AUTO) -> None:
        shipped = {name: functools.partial(self._grades, name) for name in _GRADING}
        self.sum = WeightedSum(names, {**shipped, "format": _format}, _reward_record)
        graders = [term.name for term in self.sum.terms if not term.function and term.name in _GRADING]
        self._needs_answers = bool(graders)
        self._grader = next((name for name in graders if name != AUTO), AUTO)  # It gives the accuracy.
        self._forms: AnswerForms | None = None
        self.chosen: dict[str, int] = {}  # For how many answers `auto` has taken each shipped reward.

    def fingerprint(self) -> str:
        """Changes when a file that defines one of the user's functions does."""
        return registry.source_digest(term.function for term in self.sum.terms if term.function)

    def contents(self, records: Sequence[Record]) -> dict[str, str]:
        """Digests of the user's code, with all that it imports, and of the columns, any of which it may read."""
        if not (places := self.sum.places):
            return {}
        names = sorted({name for record in records for name in record.fields if name != record.image_column})
        columns = {f"column {name}": digest([repr(record.fields.get(name)) for record in records]) for name in names}
        return sources.digests(*places) | columns

    def check(self, records: Sequence[Record]) -> None:
        """Takes in the whole dataset. Refuses a function that fails, or an answer that no reply can match."""
        first, self._forms = records[0], AnswerForms.of(records)
        require(
            first.answer is not None or not self._needs_answers,
            f"{first.place}: no column holds the answer; there are {', '.join(first.fields)}. Name "
            "one with task.columns.answer or --answer_column, or give a reward of your own that needs none.",
        )
        answered = [record for record in records if record.answer is not None]
        if answered and self._grader == AUTO:
            self._say_choice(answered, self._forms)
        for record in {(one.question, one.target): one for one in answered}.values() if self._needs_answers else ():
            require(
                self._grade(self._grader, record, self.right_reply(record)) > 0.99,
                f"{record.place}: the reward {self._grader} cannot read the answer {record.target[:60]!r}, so "
                "no reply could earn it.",
            )
        self.parts(first.example(), [Outcome(first.id, self.right_reply(first))])

    @property
    def compares_boxes(self) -> bool:
        return self._grader == "iou" or "iou" in self.chosen

    def right_reply(self, record: Record) -> str:
        """The answer as a model would write it. Of several that are accepted, the commonest."""
        name = self._grader if self._needs_answers else "exact"
        return "" if record.answer is None else as_text(self._accepted(name, record)[0])

    def parts(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        """Each outcome's named parts, before weighting. Where the reward is not their sum, `overall` gives it."""
        return self.sum.start(example, outcomes, Workers()).combine()

    def accuracy(self, example: Example, outcome: Outcome) -> float | None:
        """By the first shipped reward that was named, or else by `auto`. None where the data has no answers."""
        if example.answer.answer is None:
            return None
        return self._grade(self._grader, example.answer, reply_text(outcome))

    def _grades(self, name: str, example: Example, outcomes: Sequence[Outcome]) -> list[float]:
        return [self._grade(name, example.answer, reply_text(outcome)) for outcome in outcomes]

    def _grade(self, name: str, record: Record, reply: str) -> float:
        def against(answer: Any) -> float:
            chosen = self._forms_for(record).reward_for(answer, record.question) if name == AUTO else name
            return SHIPPED[chosen](reply, {"question": record.question, "answer": answer})

        return max(map(against, self._accepted(name, record)))

    def _accepted(self, name: str, record: Record) -> list[Any]:
        """Under `exact`, a list of texts is one answer, unless the dataset's lists are plainly of alternatives."""
        is_one = name == "exact" and not self._forms_for(record).has_alternatives
        return [record.answer] if is_one else accepted_answers(record)

    def _forms_for(self, record: Record) -> AnswerForms:
        return self._forms or AnswerForms.of([record])

    def _say_choice(self, records: Sequence[Record], forms: AnswerForms) -> None:
        if self._needs_answers:
            forms.require_certain()
        accepted = [(accepted_answers(record), record) for record in records]
        self.chosen = dict(collections.Counter(forms.reward_for(own[0], one.question) for own, one in accepted))
        listed = ", ".join(f"{name} for {count:,}" for name, count in self.chosen.items())
        lists = " Any member of a list of texts is accepted." * any(map(has_alternatives, records))
        use = "The reward" if self._needs_answers else "For the accuracy,"
        terminal.say(f"{use} auto chose {listed} of the {len(records):,} answers.{lists}")


def _format(example: Example, outcomes: Sequence[Outcome]) -> list[float]:
    """A thinking model's template has written the opening tag."""
    opened = ("".join(turn.reply.prefill for turn in one.turns[-1:]) + reply_text(one) for one in outcomes)
    return [tagged_format(text, {}) for text in opened]


def _reward_record(example: Example) -> RewardRecord:
    """With every column, and embedded images decoded. Paths stay paths."""
    record: Record = example.answer
    fields, stored = copy.deepcopy(record.fields), record.fields.get(record.image_column)
    if stored and example.images and not isinstance(stored[0] if isinstance(stored, list) else stored, str):
        images = [load() for load in example.images]
        fields[record.image_column] = images if isinstance(stored, list) else images[0]
    return RewardRecord(record.place, record.messages, record.question, record.answer, fields)
