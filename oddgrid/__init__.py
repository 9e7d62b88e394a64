"""Measure and improve how vision-language models see small things.

The public names are those in each subpackage's `__all__`.
"""

from oddgrid.io.errors import Stopped, UserError

__version__ = "0.1.0"

__all__ = ["Stopped", "UserError", "__version__"]
