"""A table as CSV, Markdown or LaTeX, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from etils import epath

from oddgrid.io import files, terminal
from oddgrid.io.terminal import Table, printable

_NUMBER = re.compile(r"[-+]?[0-9.]+")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
}


def as_csv(table: Table) -> str:
    def inert(cell: str) -> str:  # A spreadsheet would run it as a formula.
        return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(inert, map(printable, row)) for row in [table.columns, *table.rows]
    )
    return text.getvalue()


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(text))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    rule = "|---|" + "---:|" * (len(table.columns) - 1)
    grid = "\n".join([line(table.columns), rule, *map(line, table.rows)])
    return "\n\n".join([escaped(table.title), grid, *map(escaped, table.notes)]) + "\n"


def as_latex(table: Table) -> str:
    """Needs the booktabs and graphicx packages. It is shrunk if it is wider than the text."""

    def escaped(text: str) -> str:
        """pdfLaTeX stops at a character that it has no font for, so that becomes its code point."""
        return "".join(
            _LATEX.get(sign, sign if _is_latin(sign) else f"(U+{ord(sign):04X})") for sign in _one_line(text)
        )

    head, *body = (" & ".join(map(escaped, cells)) + r" \\" for cells in [table.columns, *table.rows])
    grid = [rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}", r"\toprule", head, r"\midrule", *body]
    caption = rf"\caption{{{escaped(' '.join([f'{table.title}.', *table.notes]))}}}"
    fitted = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    return "\n".join([r"\begin{table}", caption, fitted, *grid, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _is_latin(sign: str) -> bool:
    return sign.isascii() or ("\u00c0" <= sign <= "\u00ff" and sign not in "\u00d0\u00de\u00f0\u00fe")


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


FORMATS: dict[str, Callable[[Table], str]] = {"csv": as_csv, "md": as_markdown, "tex": as_latex}


def save(table: Table, folder: epath.Path, name: str) -> None:
    """Writes the table in every format, and says where."""
    for suffix, write in FORMATS.items():
        files.write_atomically(path := folder / f"{name}.{suffix}", write(table))
    terminal.say(f"\nThe table is in {path}, and beside it in the other formats.")
