"""The usual rewards. Each takes the reply and the record, and gives a number from 0 to 1.

They skip any reasoning, and prefer an answer that is marked, as by `<answer>` or `\\boxed{}`.
"""

import contextlib
import json
import math
import re
import string
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import scipy.optimize

from oddgrid import reading

Reward = Callable[[str, Mapping[str, Any]], float]

_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:[0-9]{1,3}(?:,[0-9]{3}){1,5}|[0-9]{1,18})?(?:\.[0-9]{1,18}|/[1-9][0-9]{0,9})?(?<=[0-9])"
)
_LETTERS = re.compile(r"\(?[A-H]\)?(?:(?:[\s,;&]|and)*+\(?[A-H]\)?)*+\.?")
_FRACTION = re.compile(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}")
_NOT_THE_NUMBER = re.compile(
    r"\\(?:sqrt|pi|[dt]?frac|log|ln)|[√π^<>≤≥≠]|\b(?:not|(?:more|less|fewer|greater) than|at (?:least|most))\b",
    re.IGNORECASE,
)
_ABOUT_BOXES = re.compile(r"box|locat|detect|coordinate|ground|region|where|\bfind\b|\bx_?(?:1|min)", re.IGNORECASE)
_FORMAT = re.compile(
    r"\s*+<think>(?:(?!</?think>).)++</think>\s*+<answer>(?:(?!</?answer>).)++</answer>\s*+", re.DOTALL
)


def exact_match(reply: str, record: Mapping[str, Any]) -> float:
    """The same words, whatever their case, spacing and closing punctuation; or the same JSON value."""
    said, truth = _plain(reply), _plain(_truth(record))
    with contextlib.suppress(ValueError, RecursionError):
        return float(json.loads(said) == json.loads(truth))
    return float(bool(said) and said == truth)


def multiple_choice(reply: str, record: Mapping[str, Any]) -> float:
    """The same set of letters. A single option may also be named in a sentence, or by its words."""
    options = reading.read_options(reading.on_own_lines(record["question"])) or dict.fromkeys(reading.LETTERS, "")

    def letters(text: str) -> set[str]:
        bare = reading.answer_text(text).strip("*[] ").replace('"', "")
        if _LETTERS.fullmatch(bare):
            return set(bare) & set(reading.LETTERS)
        return set(reading.read_choice(text, options) or "")

    return float(bool(said := letters(reply)) and said == letters(_truth(record)))


def number(reply: str, record: Mapping[str, Any]) -> float:
    """1 for the right number, to within a relative 1e-6 unless both are integers.

    A reply with several numbers must mark one as its answer, or call it the total.
    """
    said, truth = _number(reply), _number(_truth(record))
    if said is None or truth is None:
        return 0.0
    return float(math.isclose(said, truth, rel_tol=0 if said.denominator == truth.denominator == 1 else 1e-6))


def box_iou(reply: str, record: Mapping[str, Any]) -> float:
    """The mean intersection over union of the best matching, in which a missing or a spare box counts as 0."""
    said, truth = (reading.read_shapes(text) for text in (reply, _truth(record)))
    if not said or not truth:
        return float(said == truth == ())
    first, second = (np.array([_envelope(shape) for shape in own[:1000]]) for own in (said, truth))
    first = first[:, None]
    shared = (np.minimum(first[..., 2:], second[:, 2:]) - np.maximum(first[..., :2], second[:, :2])).clip(0).prod(-1)
    areas = (first[..., 2:] - first[..., :2]).prod(-1) + (second[:, 2:] - second[:, :2]).prod(-1)
    iou = shared / np.maximum(areas - shared, 1e-12)
    return float(iou[scipy.optimize.linear_sum_assignment(iou, maximize=True)].sum() / max(len(said), len(truth)))


def tagged_format(reply: str, record: Mapping[str, Any]) -> float:
    """`<think>...</think><answer>...</answer>`, and nothing else."""
    return float(bool(_FORMAT.fullmatch(reply)))


SHIPPED: dict[str, Reward] = {
    "exact": exact_match,
    "choice": multiple_choice,
    "number": number,
    "iou": box_iou,
    "format": tagged_format,
}


def suited(question: str, target: str) -> str:
    """The name of the shipped reward that suits a record's answer."""
    bare = reading.answer_text(target).strip()
    if _LETTERS.fullmatch(bare.strip("[]").replace('"', "")) and reading.read_options(reading.on_own_lines(question)):
        return "choice"
    if _NUMBER.fullmatch(bare):
        return "number"
    is_boxes = bare.startswith(("[", "{", "```")) and _ABOUT_BOXES.search(question + bare) and reading.read_shapes(bare)
    return "iou" if is_boxes else "exact"


def _truth(record: Mapping[str, Any]) -> str:
    answer = record["answer"]
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def _plain(text: str) -> str:
    unfenced = reading.answer_text(text).strip("`").removeprefix("json\n")
    return " ".join(unfenced.casefold().split()).strip(f"{string.whitespace}*").rstrip(".!。")


def _number(text: str) -> Fraction | None:
    text = type(text)(_FRACTION.sub(r"\1/\2", text).replace("\N{MINUS SIGN}", "-"))
    if _NOT_THE_NUMBER.search(answer := reading.answer_text(text)):
        return None
    if len(found := set(_NUMBER.findall(answer)) - {""}) == 1:
        with contextlib.suppress(ValueError):
            return Fraction(found.pop().replace(",", ""))
    return None if (count := reading.read_count(text)) is None else Fraction(count)


def _envelope(shape: tuple[float, ...]) -> tuple[float, ...]:
    return min(shape[::2]), min(shape[1::2]), max(shape[::2]), max(shape[1::2])
