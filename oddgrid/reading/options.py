"""The lettered options of a multiple-choice question."""

import itertools
import re
import string

LETTERS = string.ascii_uppercase
OPTION = re.compile(rf"^[ \t]*\(?([{LETTERS}])[.:)][ \t]*(\S.*)$", re.MULTILINE)

# The first option follows the end of a sentence or starts a line, unlike the A of "in region A: ...".
_FIRST = re.compile(
    r"(?:^[ \t]*|(?<=[?:.\uff1f])\s*)(?:\(([Aa])\)\s*|([Aa])[.)]\s+|(A)[.:)]\s*)(?=\S)|(?<=\s)\((A)\)\s*", re.MULTILINE
)
_LAST_USUAL = "H"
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
    options: dict[str, str] = {}
    for letter, words in OPTION.findall(question):
        if letter <= _LAST_USUAL or chr(ord(letter) - 1) in options:  # Or the Q of "Q: Which?" would be one.
            options[letter] = words.strip()
    return options if len(options) > 1 else {}


def options_or_letters(question: str) -> dict[str, str]:
    """The question's options, wherever they stand. If they are not in its text, the letters A to J with no words."""
    return read_options(on_own_lines(question)) or dict.fromkeys(LETTERS[:10], "")


def without_options(question: str) -> str:
    options = read_options(question)
    return OPTION.sub(lambda match: "" if match[1] in options else match[0], question)
