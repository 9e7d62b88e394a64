"""The agent's six calls: what each shows, what it asks, and how long its reply may be."""

import json

from map_agent.agent import rewriting
from map_agent.agent.answers import written
from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.replies import FINAL, Missing
from map_agent.agent.state import Observation, State
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, bracketed
from map_agent.imagery.views import View
from oddgrid.io.files import Json
from oddgrid.rollout import Call

_WHOLE_FRAME = "Coordinates run from 0 to 1000 across and down the whole image."
_VIEW_FRAME = "Coordinates run from 0 to 1000 across and down this view."
_AUDIT_EXCERPT = 500
_COMPOSE_EXCERPT = 2000  # Characters kept of an unreadable reply. Eight runaway replies would fill any context.

_ADVICE = {
    AnswerType.BOX: "Pick the candidate that fits the question best.",
    AnswerType.BOXES: "List every object that fits, and list an object that several views saw only once.",
    AnswerType.COUNT: "Combine the views' counts, without counting twice where footprints overlap.",
    AnswerType.CHOICE: "Weigh what each view could see; do not just count votes.",
    AnswerType.TEXT: "Prefer what a close view shows to a guess from the whole image.",
}
_TILE_ADVICE = (
    "The tiles were added after an audit. They may add evidence, and an empty one takes none away. Do not prefer "
    "one just because it is newer or sharper, and do not take a tile's count for the total."
)


def _form(contract: Contract, *, upright: bool = False) -> str:
    box = "[x1, y1, x2, y2, x3, y3, x4, y4]" if contract.oriented and not upright else "[x1, y1, x2, y2]"
    return {
        AnswerType.CHOICE: "the letter of one option",
        AnswerType.COUNT: "one integer",
        AnswerType.BOX: f"one box, {box}",
        AnswerType.BOXES: f"one JSON list of all the boxes, [{box}, ...]",
        AnswerType.TEXT: "a short answer",
    }[contract.answer]


def _call(purpose: str, shown: list[View], max_tokens: int, *paragraphs: str) -> Call:
    return Call(purpose, "\n\n".join(filter(None, paragraphs)), tuple(shown), max_tokens)


def _overview(state: State) -> View:
    size = state.contract.size
    return views.marked_overview(size, state.footprints) if state.contract.marked else views.overview(size)


def glance(contract: Contract) -> Call:
    request = "Answer from what you can make out, and do not guess at detail too small to see. "
    request += f'Write "{FINAL}" and then {_form(contract)}.'
    return _call(
        "glance", [views.overview(contract.size)], 8192, rewriting.for_overview(contract), _WHOLE_FRAME, request
    )


def propose(contract: Contract, least: int, most: int) -> Call:
    wanted = f"{least} to {most} points, at least 150 apart, where a closer look would help most"
    if contract.paired:
        wanted = "exactly 2 points, one on each of the two things that it compares, in the order that it names them"
    return _call(
        "propose",
        [views.overview(contract.size)],
        256,
        "This image is {} x {} pixels. The question to be answered later is:".format(*contract.size),
        rewriting.for_overview(contract),
        f"Do not answer it yet. Choose {wanted}. {_WHOLE_FRAME} Reply with only a JSON list, [[x, y], ...].",
    )


def observe(contract: Contract, view: View, side: str) -> Call:
    real = view.footprint(contract.size)
    notes = ["This view is a close look at part of a larger image. Judge only what it shows."]
    question = rewriting.for_view(contract, view)
    if contract.answer in (AnswerType.BOX, AnswerType.BOXES) or "[" in question or "(of 1000)" in question:
        notes.append(_VIEW_FRAME)
    if view.kind == "tile" and contract.situation is not Situation.REGION:
        extent = bracketed(views.overview(contract.size).to_units(real))
        notes.append(
            f"Numbers in the question, though, are on the whole image's 0 to 1000, where this view is {extent}."
        )
    if real != view.frame:
        notes.append(f"Only {bracketed(view.to_units(real))} of its 0 to 1000 is image; the rest is black padding.")
    if side:
        notes.append(
            f"It shows {side}, the {'first' if side == 'A' else 'second'} of the two places that the question names."
        )
    request = f"Reply with only {_form(contract, upright=view.kind == 'tile')}"
    if contract.situation is Situation.DIFFERENCE:
        request += f": the count for {side} alone, not the difference"
    elif contract.answer in (AnswerType.BOX, AnswerType.BOXES):
        request += ", or null if there is none here"
    elif contract.answer is not AnswerType.COUNT and contract.situation is not Situation.TARGET:
        request += ", or null if this view cannot tell"
    return _call("observe", [view], 4096 if view.kind == "exact" else 512, " ".join(notes), question, f"{request}.")


def operands(state: State) -> Call:
    first, second = (_footprint(observation, state.contract) for observation in state.observations)
    return _call(
        "operands",
        [_overview(state), *(observation.view for observation in state.observations)],
        96,
        f"The pictures are the whole image, view A at {first} and view B at {second}. {_WHOLE_FRAME}",
        rewriting.for_overview(state.contract),
        'Count each side, and do not subtract. Reply with only JSON, {"count_a": integer, "count_b": integer}, '
        "with null for a count that you cannot make.",
    )


def audit(state: State) -> Call:
    contract = state.contract
    lines = [
        f"View {one.number} at {_footprint(one, contract)}: {json.dumps(_registered(one, contract)[:_AUDIT_EXCERPT])}"
        for one in state.observations
    ]
    return _call(
        "audit",
        [_overview(state)],
        512,
        "This question is about an image of {} x {} pixels, and its numbers are pixels:".format(*contract.size),
        contract.question,
        f"This {contract.situation} question wants {_form(contract)}. The views so far follow. {_WHOLE_FRAME}",
        "\n".join(lines),
        "Do not answer the question. Say whether one specific gap is left: detail (a place in a view, too small or "
        "crowded to read) or coverage (a place that no view shows). Mere doubt is no gap. Reply with only JSON: "
        '{"decision": "stop" or "look", "gap": "detail" or "coverage", "description": a few words, '
        '"views": [view numbers], "box": [x1, y1, x2, y2], "point": [x, y]}',
    )


def compose(state: State) -> Call:
    contract = state.contract
    coverage = "unknown" if not state.coverage else "complete" if min(state.coverage) == 1 else "partial"
    evidence = [_evidence(one, contract) for one in (state.glance, *state.observations) if one]
    advice = [
        "A view speaks only for its footprint, and what no view saw may still be there.",
        f"Coverage of what was asked is {coverage}.",
        "The views are outlined and numbered in the picture." * contract.marked,
        _ADVICE[contract.answer],
        "For the layout of the scene, trust the whole image over the views." * (contract.situation is Situation.LAYOUT),
        _TILE_ADVICE * bool(state.tiles),
    ]
    return _call(
        "compose",
        [_overview(state)],
        1024,
        f"Evidence for a {contract.situation} question about this image. {_WHOLE_FRAME}",
        "\n".join(map(json.dumps, evidence)),
        " ".join(filter(None, advice)),
        rewriting.for_overview(contract),
        f'Reason briefly. End with "{FINAL}" and then {_form(contract)}.',
    )


def _footprint(observation: Observation, contract: Contract) -> str:
    return bracketed(views.overview(contract.size).to_units(observation.view.footprint(contract.size)))


def _registered(observation: Observation, contract: Contract) -> str:
    if observation.value is Missing.INVALID:
        return observation.text
    return "nothing here" if observation.value is Missing.ABSENT else written(observation.value, contract, places=2)


def _evidence(observation: Observation, contract: Contract) -> Json:
    view, whole = observation.view, views.overview(contract.size)
    entry: Json = {"from": f"{view.kind} {observation.number}" if observation.number else "first glance"}
    entry |= {"side": observation.side} if observation.side else {}
    entry["footprint"] = _footprint(observation, contract)
    if observation.value is not Missing.INVALID:
        if (
            isinstance(observation.value, tuple)
            and not contract.oriented
            and any(len(s) == 8 for s in observation.value)
        ):
            entry["as_seen"] = [bracketed(whole.to_units(shape), 2) for shape in observation.value]
        return entry | {"answer": _registered(observation, contract)}
    if contract.answer in (AnswerType.BOX, AnswerType.BOXES):
        entry["its_0_to_1000_spans"] = bracketed(Rect(*whole.to_units(view.frame)))
    return entry | {"unread_reply": observation.text[:_COMPOSE_EXCERPT]}
