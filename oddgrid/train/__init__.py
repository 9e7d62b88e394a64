"""One trainer for every algorithm and task. `step.py` has the algorithm on one page."""

from oddgrid.envs import Env, Example, Hint, TaskData
from oddgrid.envs.jsonl import read_examples
from oddgrid.train.algorithms import Algorithm, Objective, Scores
from oddgrid.train.algorithms.advantages import group_advantages
from oddgrid.train.algorithms.algorithm import ALGORITHMS
from oddgrid.train.loop import train
from oddgrid.train.run import prepare
from oddgrid.train.settings import Settings
from oddgrid.train.workdir.models import export

__all__ = [
    "ALGORITHMS",
    "Algorithm",
    "Env",
    "Example",
    "Hint",
    "Objective",
    "Scores",
    "Settings",
    "TaskData",
    "export",
    "group_advantages",
    "prepare",
    "read_examples",
    "train",
]
