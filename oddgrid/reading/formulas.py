"""LaTeX, through math-verify. A formula that would take long to work out is not read."""

import functools
import itertools
import logging
import re
import threading
from fractions import Fraction
from typing import Any

from oddgrid.reading import cues, marks
from oddgrid.reading.marks import Passage

_LONGEST, _DEEPEST = 300, 12  # Characters, and brackets within brackets.
_HIGHEST_POWER = 400
_SECONDS = 5

_INLINE = re.compile(r"\$+([^$]+)\$+|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_PROSE = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{3,}|\b(?:or|is|no)\b")
_OPENING = re.compile(r"^(?:It|The (?:\w+ )?(?:result|expression)) is ")
_COSTLY = re.compile(r"\\(?:i*nt|sum|prod|lim|Gamma|gamma *\()|[0-9]{3}\W*!|!\W*!|\\binom\W*[0-9]{4}|[})]\s*!")


def evaluate(latex: str) -> Fraction | float | None:
    """The real number that the formula stands for."""
    parsed = _parse(latex)
    if not getattr(parsed, "is_number", False) or not (value := parsed.doit()).is_real:
        return None
    return Fraction(value.p, value.q) if value.is_Rational else float(value)


def read_formula(reply: str) -> str | None:
    """The reply if it is all formula, or else the one formula that it sets between dollars or `\\(` and `\\)`."""
    return marks.read_agreed(reply, _formula_in)


def same_formula(said: str, truth: str) -> bool:
    import math_verify

    if "".join(said.split()) == "".join(truth.split()):
        return True
    first, second = _parse(said), _parse(truth)
    return first is not None and second is not None and math_verify.verify(second, first, timeout_seconds=_limit())


def is_too_nested(text: str) -> bool:
    return any(depth > _DEEPEST for depth in itertools.accumulate((sign in "{([") - (sign in "})]") for sign in text))


def _formula_in(passage: Passage) -> str | None:
    text = passage.text.strip(" .")
    if len(inline := list(_INLINE.finditer(text))) != 1:
        text = _OPENING.sub("", text).replace("²", "^2").replace("³", "^3")
        return None if inline or _PROSE.search(text) or passage.is_opening else text or None
    before, after = text[: inline[0].start()], text[inline[0].end() :]
    is_qualified = cues.is_denied(before, after) or cues.is_doubted(before, after) or cues.REVISES.search(after)
    return None if is_qualified or marks.declines(before) else (inline[0][1] or inline[0][2]).strip()


@functools.lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    import math_verify  # It imports SymPy, which takes a second.

    if len(latex) > _LONGEST or is_too_nested(latex) or _COSTLY.search(latex):
        return None
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    how = [math_verify.LatexExtractionConfig()]
    found = math_verify.parse(f"${latex}$", how, fallback_mode="no_fallback", parsing_timeout=_limit())
    return found[0] if found and _power(found[0]) <= _HIGHEST_POWER else None


def _power(formula: Any) -> float:
    """The product of the exponents along the formula's costliest branch. One of a variable counts as its square."""
    inner = max(map(_power, getattr(formula, "args", ())), default=1)
    if inner > _HIGHEST_POWER or not getattr(formula, "is_Pow", False) or not formula.exp.is_number:
        return inner
    exponent = abs(formula.exp.evalf())
    return inner * max(float(exponent), 1) ** (1 if formula.base.is_number else 2) if exponent.is_finite else inner


def _limit() -> int | None:
    """math-verify keeps time by a signal, which only the main thread can take."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
