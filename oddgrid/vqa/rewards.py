"""A run's reward: a weighted sum of shipped functions and the user's own."""

import collections
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oddgrid.io import registry, sources, terminal
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.paths import digest
from oddgrid.rollout import Outcome
from oddgrid.train import Example
from oddgrid.train.env import OVERALL, split_reward
from oddgrid.vqa.answer_forms import AnswerForms, accepted_answers, has_alternatives
from oddgrid.vqa.records import Record
from oddgrid.vqa.reward_functions import call_reward, reply_text
from oddgrid.vqa.shipped import SHIPPED, as_text, tagged_format

AUTO = "auto"

_GRADING = (AUTO, *(name for name in SHIPPED if name != "format"))  # Those that compare a reply with the answer.


class _Term(NamedTuple):
    name: str
    weight: float
    function: Callable[..., Any] | None = None  # None for a shipped one.
    place: str = ""  # As in "rewards.py:right".


class Rewards:
    """A weighted sum of functions, named as in "choice,0.1*format" or "my_rewards.py:accuracy"."""

    def __init__(self, names: str = AUTO) -> None:
        self._terms = [_term(text.strip()) for text in names.split(",") if text.strip()]
        require(self._terms, f"Name a reward: {', '.join([AUTO, *SHIPPED])} or MODULE:FUNCTION.")
        graders = [term.name for term in self._terms if not term.function and term.name in _GRADING]
        self._needs_answers = bool(graders)
        self._grader = next((name for name in graders if name != AUTO), AUTO)  # It gives the accuracy.
        self._forms: AnswerForms | None = None
        self.chosen: dict[str, int] = {}  # For how many answers `auto` has taken each shipped reward.

    def fingerprint(self) -> str:
        """Changes when a file that defines one of the user's functions does."""
        return registry.source_digest(term.function for term in self._terms if term.function)

    def contents(self, records: Sequence[Record]) -> dict[str, str]:
        """Digests of the user's code, with all that it imports, and of the columns, any of which it may read."""
        if not (places := [term.place for term in self._terms if term.function]):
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

    def right_reply(self, record: Record) -> str:
        """The answer as a model would write it. Of several that are accepted, the commonest."""
        name = self._grader if self._needs_answers else "exact"
        return "" if record.answer is None else as_text(self._accepted(name, record)[0])

    def parts(self, example: Example, outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
        """Each outcome's named parts, before weighting. Where the reward is not their sum, `overall` gives it.

        A part that a reply lacks, or that is None, is 0.
        """
        parts: dict[str, np.ndarray] = {}
        overall, is_sum = np.zeros(len(outcomes)), True
        for term in self._terms:
            own = _columns(term.name, self._results(term, example, outcomes), example.answer.place)
            is_sum = is_sum and term.weight == 1 and OVERALL not in own
            total, named = split_reward(own)
            overall += term.weight * total
            for name, part in (named or {term.name: total}).items():
                while name in parts:
                    name = f"{term.name}_{name}"
                parts[name] = part
        return parts if is_sum else {OVERALL: overall} | parts

    def accuracy(self, example: Example, outcome: Outcome) -> float:
        """By the first shipped reward that was named, or else by `auto`.

        Where the data has no answers, it is the reward, kept within 0 and 1.
        """
        if example.answer.answer is None:
            return float(np.clip(split_reward(self.parts(example, [outcome]))[0], 0, 1).item())
        return self._grade(self._grader, example.answer, reply_text(outcome))

    def _results(self, term: _Term, example: Example, outcomes: Sequence[Outcome]) -> list[Any]:
        if term.function:
            return call_reward(term.name, term.function, example, outcomes)
        if term.name == "format":  # A thinking model's template has written the opening tag.
            opened = ("".join(turn.reply.prefill for turn in one.turns[-1:]) + reply_text(one) for one in outcomes)
            return [tagged_format(text, {}) for text in opened]
        return [self._grade(term.name, example.answer, reply_text(outcome)) for outcome in outcomes]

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


def _term(text: str) -> _Term:
    weight, _, name = (part.strip() for part in text.rpartition("*"))
    try:
        factor = float(weight or 1)
    except ValueError:
        raise UserError(f"In the reward {text!r}, expected a number before the *.") from None
    if name.lower() in (AUTO, *SHIPPED):
        return _Term(name.lower(), factor)
    if ":" not in name:
        raise unknown("reward", name, [AUTO, *SHIPPED, "MODULE:FUNCTION"])
    function = registry.load("reward", name)
    require(callable(function), f"The reward {name!r} is not a function.")
    return _Term(name.rpartition(":")[2], factor, function, name)


def _columns(reward: str, results: Sequence[Any], place: str) -> dict[str, np.ndarray]:
    """One function's results, by part. Beside `overall`, what is no number is left out, as verl's `pred` is."""
    columns: dict[str, np.ndarray] = {}
    for index, result in enumerate(results):
        named = result if isinstance(result, Mapping) else {reward: result}
        for name, value in named.items():
            value = value.item() if getattr(value, "size", None) == 1 or hasattr(value, "detach") else value
            if value is None or (isinstance(value, numbers.Real) and math.isfinite(value)):
                columns.setdefault(str(name), np.zeros(len(results)))[index] = value or 0
            elif OVERALL not in named or name == OVERALL:
                raise UserError(f"The reward {reward} gave {value!r:.60} for {place}, not a number.")
    if OVERALL in columns and reward in columns:  # It gave bare numbers for some replies, as verl's functions may.
        columns[OVERALL] += columns.pop(reward) * [not isinstance(result, Mapping) for result in results]
    return columns or {reward: np.zeros(len(results))}
