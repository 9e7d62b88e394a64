"""How version 1 of the agents read a question. Its traces do not store the reading, so replaying them needs this."""

import dataclasses

from map_agent.agent import wording
from map_agent.agent.answer_types import words
from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.imagery.geometry import Size
from oddgrid.reading.options import read_options, without_options

_SEVERAL = words(
    "(?:find|detect|locate|list|identify|mark|box|retrieve|return|output|give|show) (?:me )?(?:all|every|each)"
    "|boxes|locations|positions|where are"
)
_COUNT = words("how many|count|counts|number of|numerals?|integer|(?:a|single|one) number")
_BOX = words("box|bbox|hbb|obb|locate|find|where is|segment|outline|location|coordinates|x1|x_?min")
_SCENE = words("(?:whole|entire|full|in the|in this) (?:image|scene|picture)|in total|altogether")


def read_first_contract(question: str, size: Size) -> Contract:
    stem = wording.without_format_request(question)
    if read_options(question):
        answer, stem = AnswerType.CHOICE, without_options(stem)
    elif _SEVERAL.search(question) and not words("how many|number of").search(stem):
        answer = AnswerType.BOXES
    elif _COUNT.search(stem) or (_COUNT.search(question) and not _BOX.search(question)):
        answer = AnswerType.COUNT
    else:
        answer = AnswerType.BOX if _BOX.search(question) else AnswerType.TEXT
    contract = wording.read_contract(question, size, answer)
    if answer is not AnswerType.COUNT or contract.situation is not Situation.SCENE:
        return contract
    situation = Situation.SCENE if _SCENE.search(stem) else Situation.OTHER
    return dataclasses.replace(contract, situation=Situation.PLACE if wording.SOMEWHERE.search(stem) else situation)
