"""Records from JSON, JSON Lines, CSV and TSV files, as people and spreadsheets save them."""

import collections
import contextlib
import csv
import io
import itertools
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from oddgrid.io import files
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike

Placed = tuple[str, Json]  # A record, after its place for messages.

_WRAPPERS = ("data", "records", "rows", "items", "examples", "questions", "samples", "predictions", "results")
_MOST_TITLE_ROWS = 20
COMMA_DECIMAL = re.compile(r"-?(?:[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})|0,[0-9]+|[0-9]{1,3}(?:\.[0-9]{3})+,[0-9]+)")
_POINT_DECIMAL = re.compile(r"-?(?:[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})|0\.[0-9]+|[0-9]{1,3}(?:,[0-9]{3})+\.[0-9]+)")
_WITH_UNIT = re.compile(r"(-?[0-9.,]*[0-9])(\s?(?:[%°€]|[^\W\d]{1,3}(?:/[a-z])?))?")
_EITHER = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")


def read_records(path: PathLike, expected: Collection[str] = ("id",)) -> list[Placed]:
    """In a CSV or TSV file, the heading is the first row with the most `expected` names, given in small letters."""
    text = files.read_text(path)
    if PurePosixPath(str(path)).suffix.lower() in (".csv", ".tsv"):
        return _delimited(text, path, expected)
    records = _json(text, path, expected)
    for place, row in records:
        if not isinstance(row, dict):
            raise UserError(f"{place}: expected a JSON object, found {type(row).__name__}.")
    return records


def require_distinct(names: Collection[str], place: object) -> None:
    counts = collections.Counter(name.strip().lower() for name in names if name.strip())
    for name in (name for name, count in counts.items() if count > 1):
        raise UserError(f"{place}: {counts[name]} columns are named {name!r}. Rename all but one.")


def _json(text: str, path: PathLike, expected: Collection[str]) -> list[tuple[str, Any]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else "{}"
    if len(lines) != 1 and first.startswith("{") and (first.endswith("}") or str(path).lower().endswith(".jsonl")):
        return [(f"{path}, line {number}", files.parse_json(line, path, number)) for number, line in lines]
    whole = files.parse_json(text, path)
    if isinstance(whole, dict):
        tables = [key for key, rows in whole.items() if _is_table(rows)]
        is_record = _has_any(whole.keys() - tables, expected)
        tables = [key for key in tables if key.lower() in _WRAPPERS] or [
            key for key in tables if not is_record and _has_any(whole[key][0], expected)
        ]
        require(len(tables) < 2, f"{path}: the records could be in {' or '.join(tables)}. Keep one of them.")
        if whole and not is_record and all(isinstance(row, dict) for row in whole.values()):  # Keyed by id.
            return [
                (f"{path}, record {key!r}", row if _has_any(row, ["id"]) else {"id": key} | row)
                for key, row in whole.items()
            ]
        whole = whole[tables[0]] if tables else whole
    if isinstance(whole, list):
        return [(f"{path}, record {number}", row) for number, row in enumerate(whole, 1)]
    return [(f"{path}, line {lines[0][0]}", whole)]


def _has_any(keys: Iterable[str], names: Collection[str]) -> bool:
    return any(key.strip().lower() in names for key in keys)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _delimited(text: str, path: PathLike, expected: Collection[str]) -> list[Placed]:
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))  # A cell may hold an image.
    stated = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)  # Excel's.
    headings = [(*_heading(text, delimiter, expected), delimiter) for delimiter in (stated[1] if stated else ",\t;|")]
    _, skipped, delimiter = max(headings, key=lambda heading: heading[0])
    rows = iter(_tabbed_rows(text, path)) if delimiter == "\t" else _rows(text, delimiter, path)
    line, names = next(itertools.islice(rows, skipped, None), (1, []))
    require_distinct(names, f"{path}, line {line}")
    records = []
    for line, cells in rows:
        is_whole = not any(name.strip() for name in names[len(cells) :]) and not "".join(cells[len(names) :]).strip()
        require(is_whole, f"{path}, line {line}: it has {len(cells)} cell(s), and the heading has {len(names)}.")
        named = {name.strip(): cell for name, cell in zip(names, cells, strict=False) if name.strip()}
        records.append((f"{path}, line {line}", named))
    if delimiter == ";":  # Spreadsheets choose that where the comma is the decimal mark.
        _use_decimal_points(records)
    return records


def _rows(text: str, delimiter: str, path: PathLike, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each after its line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict)
    try:
        yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: not valid CSV ({error}).") from error


def _tabbed_rows(text: str, path: PathLike) -> list[tuple[int, list[str]]]:
    """Some programs quote the cells of a TSV file. In the files of others, a quotation mark is part of the text."""
    with contextlib.suppress(UserError):
        rows = list(_rows(text, "\t", path))
        if not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
            return rows
        if len({line.count("\t") for line in text.split("\n") if line.strip()}) > 1:  # Its lines are not rows.
            return rows
    return [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _heading(text: str, delimiter: str, expected: Collection[str]) -> tuple[tuple[bool, int, int], int]:
    """How well the delimiter fits, and how many title rows come before the heading."""
    rows = itertools.islice(_rows(text[:1_000_000], delimiter, "", strict=False), _MOST_TITLE_ROWS)
    names = [[name for cell in cells if (name := cell.strip().lower())] for _, cells in rows] or [[]]
    wide = [number for number, own in enumerate(names) if len(own) > 1 and not own[0].startswith(("#", "sep="))]
    known = [number for number in wide if any(name in expected for name in names[number])]
    number = max(known or wide or [0], key=lambda number: len(set(names[number]).intersection(expected)))
    return (bool(known), bool(wide) * -number - (not wide) * _MOST_TITLE_ROWS, len(names[number])), number


def _use_decimal_points(records: list[Placed]) -> None:
    """A cell such as 1,250 follows the other numbers of its column, or else those of the file."""
    cells = [
        (place, row, name, match[1], match[2] or "")
        for place, row in records
        for name in row
        if len(row[name]) < 40 and (match := _WITH_UNIT.fullmatch(row[name].strip()))
    ]
    marks = collections.defaultdict[str, set[str]](set)
    for _, _, name, text, _ in cells:
        for mark, form in ((",", COMMA_DECIMAL), (".", _POINT_DECIMAL)):
            marks[name].update(mark if form.fullmatch(text) else "")
    for place, row, name, text, unit in cells:
        known = marks[name] or set().union(*marks.values())
        if _EITHER.fullmatch(text):
            require(
                len(known) == 1 or (not known and "." in text),
                f"{place}: in {name}, {text} may have a decimal mark or a thousands separator. Write decimal points, "
                "and no separators.",
            )
        if COMMA_DECIMAL.fullmatch(text) or (_EITHER.fullmatch(text) and known == {","}):
            row[name] = text.replace(".", "").replace(",", ".") + unit
