"""A question that has been read and checked against its image. Making one needs no model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import shapely

from map_agent.agent import AnswerType, Contract, read_contract, rewriting
from map_agent.agent.search.query import Result, SearchQuery
from map_agent.agent.wording import COORDINATES, coordinates
from map_agent.asking import places
from map_agent.imagery import Raster
from map_agent.imagery.area import AreaRaster
from map_agent.imagery.geometry import Shape, bracketed
from oddgrid.io.errors import UserError, require
from oddgrid.reading import read_options

FLAGS = (
    "State it with flags instead: --object=NOUN, --answer=count, box, boxes, exists, distance, direction or density, "
    "and any of --area, --near=NOUN|X,Y, --within=100m, --side=north, --longer_than=10m and --attribute=red."
)

_YEAR = r"(?:19|20)[0-9]{2}\b(?! ?(?:k?m|px|pixels|and [0-9]+ ?(?:k?m|px|pixels)))"
_TWO_DATES = re.compile(
    r"\b(?:(?:has|have|had|what) (?:\w+ )?changed|changes? (?:between|since|from|over)|(?:dis)?appeared|newly"
    rf"|before and after|(?:since|between|than in|compared (?:to|with)) (?:{_YEAR}|last|then)"
    r"|(?:two|both|first|second|earlier|later|older|newer|previous) (?:images?|scenes?|photos?|dates?))\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Query:
    raster: Raster  # The whole image.
    shown: Raster  # What the agent sees: the same, or the area of interest.
    question: str  # As the user put it.
    contract: Contract  # The coordinates in its question are pixels of `shown`.
    notes: tuple[str, ...] = ()
    polygons: Mapping[str, shapely.Geometry] = field(default_factory=dict)  # Of `--area`, in the whole image's pixels.
    search: SearchQuery | None = None  # What the search is to do, once that is known.

    @property
    def reading(self) -> str:
        """How the question was understood, for the user to check."""
        sentences = [f"Read as asking for {self.contract.describe()}."]
        if self.search:
            within = (
                f", in the area that was given, which spans the pixels {bracketed(self.area.bounds)}"
                if self.polygons
                else ""
            )
            sentences = [f"Read as: {self.search.describe()}{within}."]
        elif isinstance(self.shown, AreaRaster):
            sentences.append(
                "The image is cut to the area, {} x {} pixels from ({}, {}).".format(*self.shown.size, *self.origin)
            )
        return " ".join([*sentences, *self.notes])

    @property
    def origin(self) -> tuple[int, int]:
        return self.shown.origin if isinstance(self.shown, AreaRaster) else (0, 0)

    @property
    def area(self) -> shapely.Geometry:
        """What was asked about, in the whole image's pixels."""
        image, regions = (
            shapely.box(0, 0, *self.raster.size),
            self.search.regions if self.search else self.contract.given,
        )
        parts = list(self.polygons.values()) or [shapely.box(*box) for box in regions]
        return image & shapely.union_all(parts) if parts else image

    def to_source(self, shape: Shape) -> Shape:
        return tuple(value + self.origin[index % 2] for index, value in enumerate(shape))


def pose(
    raster: Raster,
    question: str | None = None,
    answer: AnswerType | str | None = None,
    *,
    area: str | Sequence[float] | None = None,
    crs: str | None = None,
    object: str | Sequence[str] = (),
    **conditions: Any,
) -> Query:
    """Reads a question, or the `object` and conditions that stand for one, and checks it against its image.

    All are as the flags of `map-agent ask`. With a question, `answer` overrides the type that its wording suggests.
    """
    conditions = {key: value for key, value in conditions.items() if value is not None}
    area = ",".join(map(str, area)) if isinstance(area, list | tuple) else area
    polygons = {} if area is None else places.read_area(str(area), raster, crs)
    shown = AreaRaster(raster, shapely.union_all(list(polygons.values()))) if polygons else raster
    answer = "boxes" if answer is AnswerType.BOXES else answer
    if object:
        require(not question, "Give a question or --object, not both.")
        search, notes = _stated(raster, object, str(answer or "count"), conditions, crs)
        contract = Contract(search.describe(), raster.size, search.answer_type)
        return Query(
            raster, raster, f"{contract.question[0].upper()}{contract.question[1:]}.", contract, notes, polygons, search
        )

    require(not conditions, f"--{next(iter(conditions), '')} goes with --object, and not with a question.")
    if not (question and question.strip()):
        raise UserError("The question is empty.")
    require(
        not _TWO_DATES.search(question),
        f"Each image is read alone, so two dates cannot be compared. Ask about each. {FLAGS}",
    )
    require(not answer or answer.upper() in AnswerType.__members__, f"--answer={answer} goes with --object.")
    for match in COORDINATES.finditer(question):
        require(len(coordinates(match[0])) % 2 == 0, f"In the question, the coordinates {match[0]} are odd in number.")
    text, conversions = question, list[str]()
    if polygons:
        has_line = any(map(rewriting.read_limit, rewriting.THRESHOLD.finditer(question)))
        require(
            not (COORDINATES.search(question) or has_line),
            "Give the place either with --area or in the question, not in both.",
        )
    else:
        text, conversions = places.in_pixels(question, raster, crs)
    try:
        contract = read_contract(text, shown.size, AnswerType[answer.upper()] if answer else None)
    except ValueError as error:
        raise UserError(f"In the question, {error}.") from error
    require(
        contract.answer is not AnswerType.CHOICE or read_options(contract.question),
        "A choice needs lettered options in the question, as in: Which is it? A. a ship B. a barge",
    )
    return Query(raster, shown, question, contract, tuple(conversions), polygons)


def _stated(
    raster: Raster, objects: str | Sequence[str], answer: str, conditions: dict[str, Any], crs: str | None
) -> tuple[SearchQuery, tuple[str, ...]]:
    keys, notes = dict(conditions), list[str]()
    if "near" in keys:
        keys["near"], notes = places.read_place(keys["near"], raster, crs)
    elif "side" in keys:
        keys["toward" if answer == Result.OUTERMOST else "part"] = keys.pop("side")
    if answer == Result.BOX and "near" in keys:
        answer = Result.NEAREST
    try:
        return SearchQuery.read({"objects": objects, "result": answer, **keys}), tuple(notes)
    except ValueError as error:
        raise UserError(f"That query cannot be run: {error}.") from error
