"""The released names of the trainer, which now lives in `oddgrid.train`."""

from oddgrid.train import (
    Curriculum,
    Example,
    LossSums,
    Objective,
    Settings,
    Task,
    TaskData,
    group_advantages,
    loss_sums,
    prepare,
    read_examples,
    train,
)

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
