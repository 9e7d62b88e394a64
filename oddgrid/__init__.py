"""Measure and improve how vision-language models see small things.

The public names are those in each subpackage's `__all__`.
"""

from typing import TYPE_CHECKING, Any

from oddgrid.io.errors import Stopped, UserError

if TYPE_CHECKING:
    from oddgrid.vqa import load

__version__ = "0.1.0"

__all__ = ["Stopped", "UserError", "__version__", "load"]


def __getattr__(name: str) -> Any:
    """`load` imports JAX, which the commands must configure first."""
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from oddgrid.vqa import load

    return load
