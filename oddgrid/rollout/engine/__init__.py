"""The inference engine: sequences in, and out again as each one ends.

`Engine` steps a `Scheduler` for each replica of the model. A scheduler decides, on the host, what is prefilled and
decoded next and in which `Pages`, and the `Runner` launches that on the devices.
"""

from oddgrid.rollout.engine.engine import Engine, Usage
from oddgrid.rollout.engine.sequences import Opening, Sequence

__all__ = ["Engine", "Opening", "Sequence", "Usage"]
