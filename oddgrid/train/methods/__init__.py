"""A method is data and a loss: it says which replies to collect for each prompt, and how to weigh their tokens."""

from oddgrid.train.methods.base import Method
from oddgrid.train.methods.exact import Exact
from oddgrid.train.methods.grpo import Dapo, DrGrpo, Grpo
from oddgrid.train.methods.sft import Sft

METHODS: dict[str, type[Method]] = {
    "grpo": Grpo,
    "gspo": Grpo,  # They differ only in `loss_sums`.
    "dapo": Dapo,
    "dr_grpo": DrGrpo,
    "exact": Exact,
    "sft": Sft,
}
