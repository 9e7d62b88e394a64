"""The trace viewer: each question's overview, and every crop with its prompt and reply."""

import contextlib
import json
import math
import statistics
from collections.abc import Callable, Sequence

from PIL import Image

from map_agent.imagery import Rect, View, views
from map_agent.imagery.geometry import bracketed, remap
from map_agent.uhr_micro import diagnosis
from oddgrid.evaluation.benchmark import even_sample
from oddgrid.io.errors import UserError
from oddgrid.io.files import Json
from oddgrid.report.page import Card, Figure, Gallery, Mark, thumbnail

# Decoding a scene takes seconds and a trace has many pictures, so only so many are drawn.
_MOST_SCENES, _MOST_TRACES, _MOST_CALLS = 24, 160, 1500
_MOST_TURNS = 48  # Of one trace. Those with the longest replies are shown, since most tiles of a sweep are empty.
_OVERVIEW_SIDE, _CROP_SIDE = 720, 192
_UNIT = Rect(0, 0, 1, 1)

Draw = Callable[[str, View], Image.Image]  # From a row's id and a view.


def gallery(rows: Sequence[Json], draw: Draw) -> Gallery:
    scenes = set(even_sample(list(dict.fromkeys(row.get("image") for row in rows)), lambda _: "", _MOST_SCENES, 0))
    eligible = [row for row in rows if row.get("image") in scenes]
    figures, drawn = {}, dict[tuple[str | None, View], bytes]()
    calls = statistics.fmean(min(len(row.get("trace", ())), _MOST_TURNS) for row in eligible)
    count = min(_MOST_TRACES, math.ceil(_MOST_CALLS / max(calls, 1)))
    for row in even_sample(eligible, lambda row: row.get("task", ""), count, 0):

        def picture(view: View, side: int, row: Json = row) -> bytes:
            if (key := (row.get("image"), view)) not in drawn:
                drawn[key] = thumbnail(draw(row["id"], view), side)
            return drawn[key]

        with contextlib.suppress(UserError):  # The question's own error says what is wrong with its image.
            figures[row["id"]] = _figures(row, picture)
    note = "On the overview, the crops are white, the truth is green and the answer is red."
    if len(figures) < len(rows):
        note += (
            f" {len(figures)} of the {len(rows)} questions are drawn, and come first; samples.jsonl has every trace."
        )
    return Gallery("Traces", [_card(row, figures.get(row["id"], ())) for row in rows], note, wide=True)


def _card(row: Json, figures: Sequence[Figure]) -> Card:
    facts = {"question": row["question"], "reply": row["response"], "error": row.get("error")}
    if "task" not in row:
        return Card(row["id"], {}, facts, figures)
    tags = {"task": row["task"], "outcome": diagnosis.outcome(row)}
    truth = {"truth": row["answer"]}
    if isinstance(row["parsed"], list | tuple):  # The reply has the protocol's units, and the truth has pixels.
        in_pixels = ", ".join(map(bracketed, row["parsed"])) or "none"
        facts = {"question": row["question"], "reply, in pixels": in_pixels}
        truth = {"truth, in pixels": row["answer"], "the reply as it was written": row["response"]}
    return Card(row["id"], tags, facts | truth | {"query": row.get("query"), "score": f"{row['score']:.2f}"}, figures)


def _figures(row: Json, picture: Callable[[View, int], bytes]) -> list[Figure]:
    size = row["size"][0], row["size"][1]
    found = map(Rect.around, row["parsed"]) if isinstance(row["parsed"], list | tuple) else ()
    boxes = {
        "looked": dict.fromkeys(view.footprint(size) for view in diagnosis.shown(row) if view.is_crop),
        "truth": diagnosis.targets(row) if "task" in row else (),
        "answer": found,
    }
    marks = [Mark(kind, remap(box, Rect.of(size), _UNIT)) for kind, own in boxes.items() for box in own]
    figures = [Figure(picture(views.marked_overview(size, []), _OVERVIEW_SIDE), marks=marks)]
    turns = sorted(enumerate(row.get("trace", ()), 1), key=lambda pair: -len(pair[1]["reply"]))[:_MOST_TURNS]
    for number, turn in sorted(turns, key=lambda pair: pair[0]):
        is_text = isinstance(turn["prompt"], str)  # Of a conversation, the newest view and words are shown.
        view = View.from_stored(turn["views"][0 if is_text else -1]) if turn["views"] else views.overview(size)
        view = view if view.is_crop else views.marked_overview(size, view.marks)
        prompt = turn["prompt"] if is_text else _words(turn["prompt"][-1])
        odds = zip(turn.get("choices", ()), turn.get("odds", ()), strict=False)  # There are none if it was unreadable.
        reply = ", ".join(f"{choice} {share:.0%}" for choice, share in odds) or json.dumps(
            turn["reply"], ensure_ascii=False
        )
        figures.append(Figure(picture(view, _CROP_SIDE), f"{number}. {turn['purpose']}: {reply}", prompt))
    return figures


def _words(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part for part in content if isinstance(part, str))
