"""The 16 tasks, by their official keys."""

import enum
from collections.abc import Iterable

from map_agent.agent import AnswerType
from oddgrid.io.errors import unknown


class Kind(enum.StrEnum):
    COUNT = "count"
    CHOICE = "choice"
    BOX = "single_bbox"
    BOXES = "multi_bbox"
    MASK = "segmentation_bbox"  # The model gives a box, which prompts SAM.


ANSWER_TYPES = {
    Kind.COUNT: AnswerType.COUNT,
    Kind.CHOICE: AnswerType.CHOICE,
    Kind.BOX: AnswerType.BOX,
    Kind.BOXES: AnswerType.BOXES,
    Kind.MASK: AnswerType.BOX,
}

TASKS = {
    "Grounding/GlobalDetection": Kind.BOXES,
    "Grounding/RegionDetection": Kind.BOXES,
    "Grounding/MultiConditionRetrieval": Kind.BOXES,
    "Grounding/BasicGrounding": Kind.BOX,
    "Grounding/ComplexGrounding": Kind.BOX,
    "Understanding/Classification": Kind.CHOICE,
    "Understanding/Fine-grainedRecognition": Kind.CHOICE,
    "Understanding/ReferSegmentation": Kind.MASK,
    "Understanding/ComponentSegmentation": Kind.MASK,
    "Count/GlobalCount": Kind.COUNT,
    "Count/RegionCount": Kind.COUNT,
    "Count/ConditionalCount": Kind.COUNT,
    "Count/CrossRegionCompare": Kind.COUNT,
    "Relationship/RelationshipRecognition": Kind.CHOICE,
    "Relationship/distributionUnderstanding": Kind.CHOICE,
    "Relationship/NearestFarthest": Kind.CHOICE,
}

# The only tasks whose questions may hold lists of coordinates.
WITH_COORDINATES = frozenset(
    {
        "Grounding/RegionDetection",
        "Grounding/ComplexGrounding",
        "Understanding/Classification",
        "Understanding/Fine-grainedRecognition",
        "Understanding/ComponentSegmentation",
        "Count/RegionCount",
        "Count/CrossRegionCompare",
    }
)


def kind_of(answer: AnswerType) -> Kind | None:
    """None for free text, which no task has."""
    return next((kind for kind, own in ANSWER_TYPES.items() if own is answer), None)


def family(task: str) -> str:
    return task.partition("/")[0]


def select(names: Iterable[str]) -> list[str]:
    """The tasks that go by those keys, task names or family names, in any case. No names selects all."""
    chosen: set[str] = set()
    for name in names:
        found = {task for task in TASKS if name.lower() in (task.lower(), *task.lower().split("/"))}
        if not found:
            raise unknown("task", name, [task.partition("/")[2] for task in TASKS])
        chosen |= found
    return [task for task in TASKS if task in chosen or not chosen]
