"""One question about one image, outside any benchmark."""

import json
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from map_agent.agent import AnswerType, read_contract
from map_agent.agent.replies import payload
from map_agent.imagery import Raster, Rect, views
from map_agent.imagery.geometry import bracketed, corners, remap
from map_agent.imagery.raster import outline
from map_agent.uhr_micro import traces
from map_agent.uhr_micro.agents import Agent
from map_agent.uhr_micro.lenient import parse_leniently
from map_agent.uhr_micro.parser import Parsed, parse
from map_agent.uhr_micro.protocols import Frame, register, register_leniently
from map_agent.uhr_micro.tasks import Kind
from oddgrid.io import files
from oddgrid.io.errors import UserError
from oddgrid.io.images import encode_png
from oddgrid.report.page import write_page
from oddgrid.rollout import Episode, Model, Outcome, run_episodes
from oddgrid.rollout.episodes import stored_trace

FORMAT_VERSION = 1

_KINDS = {
    AnswerType.COUNT: Kind.COUNT,
    AnswerType.CHOICE: Kind.CHOICE,
    AnswerType.BOX: Kind.BOX,
    AnswerType.BOXES: Kind.BOXES,
}
_CAPTION_LINE = 34
_CAPTION_CHARACTERS = 140


@dataclass(frozen=True)
class Answer:
    raster: Raster
    question: str
    agent: Agent
    model: files.Json
    outcome: Outcome
    value: Parsed | None  # Boxes are in source pixels. None if the reply is free text, or could not be read.

    @property
    def caveat(self) -> str | None:
        """Set if the value is a forgiving reading, which may have picked the wrong part of the reply."""
        kind, reply = kind_of(self.question), self.outcome.response or ""
        strict = parse(reply, kind) if kind else None
        if isinstance(strict, tuple):
            strict = register(strict, Frame(self.raster.size))[1]
        if self.value is None or strict is not None:
            return None
        return (
            f"The reply was not in the form asked for, and was read leniently: {json.dumps(reply, ensure_ascii=False)}"
        )

    @property
    def text(self) -> str:
        if isinstance(self.value, tuple):
            return "\n".join(map(bracketed, self.value)) or "None found."
        reply = payload(self.outcome.response or "")
        if self.value is None and kind_of(self.question):
            return f"No usable answer. The model said: {json.dumps(reply, ensure_ascii=False)}"
        return reply if self.value is None else str(self.value)

    def picture(self) -> Image.Image:
        """The overview, with the views in white, what was found in red, and the question and answer below."""
        shown = dict.fromkeys(view for turn in self.outcome.turns for view in turn.call.views)
        looked = [view for view in shown if view.is_crop]
        overview = views.marked_overview(self.raster.size, [view.footprint(self.raster.size) for view in looked])
        image, canvas = self.raster.draw(overview), Rect.of(overview.canvas)
        page = Image.new("RGB", (max(image.width, 1000), image.height + 2 * _CAPTION_LINE + 12), "white")
        page.paste(image)
        pen = ImageDraw.Draw(page)
        for shape in self.value if isinstance(self.value, tuple) else ():
            drawn = remap(corners(shape), overview.frame, canvas)
            pen.polygon(drawn, outline="red", width=2)
            outline(page, [Rect.around(drawn).grown(14)], "red")  # The box itself may be a few pixels.
        for number, line in enumerate((f"Q: {self.question}", f"A: {self.text}")):
            place = 8, image.height + 8 + number * _CAPTION_LINE
            pen.text(place, " ".join(line.split())[:_CAPTION_CHARACTERS], "black", ImageFont.load_default(24))
        return page

    def save(self, folder: Path) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "id": str(self.raster.path),
            "size": self.raster.size,
            "question": self.question,
            **self.agent.settings,
            "model": self.model,
            "response": self.outcome.response,
            "parsed": self.value,
            "error": self.outcome.error,
            "trace": stored_trace(self.outcome),
        }
        files.write_json(folder / "trace.json", stored)
        if not self.outcome.error:
            files.write_atomically(folder / "answer.png", encode_png(self.picture()))
            gallery = traces.gallery([stored], lambda _, view: self.raster.draw(view))
            write_page(
                folder / "report.html", self.question, [gallery], settings=self.agent.settings | {"model": self.model}
            )


def kind_of(question: str) -> Kind | None:
    return _KINDS.get(read_contract(question, (1, 1)).answer)


def ask(raster: Raster, question: str, model: Model, agent: str = "map", budget: int | None = None) -> Answer:
    """The reply is read by the official parser, and where that fails by the lenient one."""
    frame, kind, chosen = Frame(raster.size), kind_of(question), Agent(agent, budget)
    try:
        episode = Episode(str(raster.path), *chosen.start(question, kind, frame), draw=raster.draw)
    except ValueError as error:
        raise UserError(f"In the question, {error}.") from error
    (outcome,) = run_episodes([episode], model)
    value = None
    if kind and outcome.response:
        value = parse(outcome.response, kind)
        value = parse_leniently(outcome.response, kind, question) if value is None else value
        if isinstance(value, tuple) and value:
            value = register_leniently(value, frame) or None
    return Answer(raster, question, chosen, model.settings, outcome, value)
