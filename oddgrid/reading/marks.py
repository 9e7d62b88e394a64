"""Finds the part of a reply that holds its answer."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from oddgrid.reading import cues
from oddgrid.reading.cues import pattern

Value = TypeVar("Value")

LONGEST_PROSE = 20_000  # Characters, beyond which a reply is a runaway and not an answer.
CONTEXT = 120  # The characters on each side of a value that can qualify it.

_THINK = r"(?:seed:)?think(?:ing)?|thought|reasoning"
_THOUGHT_START = pattern(rf"<(?:{_THINK})>|◁think▷|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis")
_THOUGHT_END = pattern(rf"</(?:{_THINK})>|◁/think▷|\[/THINK\]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>")
_OPENS_MARK = pattern(r"<\|begin_of_box\|>|<answer>|\\(?:boxed|fbox)\s*+\{")
_CLOSINGS = {"<|begin_of_box|>": pattern(r"<\|end_of_box\|>"), "<answer>": pattern("</answer>")}
_LABEL = r"answer(?:\s++is| \(yes/no\))?[\s*\"]*+[:=]|answer(?<!this answer)\s++is\b|答案[是为:]++"
_LABELS = pattern(rf"final\s++(?:{_LABEL})"), pattern(_LABEL)
_STYLED = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it)|mbox|operatorname)\s*+\{([^{}]*+)\}")
_DELIMITERS = re.compile(r"[$*`]|\\[()\[\]]|</?answer>")
# Only these, since NFKC would also turn 3² into 32.
_HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: " ", 0xA0: " ", 0x2019: "'"}

_JOINS_ANOTHER = pattern(rf"(?:\bor|\bminus|\bnegative|(?<=[^\s-] )-|\w\s*/)\s*$|{cues.CHANGES_NEXT}")
_GOES_ON = pattern(
    rf"\s*(?:(?:{'|'.join(cues.SCALES)})s?\b|and a half|[/^+\u00d7]|\\times|,\s*[0-9]+\W*$|(?:to|and|-) ?[0-9]+\W*$)"
    r"|(?:\s+\w+)?[\s,.;(]*(?:or|wait|actually|alternatively|(?:but )?(?:it (?:could|might|may)|maybe|perhaps))\b"
)
_COUNTS_ON = pattern(r"^[^.:\n]*,? and [0-9]|\b(?:(?:are|is) also|also see) [0-9][^.]{0,40}$")
_RECONSIDERS = pattern(r"\W*(?:but )?(?:wait|or|alternatively|on second thought)\b")

_DECLINES = pattern(
    r"\b(?:no (?:idea|way|clue|answer|image|picture|information|comment)|not (?:sure|certain|clear|possible|able)|sorry"
    r"|(?:cannot|can.t|can not) (?!see any|find any|be seen)|do(?: not|n.t) know|unable|unclear|impossible"
    r"|(?:this|low) resolution|image (?:was )?not found)|无法|不确定|办法"
)
_NOTHING = pattern(
    r"^(?:none|null|nothing)\b|^no\W*$|^no,? (?:[a-z-]+ ){0,3}[a-z-]+(?:\.|$| (?:are|is|can|were|in|visible|found)\b)"
    r"|\b(?:there (?:are|is|appears? to be)|I (?:can )?see|shows|contains) (?:no|none)\b|没有"
    r"|\b(?:do(?:es)? not|don.t|doesn.t|cannot|can.t) (?:see|find|show|contain) any\b|\bnot (?:found|visible|present)\b"
    r"|\bthere (?:are|is)(?:n.t| not) (?:an?|any)\b"
)
_SOMETHING = pattern(
    rf"\b(?:but|however|except|several|some|many|a few|no (?:other|more)|or (?:one|[0-9]))\b|[^没]有|{cues.HEDGE}"
)

UNANSWERED = "Unanswered."  # Opens the response of an agent that has found nothing to go on. The reason follows.


class CutOff(str):
    """The text of a reply that a token limit or a content filter ended. It may be all reasoning."""


class Passage(NamedTuple):
    """A part of a reply that may hold its answer."""

    text: str
    is_marked: bool = False
    is_opening: bool = False  # It is the start of a reply that was cut off, so only its first words can answer.
    tail: str = ""  # What follows the reply's last mark.


class _Mark(NamedTuple):
    start: int
    end: int
    text: str


def after_thinking(reply: str) -> str:
    """What follows the model's reasoning. It is empty if the reasoning was opened and never closed."""
    return _THOUGHT_START.split(_THOUGHT_END.split(reply)[-1], maxsplit=1)[0]


def answer_text(reply: str) -> str:
    """What the reply last marks as its answer, or else all that follows its reasoning. Empty if there is nothing."""
    return next((passage.text for passage in reversed(passages(reply)) if not passage.is_opening), "")


def read_agreed(reply: str, read: Callable[[Passage], Value | None]) -> Value | None:
    """What `read` finds in the reply's last passage, unless it finds something else in an earlier one."""
    values = [read(passage) for passage in passages(reply) if len(passage.text) <= LONGEST_PROSE]
    return values[-1] if values and all(value in (None, values[-1]) for value in values) else None


def passages(reply: str) -> list[Passage]:
    """What the reply marks as its answer, or else all that follows its reasoning.

    A mark is a pair of box tokens, `\\boxed`, an answer tag or "answer:". A reply that disowns its last has none.
    """
    text = after_thinking(reply).translate(_HALF_WIDTH)
    is_cut = isinstance(reply, CutOff) and not _THOUGHT_END.search(reply)
    if text.startswith(UNANSWERED):
        return []
    if (in_json := _json_answer(text)) is not None:
        return [Passage(in_json, is_marked=True)]
    is_counting = is_cut and _COUNTS_ON.search(text)
    text = _whole_clauses(text) if is_cut else text
    marks = list(_enclosed(text))
    marks += _labelled(text, marks[-1].end if marks else 0)
    if marks := [mark for mark in marks if mark.text.strip()]:
        *earlier, last = (Passage(_unstyled(mark.text), is_marked=True) for mark in marks)
        return [] if _is_disowned(marks[-1], text) else [*earlier, last._replace(tail=_tail(marks[-1], text))]
    return [] if is_counting else [Passage(_unstyled(text), is_opening=is_cut)]


def declines(text: str) -> bool:
    """Whether the model says that it cannot tell."""
    return bool(_DECLINES.search(text))


def denies(text: str) -> bool:
    """Whether the model says that there is no such thing, and does not qualify that."""
    qualifies = declines(text) or _SOMETHING.search(text) or cues.retracts(text)
    return bool(_NOTHING.search(text.strip("`* \n"))) and not qualifies


def _whole_clauses(text: str) -> str:
    """Without the clause that was cut. Its last word may be the start of another, as 3 is of 35."""
    if _RECONSIDERS.match(cues.SENTENCE_END.split(text)[-1]):
        return ""
    ends = [end.end() for end in cues.CLAUSE_END.finditer(text) if end.end() < len(text) and end[0] not in ",("]
    ends += [joint.start() for joint in re.finditer(r", (?=[A-Za-z])| and (?:they|it) |(?<=^Yes) there ", text)]
    whole = text[: max([0, *ends, *(mark.end for mark in _enclosed(text, must_close=True))])]
    return re.sub(r"(?<=\n)[0-9]+[.)]$", "", whole) if text[len(whole) :].strip() else whole


def _json_answer(text: str) -> str | None:
    with contextlib.suppress(ValueError, RecursionError):
        stored = json.loads(text.strip().strip("`").removeprefix("json"))
        if isinstance(stored, dict) and (answer := stored.get("answer", stored.get("final_answer"))) is not None:
            return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    return None


def _enclosed(text: str, *, must_close: bool = False, depth: int = 0) -> Iterator[_Mark]:
    """Of marks within marks, the innermost."""
    position = 0
    while opening := _OPENS_MARK.search(text, position):
        if tag := _CLOSINGS.get(opening[0].lower()):
            closing = tag.search(text, opening.end())
        else:
            closing = _closing_brace(text, opening.end())
        if must_close and not closing:
            return
        stop, position = closing.span() if closing else (len(text), len(text))
        inside, offset = text[opening.end() : stop], opening.end()
        inner = _enclosed(inside, depth=depth + 1) if depth < 2 else ()
        yield from [_Mark(offset + one.start, offset + one.end, one.text) for one in inner] or [
            _Mark(opening.start(), position, inside)
        ]


def _closing_brace(text: str, start: int) -> re.Match[str] | None:
    depth = 1
    for brace in re.compile(r"\\[{}]|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace
    return None


def _labelled(text: str, start: int) -> list[_Mark]:
    """Each runs to the next label. A final answer outranks the others."""
    labels = next(filter(None, (list(label.finditer(text, start)) for label in _LABELS)), [])
    ends = [label.start() for label in labels[1:]] + [len(text)]
    return [_Mark(label.start(), end, text[label.end() : end]) for label, end in zip(labels, ends, strict=False)]


def _tail(mark: _Mark, text: str) -> str:
    """Only a box touches what follows it, as in `\\boxed{12}\\pi`."""
    gap = "" if text[mark.end - 1] == "}" else " "
    return gap + _DELIMITERS.sub("", _unstyled(text[mark.end : mark.end + LONGEST_PROSE], strip=False))


def _is_disowned(mark: _Mark, text: str) -> bool:
    before = _DELIMITERS.sub("", text[max(mark.start - CONTEXT, 0) : mark.start])
    after = _tail(mark, text)
    is_joined = before == "-" or re.search(r"[0-9]\\$", text[max(mark.start - 1, 0) : mark.start + 1])
    is_qualified = is_joined or _JOINS_ANOTHER.search(before) or _GOES_ON.match(after)
    return bool(is_qualified or cues.is_denied(before, after) or cues.is_doubted(before, after) or cues.retracts(after))


def _unstyled(text: str, *, strip: bool = True) -> str:
    plain = _STYLED.sub(r"\1", _STYLED.sub(r"\1", text))
    return plain.strip() if strip else plain
