"""Tasks: examples, an episode for each, and rewards. Training, validation and evaluation all `play` them."""

from oddgrid.envs.env import Env
from oddgrid.envs.examples import Example, TaskData
from oddgrid.envs.hints import Hint
from oddgrid.envs.playing import Group, grade, play

__all__ = ["Env", "Example", "Group", "Hint", "TaskData", "grade", "play"]
