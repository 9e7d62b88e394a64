"""The usual rewards. Each takes the reply and the record, and gives a number from 0 to 1."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.optimize
import shapely

from oddgrid.reading import answer_text, read_shapes
from oddgrid.reading.boxes import Shape
from oddgrid.reading.formulas import read_formula, same_formula
from oddgrid.reading.letters import read_choices
from oddgrid.reading.numbers import is_quantity, read_number
from oddgrid.reading.options import options_or_letters
from oddgrid.reading.words import plain, read_phrases, read_yes_no

Reward = Callable[[str, Mapping[str, Any]], float]

_MOST_BOXES = 1000
_FORMAT = re.compile(
    r"\s*+<think>(?:(?!</?think>).)++</think>\s*+<answer>(?:(?!</?answer>).)++</answer>\s*+", re.DOTALL
)


def exact_match(reply: str, record: Mapping[str, Any]) -> float:
    """The same words, whatever their case, article and closing punctuation; or the same JSON list or object."""
    truth = answer_text(as_text(record["answer"]))
    if isinstance(stored := as_json(truth.casefold()), list | dict):
        return float(as_json(answer_text(reply).casefold()) == stored)
    return float(plain(truth) in read_phrases(reply, record.get("question", "")))


def multiple_choice(reply: str, record: Mapping[str, Any]) -> float:
    """The same set of letters. A single option may also be named in a sentence, or by its words."""
    options = options_or_letters(record["question"])
    said = read_choices(reply, options)
    return float(said is not None and said == read_choices(as_text(record["answer"]), options))


def number(reply: str, record: Mapping[str, Any]) -> float:
    """The same number, to within a millionth unless both are whole; or else a formula that is equal."""
    question, truth_text = record.get("question", ""), as_text(record["answer"])
    if is_formula(answer_text(truth_text)):
        formula = read_formula(reply)
        return float(formula is not None and same_formula(formula, answer_text(truth_text).strip("$. ")))
    said, truth = read_number(reply, question), read_number(truth_text)
    if said is None or truth is None:
        return 0.0
    is_no_percentage = "how many" in question.lower() or -1 < truth.value < 1
    if said.unit == "%" != truth.unit and is_no_percentage and not re.search("%|percent", question, re.IGNORECASE):
        said = said.share
    return float(said.agrees(truth))


def yes_or_no(reply: str, record: Mapping[str, Any]) -> float:
    """True counts as yes, and false as no."""
    said = read_yes_no(reply, record.get("question", ""))
    return float(said is not None and said == read_yes_no(as_text(record["answer"])))


def box_iou(reply: str, record: Mapping[str, Any]) -> float:
    """The mean intersection over union of the best matching, in which a missing or a spare box counts as 0.

    So does a box whose corners are in the wrong order.
    """
    said, truth = read_shapes(reply, record.get("question", "")), read_shapes(as_text(record["answer"]))
    if not said or not truth:
        return float(said == truth == ())
    first, second = (np.array(list(map(_polygon, own[:_MOST_BOXES]))) for own in (said, truth))
    rows, columns = shapely.STRtree(second).query(first)
    shared = shapely.area(shapely.intersection(first[rows], second[columns]))
    iou = np.zeros((len(first), len(second)))
    iou[rows, columns] = shared / np.maximum(shapely.area(first[rows]) + shapely.area(second[columns]) - shared, 1e-12)
    return float(iou[scipy.optimize.linear_sum_assignment(iou, maximize=True)].sum() / max(len(said), len(truth)))


def tagged_format(reply: str, record: Mapping[str, Any]) -> float:
    """`<think>...</think><answer>...</answer>`, and nothing else."""
    return float(bool(_FORMAT.fullmatch(reply)))


SHIPPED: dict[str, Reward] = {
    "exact": exact_match,
    "choice": multiple_choice,
    "number": number,
    "yes_no": yes_or_no,
    "iou": box_iou,
    "format": tagged_format,
}


def is_formula(text: str) -> bool:
    """Whether it is LaTeX or algebra, and not one number. Capitals alone make a code, such as B-52."""
    is_algebra = re.fullmatch(r"(?!.*[a-z]{3})(?=.*[a-z].*[-+=/]|.*[+=].*[a-z])(?=.*[0-9])[0-9a-z()+\-*/=. ]+", text)
    return bool(is_algebra or re.search(r"\\[a-zA-Z{]|\^", text)) and "\n" not in text and not is_quantity(text)


def as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def as_json(text: str) -> Any:
    """None unless it is JSON, which may stand in a code fence."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.strip("` \n.").removeprefix("json"))
    return None


def _polygon(shape: Shape) -> shapely.Geometry:
    if len(shape) == 4 and (shape[0] > shape[2] or shape[1] > shape[3]):
        return shapely.Polygon()
    points = shapely.multipoints(np.reshape(shape, (-1, 2)))
    return shapely.envelope(points) if len(shape) == 4 else shapely.convex_hull(points)
