"""What a question asks for, as plain data, and the procedure that follows from it."""

import enum
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from map_agent.imagery.geometry import Rect, Size, bracketed
from oddgrid.reading import AnswerType


class Situation(enum.StrEnum):
    DIFFERENCE = "count difference"
    LAYOUT = "scene layout"
    DIRECTION = "direction"
    REGION = "given region"
    TARGET = "given target"
    SCENE = "whole scene"
    PLACE = "described place"
    OTHER = "other"


@dataclass(frozen=True)
class Contract:
    """What a question asks for: the type of its answer, and the place that it is about.

    `read_contract` makes one from the question's wording. A caller who knows better can make its own.
    """

    question: str  # Its coordinates are source pixels.
    size: Size
    answer: AnswerType
    situation: Situation = Situation.OTHER
    given: tuple[Rect, ...] = ()  # The regions or targets that the question locates, within the image.
    oriented: bool = False  # Boxes are wanted as four corners.
    fine: bool = False  # The answer depends on an object's subtype or on one of its parts.
    names_part: bool = False
    letters: str = "ABCD"

    def __post_init__(self) -> None:
        if self.situation in (Situation.REGION, Situation.TARGET) and len(self.given) != 1:
            raise ValueError(f"A question about a {self.situation} needs exactly one rectangle, not {len(self.given)}.")
        if not all(rect.area and Rect.of(self.size).covers(rect) for rect in self.given):
            raise ValueError("Given rectangles must have an area and lie within the image.")

    @property
    def stored(self) -> dict[str, Any]:
        """The contract as JSON. A trace stores it, so that it still replays after the wording rules change."""
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Contract":
        kinds = {"answer": AnswerType(stored["answer"]), "situation": Situation(stored["situation"])}
        places = {"size": tuple(stored["size"]), "given": tuple(Rect(*rect) for rect in stored["given"])}
        return cls(**{**stored, **kinds, **places})

    @property
    def wanted(self) -> str:
        """The type of the answer, in a phrase."""
        return {
            AnswerType.CHOICE: f"a choice of {self.letters[0]} to {self.letters[-1]}",
            AnswerType.BOXES: "a box for each object",
            AnswerType.COUNT: "a count",
            AnswerType.BOX: "one box",
        }.get(self.answer, "free text")

    def describe(self) -> str:
        """How the question was read, in a phrase."""
        places = " and ".join(map(bracketed, self.given))
        about = {
            Situation.REGION: f", inside the pixels {places}",
            Situation.TARGET: f", about the pixels {places}",
            Situation.SCENE: ", over the whole image",
            Situation.DIFFERENCE: f", the difference between {places or 'two places'}",
        }
        return self.wanted + about.get(self.situation, "")

    @property
    def paired(self) -> bool:
        """Whether it is about two places, A and B."""
        return self.situation in (Situation.DIFFERENCE, Situation.DIRECTION)

    @property
    def points(self) -> tuple[int, int]:
        """The least and the most points to ask for, if the question gives no geometry."""
        if self.paired:
            return 2, 2
        wide = self.situation in (Situation.LAYOUT, Situation.SCENE) or self.answer is AnswerType.BOXES
        return (4, 8) if wide else (1, 2)

    @property
    def audited(self) -> bool:
        """Whether the evidence is checked for a gap, if the question is still open."""
        if self.paired or self.situation is Situation.TARGET:
            return False
        if self.situation is Situation.LAYOUT or self.answer is AnswerType.BOXES:
            return True
        return self.answer is AnswerType.COUNT and self.situation is not Situation.SCENE

    @property
    def marked(self) -> bool:
        """Whether the overview outlines the views. Outlines would disturb a judgement of the scene itself."""
        return self.situation not in (Situation.DIRECTION, Situation.LAYOUT, Situation.PLACE)
