"""Finds the part of a reply that holds its answer."""

import re
import unicodedata

LONGEST_PROSE = 20_000  # Characters, beyond which a reply is a runaway and not an answer.


def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)  # So that a digit between Chinese characters is a word.


_THINK = r"(?:seed:)?think(?:ing)?|thought|reasoning"
_THOUGHT_START = pattern(rf"<(?:{_THINK})>|◁think▷|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis")
_THOUGHT_END = pattern(rf"</(?:{_THINK})>|◁/think▷|\[/THINK\]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>")
# What opens a marked answer, and what closes it.
_MARKS = (
    (pattern(r"<\|begin_of_box\|>"), pattern(r"<\|end_of_box\|>")),
    (pattern(r"\\boxed\s*+\{(?:\\(?:text|mathbf|textbf|mathrm)\{)?"), pattern(r"\}")),
    (pattern(r"<answer>"), pattern(r"</answer>")),
    (pattern(r"answer(?:\s++is)?[\s*\"]*+[:=]|(?<!this )answer\s++is\b|答案[是为:]++"), None),
)
_DECLINES = pattern(
    r"\b(?:no (?:idea|way|clue|answer|image|picture|information|comment)|not (?:sure|certain|clear|possible|able)|sorry"
    r"|(?:cannot|can.t|can not) (?!see any|find any|be seen)|do(?: not|n.t) know|unable|unclear|impossible"
    r"|(?:this|low) resolution|image (?:was )?not found)|无法|不确定|办法"
)
_NOTHING = pattern(
    r"^(?:none|null|nothing)\b|^no\W*$|^no,? (?:[a-z-]+ ){0,3}[a-z-]+(?:\.|$| (?:are|is|can|were|in|visible|found)\b)"
    r"|\b(?:there (?:are|is|appears? to be)|I (?:can )?see|shows|contains) (?:no|none)\b|没有"
    r"|\b(?:do(?:es)? not|don.t|doesn.t|cannot|can.t) (?:see|find|show|contain) any\b|\bnot (?:found|visible|present)\b"
)
_SOMETHING = pattern(r"\b(?:but|however|except|several|some|many|a few)\b|[^没]有")


class CutOff(str):
    """The text of a reply that a token limit or a content filter ended. It may be all reasoning."""


def after_thinking(reply: str) -> str:
    """What follows the model's reasoning. It is empty if the reasoning was opened and never closed."""
    return _THOUGHT_START.split(_THOUGHT_END.split(reply)[-1], maxsplit=1)[0]


def answer_text(reply: str) -> str:
    """What the reply last marks as its answer, or else all that follows its reasoning. Empty if there is nothing."""
    return (marked_answers(reply) or [_readable(reply)])[-1].strip()


def marked_answers(reply: str) -> list[str]:
    """What stands between box tokens, in `\\boxed` or an answer tag, or else after the last "answer:"."""
    text = _readable(reply)
    for start, end in _MARKS:
        if pieces := start.split(text)[1:]:
            return [end.split(piece, maxsplit=1)[0] for piece in pieces] if end else pieces[-1:]
    return []


def _readable(reply: str) -> str:
    """With full-width characters made plain. In a cut-off reply, only reasoning that ended can be told apart."""
    if isinstance(reply, CutOff) and not _THOUGHT_END.search(reply):
        return ""
    return unicodedata.normalize("NFKC", after_thinking(reply))


def declines(text: str) -> bool:
    """Whether the model says that it cannot tell."""
    return bool(_DECLINES.search(text))


def denies(text: str) -> bool:
    """Whether the model says that there is no such thing, and does not qualify that."""
    return bool(_NOTHING.search(text.strip("`* \n"))) and not (declines(text) or _SOMETHING.search(text))
