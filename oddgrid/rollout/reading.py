"""Finds the answer in a reply that also holds reasoning, markup or prose."""

import itertools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

from oddgrid.rollout.models import Reply

LEAST_MASS = 0.01  # If the choices together are less likely than this to open the reply, its text decides.

_THINK = r"(?:seed:)?think(?:ing)?|thought|reasoning"
_THOUGHT_START = re.compile(rf"<(?:{_THINK})>|◁think▷|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis", re.I)
_THOUGHT_END = re.compile(
    rf"</(?:{_THINK})>|◁/think▷|\[/THINK\]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>", re.I
)
# What opens a marked answer, and what closes it.
_MARKS = (
    (re.compile(r"<\|begin_of_box\|>"), re.compile(r"<\|end_of_box\|>")),
    (re.compile(r"\\boxed\s*+\{(?:\\(?:text|mathbf|textbf|mathrm)\{)?"), re.compile(r"\}")),
    (re.compile(r"<answer>", re.I), re.compile(r"</answer>", re.I)),
    (re.compile(r"answer(?:\s++is)?[\s*\"]*+[:=]|answer\s++is\b|答案[是为:]++", re.I), None),
)
_LEADS_TO_CHOICE = ("is", "are", "s", "be", "see", "say", "looks", "appears", "option", "choose", "so")
_DECLINES = re.compile(
    r"\b(?:no (?:idea|way|clue|answer|image|picture|information|comment)|not (?:sure|certain|clear|possible|able)|sorry"
    r"|(?:cannot|can.t|can not) (?!see any|find any|be seen)|do(?: not|n.t) know|unable|unclear|impossible)"
    r"|无法|不确定",
    re.I,
)


class CutOff(str):
    """The text of a reply that a token limit or a content filter ended. It may be all reasoning."""


def after_thinking(reply: str) -> str:
    """What follows the model's reasoning. It is empty if the reasoning was opened and never closed."""
    return _THOUGHT_START.split(_THOUGHT_END.split(reply)[-1], maxsplit=1)[0]


def marked_answer(text: str) -> str | None:
    """What the text last marks as its answer, by box tokens, `\\boxed`, an answer tag or the word "answer"."""
    for start, end in _MARKS:
        *before, rest = start.split(text)
        if before:
            return end.split(rest, maxsplit=1)[0] if end else rest
    return None


def answer_text(reply: str) -> str:
    """The part to read an answer from, with full-width characters made plain. Empty if the reply has none.

    In a reply that was cut off, reasoning cannot be told from an answer unless it ended, so nothing else is trusted.
    """
    if isinstance(reply, CutOff) and not _THOUGHT_END.search(reply):
        return ""
    text = unicodedata.normalize("NFKC", after_thinking(reply))
    marked = marked_answer(text)
    return (text if marked is None else marked).strip()


def declines(text: str) -> bool:
    """Whether the model says that it cannot tell."""
    return bool(_DECLINES.search(text))


def choice_weights(first_token: Mapping[str, float], choices: Sequence[str], text: str = "") -> list[float]:
    """The probability that the reply opens with each choice.

    A token that is only the start of a word counts for the word that `text` went on to, or else for the only choice
    that starts so.
    """
    weights, opening = dict.fromkeys((choice.lower() for choice in choices), 0.0), re.match(r"\W*(\w*)", text.lower())
    said = opening[1] if opening else ""
    for token, logp in first_token.items():
        if start := token.strip().lower():
            meant = [said] if said.startswith(start) and start not in weights else list(weights)
            fitting = [start] if start in weights else [word for word in meant if word.startswith(start)]
            if len(fitting) == 1 and fitting[0] in weights:
                weights[fitting[0]] += math.exp(logp)
    return [weights[choice.lower()] for choice in choices]


def choice_probabilities(reply: Reply, choices: Sequence[str]) -> tuple[float, ...]:
    """They add up to 1. There are none if neither the likeliest tokens nor the text name a choice."""
    reasons = after_thinking(reply.text) != reply.text
    weights = choice_weights({} if reasons else reply.first_token, choices, reply.text)
    if sum(weights) < LEAST_MASS:
        named = _named_choice(reply, [choice.lower() for choice in choices])
        weights = [float(choice.lower() == named) for choice in choices]
    return tuple(round(weight / sum(weights), 4) for weight in weights) if any(weights) else ()


def _named_choice(reply: Reply, choices: Sequence[str]) -> str | None:
    """The choice that the answer opens with, or else the only one that it names and puts forward."""
    whole = answer_text(CutOff(reply.text) if reply.is_cut_off else reply.text)
    text = whole or after_thinking(reply.text)
    if declines(text):
        return None
    words = re.findall(r"\w+", re.sub(r"\b[Aa] (?!is\b)(?=[a-z])", "", text).lower())  # The article is not option A.
    if words and words[0] in choices:
        return words[0]
    named = set(words).intersection(choices)
    is_stated = any(before in _LEADS_TO_CHOICE and word in named for before, word in itertools.pairwise(words))
    return named.pop() if whole and is_stated and len(named) == 1 else None
