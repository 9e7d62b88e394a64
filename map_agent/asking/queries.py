"""A question that has been read and checked against its image. Making one needs no model."""

from dataclasses import dataclass

import shapely

from map_agent.agent import AnswerType, Contract, read_contract, rewriting
from map_agent.agent.wording import COORDINATES, coordinates
from map_agent.asking import places
from map_agent.imagery import Raster
from map_agent.imagery.area import AreaRaster
from map_agent.imagery.geometry import Shape
from oddgrid.io.errors import UserError, require
from oddgrid.reading import read_options


@dataclass(frozen=True)
class Query:
    raster: Raster  # The whole image.
    shown: Raster  # What the agent sees: the same, or the area of interest.
    question: str  # As the user put it.
    contract: Contract  # The coordinates in its question are pixels of `shown`.
    notes: tuple[str, ...] = ()

    @property
    def reading(self) -> str:
        """How the question was understood, for the user to check."""
        within = ""
        if isinstance(self.shown, AreaRaster):
            within = " The image is cut to the area, {} x {} pixels from ({}, {}).".format(
                *self.shown.size, *self.origin
            )
        return " ".join([f"Read as asking for {self.contract.describe()}.{within}", *self.notes])

    @property
    def origin(self) -> tuple[int, int]:
        return self.shown.origin if isinstance(self.shown, AreaRaster) else (0, 0)

    @property
    def area(self) -> shapely.Geometry:
        """What was asked about, in the whole image's pixels."""
        if isinstance(self.shown, AreaRaster):
            return self.shown.polygons
        return shapely.union_all([shapely.box(*box) for box in self.contract.given or [(0, 0, *self.raster.size)]])

    def to_source(self, shape: Shape) -> Shape:
        return tuple(value + self.origin[index % 2] for index, value in enumerate(shape))


def pose(
    raster: Raster, question: str, answer: AnswerType | None = None, *, area: str | None = None, crs: str | None = None
) -> Query:
    """Reads a question and checks it against its image, without calling a model.

    `answer` overrides the answer type that the wording suggests. `area` and `crs` are as `--area` and `--crs`.
    """
    require(question.strip(), "The question is empty.")
    for match in COORDINATES.finditer(question):
        require(len(coordinates(match[0])) % 2 == 0, f"In the question, the coordinates {match[0]} are odd in number.")
    shown, notes = raster, list[str]()
    if area is None:
        text, notes = places.in_pixels(question, raster, crs)
    else:
        has_place = COORDINATES.search(question) or any(
            map(rewriting.read_limit, rewriting.THRESHOLD.finditer(question))
        )
        require(not has_place, "Give the place either with --area or in the question, not in both.")
        text, shown = question, AreaRaster(raster, places.read_area(area, raster, crs))
    try:
        contract = read_contract(text, shown.size, answer)
    except ValueError as error:
        raise UserError(f"In the question, {error}.") from error
    require(
        contract.answer is not AnswerType.CHOICE or read_options(contract.question),
        "A choice needs lettered options in the question, as in: Which is it? A. a ship B. a barge",
    )
    return Query(raster, shown, question, contract, tuple(notes))
