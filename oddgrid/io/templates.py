"""Prompt templates. `{name}` is a field; any other brace is text, so that `\\boxed{Row X}` needs no escaping."""

import re
from collections.abc import Collection

from oddgrid.io.errors import UserError, require, unknown
from oddgrid.io.files import read_text, resolve
from oddgrid.io.paths import PathLike

_FIELD = re.compile(r"(?<!\\boxed)\{(\w+)\}")


def read_template(path: PathLike, fields: Collection[str]) -> str:
    template = read_text(resolve(path)).strip()
    require(template, f"{path}: the template is empty.")
    for number, line in enumerate(template.split("\n"), 1):
        for name in fields_of(line):
            if name.lower() not in fields:
                raise UserError(f"{path}, line {number}: {unknown('field', name, fields)}")
    return template


def fields_of(template: str) -> list[str]:
    # Braces after a LaTeX command, as in \boxed{answer}, are not a mistyped field.
    return _FIELD.findall(re.sub(r"\\[A-Za-z]+\{", "", template))


def fill(template: str, **values: object) -> str:
    return _FIELD.sub(lambda match: str(values.get(match[1].lower(), match[0])), template)
