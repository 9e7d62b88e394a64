"""The shipped algorithms, and how a config's `objective` names one or mixes their parts."""

from oddgrid.train.algorithms.algorithm import Algorithm
from oddgrid.train.algorithms.losses import Scores
from oddgrid.train.algorithms.objective import Objective

__all__ = ["Algorithm", "Objective", "Scores"]
