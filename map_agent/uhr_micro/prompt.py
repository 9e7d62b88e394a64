"""The single call of `--agent=direct`. The official rules' wording is unpublished, so this wording is ours."""

from map_agent.agent.wording import COORDINATES
from map_agent.imagery import views
from map_agent.imagery.geometry import Size
from map_agent.imagery.views import View
from map_agent.questions.protocols import Frame, rewrite_question
from map_agent.questions.tasks import Kind
from oddgrid.io.templates import fill
from oddgrid.rollout import Call

FIELDS = ("question", "rules", "coordinates")
TEMPLATE = "{question}\n\n{rules}\n\n{coordinates}\n\nGive the answer alone, with no reasoning."

_MAX_TOKENS = 8192
_INPUT_MULTIPLE = 32

_RULES = {
    Kind.COUNT: "Write one whole number, in digits.",
    Kind.CHOICE: "Write the letter of one option.",
    Kind.BOX: "Write one box as a list of numbers: [x1,y1,x2,y2], or eight numbers if corners are asked for.",
    Kind.BOXES: "Write all boxes as one list, [[x1,y1,x2,y2],...], with eight numbers each if corners are asked for.",
    Kind.MASK: "Write the upright box that just encloses it, as [x1,y1,x2,y2].",
}


def direct_frame(size: Size, protocol: str) -> Frame:
    """For `absolute_model_input`, the image is sent at a size that Qwen3-VL has no need to change."""
    if protocol != "absolute_model_input":
        return Frame(size, protocol)
    width, height = (max(side // _INPUT_MULTIPLE, 1) * _INPUT_MULTIPLE for side in views.overview(size).canvas)
    return Frame(size, protocol, (width, height), (size[0] / width, size[1] / height, 0, 0))


def direct_call(question: str, kind: Kind | None, frame: Frame, template: str = TEMPLATE) -> Call:
    """A question of no known kind gets no rule for its form. A field with nothing to say leaves no blank lines."""
    rules = f"Output rules:\nThe reply is read by a program. {_RULES[kind]}" if kind else ""
    coordinates = ""
    if frame.limits and (COORDINATES.search(question) or kind in (Kind.BOX, Kind.BOXES, Kind.MASK)):
        coordinates = (
            "In the question and in the answer, coordinates run from (0, 0) at the top left of the whole image to "
            f"{frame.limits} at its bottom right."
        )
    values = dict(zip(FIELDS, (rewrite_question(question, frame), rules, coordinates), strict=True))
    paragraphs = filter(None, (fill(paragraph, **values) for paragraph in template.split("\n\n")))
    whole = views.overview(frame.size)
    shown = View(whole.kind, whole.frame, frame.input_size or whole.canvas)
    return Call("answer", "\n\n".join(paragraphs), (shown,), _MAX_TOKENS)
