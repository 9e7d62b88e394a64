"""The words by which a reply denies, doubts or takes back what it says."""

import re


def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)  # So that a digit between Chinese characters is a word.


COPULA = r"(?:\b(?:is|are|was|were|be|equals?)\b|'s\b|[=≈是为])"
ROUGHLY = r"(?:(?:about|around|approximately|roughly|only|just|exactly|probably|likely|clearly|a total of|[~≈])\s*)*"
HEDGE = (
    r"\b(?:maybe|perhaps|possibly|might|may|could|guess(?:ing)?|either|whether|if|unless|possible that)\b"
    r"|可能|也许|或许"
)
NEGATION = (
    r"\b(?:not|never|neither|nor|cannot|isnt|(?:anything|everything|all) but|except|(?:other|rather) than|instead of"
    r"|unlike|unlikely|doubt(?<!no doubt)|rul(?:e|ed|ing) out|(?:false|untrue|wrong|incorrect) (?:that|to say))\b"
    r"|n't\b|\b(?:no|hardly|(?:exclud|eliminat|reject|discard)\w*(?: option)?)\s*$|不|非"
)
# What makes the number after it a bound, or part of a calculation.
CHANGES_NEXT = (
    r"(?:\b(?:(?:more|less|fewer|greater|larger|smaller|higher|lower|bigger) than(?: or equal to)?|at (?:least|most)"
    r"|over|under|above|below|up to|upwards of|nearly|almost|between|before|after|until|exceed(?:s|ing)?"
    r"|(?:minimum|maximum|half|third|quarter|tenth|root|square|cube|log|multiple|reciprocal|inverse|opposite)s? of"
    r"|half|twice|double|triple|sqrt|log|ln|sin|cos|tan)\b|[<>≤≥≠±]=?|!=|\+/-|\\(?:[lgn]eq?|[lg]t|pm)|超过|至少|最多)"
    r"[\s($]*$"
)
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

SENTENCE_END = pattern(r"(?<!\b(?-i:St|Mt|Dr|Mr))[.!?]+(?=\s|$)|[\n。]")
CLAUSE_END = pattern(
    rf"{SENTENCE_END.pattern}|[,;()\u2014、]|\s[-\u2013]\s"
    r"|\b(?:(?<!thing )(?<!all )but|because|since|while|whereas|although|though)\b"
)

# These end where a value begins.
_DENIES_NEXT = pattern(NEGATION)
# The "not" of "the number that are not moving is 3" belongs to the subject.
_NEGATES_SUBJECT = pattern(
    rf"^(?!.*\b(?:think|believe|say|sure|true|certain|mean|know|tell|clear|case|doubt|unlikely|false|untrue|wrong)\b)"
    rf".*(?:\bnot|n't)\b.*\w.*{COPULA}\s*{ROUGHLY}(?:(?:an?|the|at)\s+)?$"
)
_DOUBTS_NEXT = pattern(HEDGE)
# These begin where a value ends.
_DENIES_LAST = pattern(
    r"\s*(?:is|are|does|do|can|would)(?:n't|'t| ?not)\b|\s*[:-]\s*(?:no|wrong|incorrect|false)\b"
    r"|(?:\s*\w+)??\s*(?:is|are|seems|would be|\()\s*"
    r"(?:wrong|incorrect|unlikely|false|impossible|not (?:right|correct))"
    r"|\s*(?:is|are|seems?|can be)\s+(?:(?:the )?least|less likely|too|out(?! (?:at|in|on))|ruled out|eliminated"
    r"|excluded|a distractor)\b"
)
_DOUBTS_LAST = pattern(
    r"(?:\s+\w+)?\s*\?|\s*(?:might|may|could)\b"
    r"|(?:\s+\w+){0,2}?[\s,(]*\b(?:or|maybe|perhaps|possibly|if not)\s+"
    r"(?:more|fewer|less|so|not|greater|higher|lower|above|below|thereabouts|another|whatever|(?:some|any)thing)\b"
    r"|(?:\s+\w+){0,2}?\s*[,(]\s*(?:maybe|perhaps|possibly|I guess)\s*(?:[.)]|$)"
    r"|(?: \w+)?[ ,(]+(?:(?:if|unless)\b(?! you (?:need|have|want|look))|give or take|±|or it (?:might|may|could))"
    r"|(?: \w+)?, (?:up to|at (?:least|most)) \S+$|\s+is (?:possible|a possibility)\b"
)
_RETRACTS = pattern(
    r"\b(?:no,? wait|wait,? no|actually,? no|scratch that|never ?mind|just kidding|just a guess|(?:or|maybe) not\W*$"
    r"|I(?: am|'m| was| (?:could|may|might) be) (?:wrong|mistaken|guessing))"
    r"|(?:^|[.!]\s|\bbut )\s*(?:no,? )?th(?:at|is)(?: is|'s) (?:wrong|incorrect|false|not (?:right|correct|true))"
    r"|\b(?:not (?:sure|certain)|unsure|(?:cannot|can't|don't|do not|(?:hard|impossible) to) (?:really )?"
    r"(?:tell|say|know|determine|be (?:sure|certain)))(?: for sure| though| that| this)?\s*(?:[.!),]|$)"
    r"|\bbut I(?: am|'m) not (?:sure|certain) (?:it|if|whether|that)\b|\bor is it\?"
    r"|\b(?:but|though|however,?) (?:there (?:might|may|could) be (?:more|others)|I (?:might|may|could) be missing)\b"
)
# Opens a sentence or a clause that offers another answer.
REVISES = pattern(
    r"\b(?:or|wait|actually|alternatively|instead|otherwise|I mean|correction|second thought|sorry|oops|make that)\b"
    rf"|{HEDGE}|或"
)
# Anywhere in a clause, says that what it names may be the answer.
ALLOWS = pattern(
    r"(?<!not )(?<!less )\b(?:possib(?:le|ility)|plausible|(?:equally|as|more|also) likely|candidates?|alternatives?"
    r"|(?:second|other) (?:choice|guess|option)|could (?:also )?be)\b"
)
MUSES = pattern(r"\W*(?:okay|ok|alright|hmm|let|first|so|to|we need|I need|the user)\b")  # Opens reasoning.


def is_denied(before: str, after: str) -> bool:
    """Whether the text on the two sides of a value says that it is wrong."""
    clause = CLAUSE_END.split(before)[-1]
    return bool((_DENIES_NEXT.search(clause) and not _NEGATES_SUBJECT.search(clause)) or _DENIES_LAST.match(after))


def is_doubted(before: str, after: str) -> bool:
    """Whether the text on the two sides of a value holds it open."""
    sentence = SENTENCE_END.split(before)[-1]
    is_only_hedge = _DOUBTS_NEXT.fullmatch(sentence.strip(" ,"))
    return bool(is_only_hedge or _DOUBTS_NEXT.search(CLAUSE_END.split(before)[-1]) or _DOUBTS_LAST.match(after))


def retracts(text: str) -> bool:
    """Whether the text after an answer takes it back."""
    return bool(_RETRACTS.search(text))
