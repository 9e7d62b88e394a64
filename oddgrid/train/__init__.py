"""One trainer for every method and task."""

from oddgrid.train.advantages import group_advantages
from oddgrid.train.curriculum import Curriculum
from oddgrid.train.env import Env
from oddgrid.train.jsonl import read_examples
from oddgrid.train.loop import train
from oddgrid.train.losses import LossSums, Objective, loss_sums
from oddgrid.train.run import prepare
from oddgrid.train.settings import Settings
from oddgrid.train.task import Example, Task, TaskData

__all__ = [
    "Curriculum",
    "Env",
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
