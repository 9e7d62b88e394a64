"""Measure and improve how vision-language models see small things.

docs/api.md lists the public names.
"""

from typing import TYPE_CHECKING, Any

from oddgrid.io import registry
from oddgrid.io.errors import Stopped, UserError

if TYPE_CHECKING:
    from oddgrid.vqa import load

__version__ = "0.1.0"

__all__ = ["Stopped", "UserError", "__version__", "load"]

registry.register("task", oddgrid="oddgrid.bench.task:OddGridTask", vqa="oddgrid.vqa.task:VqaTask")
registry.register("benchmark", oddgrid="oddgrid.cli.oddgrid_flags:ODDGRID", vqa="oddgrid.cli.vqa_flags:VQA")


def __getattr__(name: str) -> Any:
    """`load` imports JAX, which the commands must configure first."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from oddgrid.vqa import load

    return load
