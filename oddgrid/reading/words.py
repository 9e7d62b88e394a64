"""Reads yes or no, and short answers in words."""

import re
from collections.abc import Iterator

from oddgrid.reading import cues, marks
from oddgrid.reading.claims import Mention, is_rivalled, settle
from oddgrid.reading.cues import pattern
from oddgrid.reading.marks import Passage

# "No" is an answer only where no noun follows it.
_YES_OR_NO = pattern(
    r"\b(yes|yeah|yep|true(?! (?!because|since|or|and)[a-z])|^(?:correct|indeed)(?=[.,!]|$))\b|^not at all\b"
    r"|\b(?:nope|false|no(?=\s*(?:$|[^\w\s-]|-\s|(?:there|it|I|the|this|they|or|and|yes|no|because)"
    r"\b)|\s*\n))\b|^(是的?|对)(?=\W|$)|^(?:不是|否|不|没有)(?=\W|$)"
)
_STOP_WORDS = pattern(
    r"\b(?:(?:(?:in|on|within) )?(?:the|this) (?:provided |given )?(?:image|picture|photo|scene)|here|at all"
    r"|an?|the|any|is|are|do|does|there|this|I|you|can(?:not|'t)?|see|shows?|contains?|visible|present|indeed|not?"
    r"|(?:is|are|do|does)n't|'s)\b"
)
_NEGATIVE = pattern(r"\bnot?\b|cannot|n't")
_THERE_IS = pattern(r"(?!.*\b(?:not?|but|or|like)\b)there (?:is|are) (?:an?|one|two|three|several|many|[1-9][0-9]*) ")
_ELSEWHERE = pattern(r"-| (?:in|on|at|near|that|which|for|of|with|where|and|or) ")
_INTRODUCES = pattern(
    r"^(?:(?:I think|I believe|I would say) )?(?P<subject>.*?)(?<!that )"
    r"(?:\b(?:is|are|was|were|(?:appears?|seems?)(?: to be)?|looks? like|says|reads|shows|depicts|I (?:can )?see)\b"
    r"|'s\b):?\s+"
)
_EXPLAINS = pattern(
    rf"(?:{cues.SENTENCE_END.pattern}|\s[-\u2013]\s|\u2014|\s\(|,? (?=(?:because|since|which|as the)\b)"
    r"|, (?=with\b))"
)


def read_yes_no(reply: str, question: str = "") -> bool | None:
    """Also from a reply that restates the question, as "There is no ship." does "Is there a ship?"."""

    def mentions(text: str) -> list[Mention]:
        said = [Mention(bool(match[1] or match[2]), *match.span()) for match in _YES_OR_NO.finditer(text)]
        return sorted([*said, *_restatements(text, question)], key=lambda mention: mention.start)

    def read(passage: Passage) -> bool | None:
        text, tail = (re.sub(r"[*_`\"\[\]]", "", own).strip() for own in (passage.text, passage.tail))
        found = settle(passage._replace(text=text), mentions(text))
        text = f"{'Yes' if found else 'No'}. {tail}"
        return None if tail and is_rivalled(text, mentions(text)) else found

    return marks.read_agreed(reply, read)


def _restatements(text: str, question: str) -> Iterator[Mention]:
    asked = cues.SENTENCE_END.split(question.partition("?")[0])[-1]
    if _NEGATIVE.search(asked) or not (wanted := _content(asked)):
        return
    for clause in re.finditer(r"\w[\w' -]*", text):
        said = _content(clause[0])
        is_existence = asked.lower().split()[1:2] == ["there"] and _THERE_IS.match(clause[0])
        is_same = said == wanted or (is_existence and wanted <= _content(_ELSEWHERE.split(clause[0])[0]))
        if is_same and len(clause[0].split()) > 1 and not _YES_OR_NO.search(clause[0]):
            yield Mention(len(_NEGATIVE.findall(clause[0])) % 2 == 0, *clause.span())


def _content(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", _STOP_WORDS.sub(" ", text).lower())}


def read_phrases(reply: str, question: str = "") -> tuple[str, ...]:
    """The reply's answer in `plain` words: whole, without its explanation, and without an opening such as "It is".

    Each is a part of the one before it, so a reply cannot offer two answers through them.
    """
    return marks.read_agreed(reply, lambda passage: _phrases(passage, question) or None) or ()


def plain(text: str) -> str:
    """Without case, markup, an article or closing punctuation."""
    words = " ".join(text.casefold().split()).strip("*`\"'“” ").rstrip(".!。,").strip("*`\"'“” ")
    return re.sub(r"^(?:an?|the) (?=\w)", "", words)


def _phrases(passage: Passage, question: str) -> tuple[str, ...]:
    whole = [] if passage.is_opening else [passage.text]
    first, *others = _EXPLAINS.split(passage.text)
    opening = _INTRODUCES.match(first)
    phrase = first[opening.end() :] if opening else first
    rest, before = passage.text[len(first) :], opening[0] if opening else ""
    core, asked = _core(phrase, question), _content(question)
    is_qualified = cues.is_denied(before, rest) or cues.is_doubted(before, rest) or marks.declines(before)
    is_open = is_qualified or cues.retracts(rest) or any(_offers_another(one, core, passage, asked) for one in others)
    if any(map(cues.ALLOWS.search, cues.SENTENCE_END.split(passage.tail)[:2])):
        return ()
    return tuple(filter(None, map(plain, whole if is_open else [*whole, first, phrase, core])))


def _core(phrase: str, question: str) -> str:
    """Without a word that it repeats from the question, as in "Color: red", "a red car" and "red in color"."""
    asked = "|".join(re.findall(r"\w{3,}", question.lower()))
    if not asked or " or " in question:
        return phrase
    return re.sub(rf"^(?:(?:{asked}):[ *]+|painted |bright )|\b (?:in )?(?:{asked})$", "", plain(phrase))


def _offers_another(sentence: str, phrase: str, passage: Passage, asked: set[str]) -> bool:
    """Whether a later sentence revises the answer, or says of the same thing no more than a phrase of its size."""
    if not (sentence := sentence.strip(" )")):
        return False
    if cues.REVISES.match(re.sub(r"^(?:But )?(?:[Ii]t )?", "", sentence)) or cues.ALLOWS.search(sentence):
        return True
    opening = _INTRODUCES.match(sentence)
    if opening and (subject := opening["subject"].strip().lower()) not in ("it", "that", "this", "no, it"):
        if passage.text.lower().startswith(opening[0].lower()):
            return plain(phrase) not in plain(sentence)
        if not _content(subject) or not _content(subject) <= asked:
            return False
    other = sentence[opening.end() if opening else 0 :]
    return plain(other) != plain(phrase) and abs(len(other.split()) - len(phrase.split())) <= (not opening)
