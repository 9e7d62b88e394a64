"""The replies that SFT teaches, computed from a question's labels."""

from collections.abc import Sequence

from map_agent.agent.zoom import ZoomState, zoom_step
from map_agent.imagery import Rect, View
from map_agent.imagery.geometry import bracketed
from map_agent.questions.dataset import Question
from map_agent.questions.masks import Mask
from map_agent.questions.scoring import read_truth
from map_agent.questions.tasks import TASKS, Kind


def demonstrate(state: ZoomState, question: Question, targets: Sequence[Rect]) -> list[str]:
    """Zooms for as long as the next view still shows all the targets, and then answers."""
    state, replies = zoom_step(state, ())[0], list[str]()
    while targets and len(replies) < state.settings.zooms and (reply := state.action.towards(targets, state.views)):
        state = zoom_step(state, (reply,))[0]
        replies.append(reply)
    return [*replies, f"Answer: {answer_on(state.views[-1], question)}"]


def answer_on(view: View, question: Question) -> str:
    """The true answer, with its boxes on the view's 0 to 1000."""
    assert question.size is not None
    truth = read_truth(question.task, question.answer, question.size)
    if isinstance(truth, int | str):
        return str(truth)
    shapes = [tuple(truth.extent())] if isinstance(truth, Mask) else truth
    boxes = [bracketed([min(max(x, 0), 1000) for x in view.to_units(shape)], view.decimals) for shape in shapes]
    return f"[{', '.join(boxes)}]" if TASKS[question.task] is Kind.BOXES else boxes[0]
