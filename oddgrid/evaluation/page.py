"""The shell of `report.html`: one file that opens offline, with all text escaped."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from oddgrid.runtime.files import flatten, write_atomically
from oddgrid.runtime.paths import PathLike
from oddgrid.runtime.terminal import Table


@dataclass(frozen=True)
class Picture:
    title: str
    png: bytes


def write_page(path: PathLike, title: str, sections: Sequence[Table | Picture], *, settings: Mapping[str, Any]) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("oddgrid.evaluation", ""), autoescape=True)
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = templates.get_template("page.html.jinja").render(title=title, sections=sections, settings=flatten(settings))
    write_atomically(path, page)
