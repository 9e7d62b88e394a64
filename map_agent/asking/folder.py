"""The folder that `map-agent ask` writes for an answer."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from map_agent.agent import VERSION, SearchState
from map_agent.asking.answers import Answer
from map_agent.imagery import Rect, views
from map_agent.imagery.geometry import Shape, corners, remap
from map_agent.imagery.raster import outline
from map_agent.uhr_micro import traces
from oddgrid.io import files
from oddgrid.io.images import encode_png
from oddgrid.io.terminal import Table
from oddgrid.report.page import write_page
from oddgrid.rollout.episodes import stored_trace

FORMAT_VERSION = 3  # Version 2 has nothing of the sweep or the coverage. Version 1 also lacks the contract.

_CAPTION_LINE = 34
_CAPTION_CHARACTERS = 140


def save(answer: Answer, folder: Path) -> None:
    query, outcome = answer.query, answer.outcome
    stored = {
        "format_version": FORMAT_VERSION,
        "id": str(query.raster.path),
        "size": query.shown.size,
        "origin": query.origin,
        "question": query.question,
        "contract": query.contract.stored,
        **answer.agent.settings,
        "agent_version": VERSION,
        "model": answer.model,
        "response": outcome.response,
        "parsed": answer.value,
        "places": answer.places,
        "coverage": answer.coverage and answer.coverage._asdict(),
        "lower_bound": answer.is_lower_bound,
        "caveats": answer.caveats,
        "error": outcome.error,
        "trace": stored_trace(outcome),
        "planning": stored_trace(answer.planning) if answer.planning else [],
    }
    if query.search and isinstance(outcome.state, SearchState):
        stored |= {"search": query.search.stored, "terrain": outcome.state.terrain.stored}
    files.write_json(folder / "trace.json", stored)
    if not outcome.error:
        files.write_atomically(folder / "answer.png", encode_png(picture(answer)))
        gallery = traces.gallery([stored | {"parsed": _shown_shapes(answer)}], lambda _, view: query.shown.draw(view))
        settings = answer.agent.settings | {"reading": query.reading, "model": answer.model}
        seen = answer.coverage.describe() if answer.coverage else "The model was shown nothing."
        said = f"{len(answer.places):,} box(es)" if isinstance(answer.value, tuple) else answer.text
        summary = Table(
            "Answer", ["answer", "calls"], [[said, str(len(outcome.turns))]], [query.reading, seen, *answer.caveats]
        )
        write_page(folder / "report.html", query.question, [summary, gallery], settings=settings)


def picture(answer: Answer) -> Image.Image:
    """The overview, with an agent's close looks in white and its findings in red, above the question and answer."""
    raster, shown = answer.query.shown, dict.fromkeys(view for turn in answer.outcome.turns for view in turn.call.views)
    looked = [] if answer.findings else [view.footprint(raster.size) for view in shown if view.is_crop]
    overview = views.marked_overview(raster.size, looked)
    image, canvas = raster.draw(overview), Rect.of(overview.canvas)
    page = Image.new("RGB", (max(image.width, 1000), image.height + 2 * _CAPTION_LINE + 12), "white")
    page.paste(image)
    pen = ImageDraw.Draw(page)
    for shape in _shown_shapes(answer):
        drawn = remap(corners(shape), overview.frame, canvas)
        pen.polygon(drawn, outline="red", width=2)
        outline(page, [Rect.around(drawn).grown(14)], "red")  # The box itself may be a few pixels.
    for shape in answer.findings.landmarks if answer.findings else ():
        outline(page, [Rect.around(remap(corners(shape), overview.frame, canvas)).grown(20)], "deepskyblue")
    is_bound = answer.is_lower_bound and not isinstance(answer.value, tuple)
    for number, line in enumerate((f"Q: {answer.query.question}", f"A: {'at least ' * is_bound}{answer.text}")):
        place = 8, image.height + 8 + number * _CAPTION_LINE
        pen.text(place, " ".join(line.split())[:_CAPTION_CHARACTERS], "black", ImageFont.load_default(24))
    return page


def _shown_shapes(answer: Answer) -> list[Shape]:
    shapes, origin = answer.places, answer.query.origin
    return [tuple(value - origin[index % 2] for index, value in enumerate(shape)) for shape in shapes]
