"""The shell of `report.html`: one file that opens offline, with all text escaped."""

import base64
import contextlib
import hashlib
import importlib.resources
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from PIL import Image

from oddgrid.io.errors import UserError
from oddgrid.io.files import Json, flatten, write_atomically
from oddgrid.io.paths import PathLike
from oddgrid.io.terminal import Table

_LONGEST_TEXT = 2000  # One runaway reply can run to megabytes.


@dataclass(frozen=True)
class Picture:
    title: str
    png: bytes
    note: str = ""


@dataclass(frozen=True)
class Mark:
    kind: str  # "truth", "answer" or "looked".
    box: Sequence[float]  # Left, top, right and bottom, as shares of the picture.


@dataclass(frozen=True)
class Figure:
    jpeg: bytes
    caption: str = ""
    detail: str = ""  # Folded away under the caption.
    marks: Sequence[Mark] = ()


@dataclass(frozen=True)
class Card:
    title: str
    tags: Mapping[str, str]  # Each name becomes a filter.
    facts: Mapping[str, str | None]
    figures: Sequence[Figure] = ()


@dataclass(frozen=True)
class Gallery:
    """The browser builds one page of cards at a time, so thousands cost little."""

    title: str
    cards: Sequence[Card]
    note: str = ""
    wide: bool = False  # One card to a row.


Section = Table | Picture | Gallery


def thumbnail(image: Image.Image, side: int) -> bytes:
    small = image.copy()
    small.thumbnail((side, side))
    small.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return jpeg.getvalue()


def thumbnails(loaders: Iterable[Callable[[], Image.Image]], side: int) -> list[Figure]:
    """Without any image that cannot be read. The run has said why, and its report is still wanted."""
    figures = []
    for load in loaders:
        with contextlib.suppress(UserError):
            figures.append(Figure(thumbnail(load(), side)))
    return figures


def write_page(path: PathLike, title: str, sections: Sequence[Section], *, settings: Mapping[str, Any]) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("oddgrid.report", ""), autoescape=True)
    templates.filters |= {"base64": _base64, "gallery_data": _gallery_data}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = importlib.resources.files("oddgrid.report").joinpath("gallery.js").read_text("utf-8")
    page = templates.get_template("page.html.jinja").render(
        title=title,
        sections=sections,
        settings=flatten(settings),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    write_atomically(path, page)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _short(text: str) -> str:
    return (
        text
        if len(text) <= _LONGEST_TEXT
        else f"{text[:_LONGEST_TEXT]} [and {len(text) - _LONGEST_TEXT:,} more characters]"
    )


def _gallery_data(gallery: Gallery) -> Json:
    """Cards with pictures first. A picture that several show is stored once."""
    images: dict[bytes, int] = {}
    cards = [
        {
            "title": card.title,
            "tags": dict(card.tags),
            "facts": [(name, _short(text)) for name, text in card.facts.items() if text is not None],
            "figures": [
                {
                    "image": images.setdefault(figure.jpeg, len(images)),
                    "caption": _short(figure.caption),
                    "detail": _short(figure.detail),
                    "marks": [(mark.kind, *(round(edge, 4) for edge in mark.box)) for mark in figure.marks],
                }
                for figure in card.figures
            ],
        }
        for card in sorted(gallery.cards, key=lambda card: not card.figures)
    ]
    return {"cards": cards, "images": list(map(_base64, images)), "perPage": 5 if gallery.wide else 12}
