"""The question that goes with a grid, and the reply that answers it."""

from pathlib import Path

from oddgrid.bench.records import Record
from oddgrid.io.errors import unknown
from oddgrid.io.templates import fill, read_template

_TASK = (
    "The image shows a grid with {rows} rows and {columns} columns. All its items are alike except one, "
    "which differs from the rest in {attributes}.\n"
    "Find that item. Rows are numbered from the top and columns from the left, so the top-left item is at "
    "Row 1, Column 1.\n"
)
_EXAMPLE = "For example, for the third item of the second row, write \\boxed{Row 2, Column 3}"
_NO_REASONING = "Give no reasoning and no other text."

# As in the paper, training uses a short wording, and the test a longer one that asks for the result alone.
WORDINGS = {
    "short": (
        "In this {rows} by {columns} grid one item differs in {attributes}. "
        "Count from Row 1, Column 1 at the top left. Name it as \\boxed{Row X, Column Y}."
    ),
    "strict": _TASK
    + _NO_REASONING
    + " Reply with its position in exactly this form: \\boxed{Row X, Column Y}\n"
    + _EXAMPLE,
    # It lets a model reason first, which the official test does not.
    "long": _TASK + "End your reply with its position in exactly this form: \\boxed{Row X, Column Y}\n" + _EXAMPLE,
    # For a model that is trained on it, on a CPU, where every token of every step counts.
    "bare": "Which one is odd?",
}
# What each of those becomes for a sequence. The authors have not published theirs.
_FOR_SEQUENCES = {
    WORDINGS["short"]: "One of these {columns} images differs in {attributes}. Name it as \\boxed{Image N}.",
    WORDINGS["strict"]: (
        "These {columns} images are alike except one, which differs from the rest in {attributes}.\n"
        "Find that image. " + _NO_REASONING + " Reply with its number in exactly this form: \\boxed{Image N}\n"
        "For example, for the second image, write \\boxed{Image 2}"
    ),
    WORDINGS["long"]: (
        "These {columns} images are alike except one, which differs from the rest in {attributes}.\n"
        "Find that image, and end your reply with its number in exactly this form: \\boxed{Image N}\n"
        "For example, for the second image, write \\boxed{Image 2}"
    ),
}


def template(wording: str) -> str:
    """One of `WORDINGS`, or the contents of a file."""
    if wording in WORDINGS:
        return WORDINGS[wording]
    if wording.isalpha() and not Path(wording).exists():
        raise unknown("prompt wording", wording, [*WORDINGS, "a template file"])
    return read_template(wording, ("rows", "columns", "attributes"))


def question(record: Record, template: str) -> str:
    """Uses the grid's size and the names of the attributes that differ, and nothing else of the record."""
    *others, last = record.attributes or ("appearance",)
    attributes = f"{', '.join(others)} and {last}" if others else last
    template = _FOR_SEQUENCES.get(template, template) if record.is_sequence else template
    return fill(template, rows=record.grid[0], columns=record.grid[1], attributes=attributes)


def boxed(cell: tuple[int, int], is_sequence: bool = False) -> str:
    if is_sequence:
        return f"\\boxed{{Image {cell[1]}}}"
    return f"\\boxed{{Row {cell[0]}, Column {cell[1]}}}"
