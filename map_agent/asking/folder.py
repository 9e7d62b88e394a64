"""The folder that `map-agent ask` writes for an answer."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from map_agent.agent import VERSION
from map_agent.asking.answers import Answer
from map_agent.imagery import Rect, views
from map_agent.imagery.geometry import Shape, corners, remap
from map_agent.imagery.raster import outline
from map_agent.uhr_micro import traces
from oddgrid.io import files
from oddgrid.io.images import encode_png
from oddgrid.report.page import write_page
from oddgrid.rollout.episodes import stored_trace

FORMAT_VERSION = 2  # Version 1 lacks `agent_version`, `contract` and `origin`.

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
        "caveats": answer.caveats,
        "error": outcome.error,
        "trace": stored_trace(outcome),
    }
    files.write_json(folder / "trace.json", stored)
    if not outcome.error:
        files.write_atomically(folder / "answer.png", encode_png(picture(answer)))
        gallery = traces.gallery([stored | {"parsed": _shown_shapes(answer)}], lambda _, view: query.shown.draw(view))
        settings = answer.agent.settings | {"reading": query.reading, "model": answer.model}
        write_page(folder / "report.html", query.question, [gallery], settings=settings)


def picture(answer: Answer) -> Image.Image:
    """The overview, with the views in white, what was found in red, and the question and answer below."""
    raster, shown = answer.query.shown, dict.fromkeys(view for turn in answer.outcome.turns for view in turn.call.views)
    overview = views.marked_overview(raster.size, [view.footprint(raster.size) for view in shown if view.is_crop])
    image, canvas = raster.draw(overview), Rect.of(overview.canvas)
    page = Image.new("RGB", (max(image.width, 1000), image.height + 2 * _CAPTION_LINE + 12), "white")
    page.paste(image)
    pen = ImageDraw.Draw(page)
    for shape in _shown_shapes(answer):
        drawn = remap(corners(shape), overview.frame, canvas)
        pen.polygon(drawn, outline="red", width=2)
        outline(page, [Rect.around(drawn).grown(14)], "red")  # The box itself may be a few pixels.
    for number, line in enumerate((f"Q: {answer.query.question}", f"A: {answer.text}")):
        place = 8, image.height + 8 + number * _CAPTION_LINE
        pen.text(place, " ".join(line.split())[:_CAPTION_CHARACTERS], "black", ImageFont.load_default(24))
    return page


def _shown_shapes(answer: Answer) -> list[Shape]:
    shapes, origin = answer.value if isinstance(answer.value, tuple) else (), answer.query.origin
    return [tuple(value - origin[index % 2] for index, value in enumerate(shape)) for shape in shapes]
