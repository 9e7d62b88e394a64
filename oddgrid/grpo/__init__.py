"""GRPO for any task that gives examples and a reward."""

from oddgrid.grpo.advantages import group_advantages
from oddgrid.grpo.curriculum import Curriculum
from oddgrid.grpo.jsonl import read_examples
from oddgrid.grpo.loop import train
from oddgrid.grpo.losses import LossSums, Objective, loss_sums
from oddgrid.grpo.run import prepare
from oddgrid.grpo.settings import Settings
from oddgrid.grpo.task import Example, Task, TaskData

__all__ = [
    "Curriculum",
    "Example",
    "LossSums",
    "Objective",
    "Settings",
    "Task",
    "TaskData",
    "group_advantages",
    "loss_sums",
    "prepare",
    "read_examples",
    "train",
]
