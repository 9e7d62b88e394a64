"""Reads yes or no, and short answers in words."""

import re
from collections.abc import Iterator

from oddgrid.reading import cues, marks
from oddgrid.reading.claims import Mention, settle
from oddgrid.reading.cues import pattern
from oddgrid.reading.marks import Passage

# "No" is an answer only where no noun follows it.
_YES_OR_NO = pattern(
    r"\b(yes|yeah|yep|true)\b|\b(?:nope|false|no(?=\s*(?:$|[^\w\s-]|-\s|(?:there|it|I|the|this|they|or|and|yes|no|because)"
    r"\b)|\s*\n))\b|^(是的?|对)(?=\W|$)|^(?:不是|否|不)(?=\W|$)"
)
_STOP_WORDS = pattern(
    r"\b(?:(?:in|on|within) (?:the|this) (?:image|picture|photo|scene)|(?:the|this) (?:image|picture|photo|scene)"
    r"|an?|the|any|is|are|do|does|there|this|I|you|can(?:not|'t)?|see|shows?|contains?|visible|present|indeed|not?"
    r"|(?:is|are|do|does)n't|'s)\b"
)
_NEGATIVE = pattern(r"\bnot?\b|cannot|n't")
_INTRODUCES = pattern(
    r"^(?:(?:I think|I believe|I would say) )?(?P<subject>.*?)"
    r"(?:\b(?:is|are|was|were|(?:appears?|seems?) to be|looks? like|says|reads|shows|depicts|I (?:can )?see)\b"
    r"|'s\b):?\s+"
)
_EXPLAINS = pattern(
    rf"(?:{cues.SENTENCE_END.pattern}|\s[-\u2013]\s|\u2014|\s\(|,? (?=(?:because|since|which|as the)\b))"
)


def read_yes_no(reply: str, question: str = "") -> bool | None:
    """Also from a reply that restates the question, as "There is no ship." does "Is there a ship?"."""

    def read(passage: Passage) -> bool | None:
        text = re.sub(r"[*_`\"\[\]]", "", passage.text).strip()
        said = [Mention(bool(match[1] or match[2]), *match.span()) for match in _YES_OR_NO.finditer(text)]
        mentions = sorted([*said, *_restatements(text, question)], key=lambda mention: mention.start)
        return settle(passage._replace(text=text), mentions)

    return marks.read_agreed(reply, read)


def _restatements(text: str, question: str) -> Iterator[Mention]:
    asked = cues.SENTENCE_END.split(question.partition("?")[0])[-1]
    if _NEGATIVE.search(asked) or not (wanted := _content(asked)):
        return
    for clause in re.finditer(r"\w[\w' -]*", text):
        if _content(clause[0]) == wanted and len(clause[0].split()) > 1 and not _YES_OR_NO.search(clause[0]):
            yield Mention(len(_NEGATIVE.findall(clause[0])) % 2 == 0, *clause.span())


def _content(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", _STOP_WORDS.sub(" ", text).lower())}


def read_phrases(reply: str) -> tuple[str, ...]:
    """The reply's answer in `plain` words: whole, without its explanation, and without an opening such as "It is".

    Each is a part of the one before it, so a reply cannot offer two answers through them.
    """
    return marks.read_agreed(reply, lambda passage: _phrases(passage) or None) or ()


def plain(text: str) -> str:
    """Without case, markup, an article or closing punctuation."""
    words = " ".join(text.casefold().split()).strip("*`\"'“” ").rstrip(".!。,").strip("*`\"'“” ")
    return re.sub(r"^(?:an?|the) (?=\w)", "", words)


def _phrases(passage: Passage) -> tuple[str, ...]:
    whole = [] if passage.is_opening else [passage.text]
    first, *others = _EXPLAINS.split(passage.text)
    opening = _INTRODUCES.match(first)
    phrase = first[opening.end() :] if opening else first
    rest, before = passage.text[len(first) :], opening[0] if opening else ""
    is_qualified = cues.is_denied(before, rest) or cues.is_doubted(before, rest) or marks.declines(before)
    is_open = is_qualified or cues.retracts(rest) or any(_offers_another(one, phrase, passage) for one in others)
    return tuple(filter(None, map(plain, whole if is_open else [*whole, first, phrase])))


def _offers_another(sentence: str, phrase: str, passage: Passage) -> bool:
    """Whether a later sentence revises the answer, or is no more than a phrase of its size."""
    if not sentence.strip(" )"):
        return False
    if cues.REVISES.match(sentence.strip().removeprefix("But ").removeprefix("It ").removeprefix("it ")):
        return True
    opening = _INTRODUCES.match(sentence.strip())
    if opening and opening["subject"].strip().lower() not in ("it", "that", "this", "no, it"):
        return passage.text.lower().startswith(opening[0].lower()) and plain(phrase) not in plain(sentence)
    other = sentence.strip(" )")[opening.end() if opening else 0 :]
    return plain(other) != plain(phrase) and abs(len(other.split()) - len(phrase.split())) <= (not opening)
