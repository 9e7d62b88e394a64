"""The lettered options of a multiple-choice question."""

import itertools
import re
import string

LETTERS = "ABCDEFGH"
OPTION = re.compile(rf"^[ \t]*\(?([{LETTERS}])[.:)][ \t]*(\S.*)$", re.MULTILINE)

# The first option follows the end of a sentence or starts a line, unlike the A of "in region A: ...".
_FIRST = re.compile(
    r"(?:^[ \t]*|(?<=[?:.\uff1f])\s*)(?:\(([Aa])\)\s*|([Aa])[.)]\s+|(A)[.:)]\s*)(?=\S)|(?<=\s)\((A)\)\s*", re.MULTILINE
)
_LEADS_ON = (" in", " at", " of", " between", " on")  # As in "How many are in (A) the lot and (B) the street?"
_REQUEST = re.compile(r"(?<=\S)[.,;]?[ \t]+(?=(?:Answer|Reply|Respond|Please|Choose|Select)\b)")


def on_own_lines(question: str) -> str:
    """Options that share a line, or have small letters, rewritten as "A. ..." lines. Others stay as they are."""
    for first in _FIRST.finditer(question):
        letter = next(filter(None, first.groups()))
        marks, form = [first], re.escape(first[0].strip())
        for following in (string.ascii_uppercase if letter == "A" else string.ascii_lowercase)[1:]:
            mark = re.compile(rf"[,;]?\s+(?:or\s+)?{form.replace(letter, following)}\s*(?=\S)")
            if not (found := mark.search(question, marks[-1].end())):
                break
            marks.append(found)
        if len(marks) > len(LETTERS):
            raise ValueError(f"there are {len(marks)} options, and at most {len(LETTERS)} can be read")
        if len(marks) > 1 and not question[: first.start()].rstrip().endswith(_LEADS_ON):
            if len(OPTION.findall(question)) >= len(marks):
                return question
            texts = [question[this.end() : after.start()] for this, after in itertools.pairwise(marks)]
            texts.append(_REQUEST.sub("\n", question[marks[-1].end() :], count=1))
            lines = [f"{letter}. {text.strip()}" for letter, text in zip(LETTERS, texts, strict=False)]
            return "\n".join([question[: first.start()].rstrip(), *lines])
    return question


def read_options(question: str) -> dict[str, str]:
    """Each option's words by its letter. Empty unless there are two or more, each on a line of its own."""
    options = {match[1]: match[2].strip() for match in OPTION.finditer(question)}
    return options if len(options) > 1 else {}
