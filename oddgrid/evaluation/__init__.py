"""Evaluates a model on a benchmark, into a folder. It also has the names that one of your own is written in."""

from oddgrid.evaluation.benchmark import Benchmark
from oddgrid.evaluation.comparison import compare
from oddgrid.evaluation.runner import evaluate, score_predictions
from oddgrid.io.registry import BenchmarkEntry
from oddgrid.rollout import Call, Episode, one_question, single_call

__all__ = [
    "Benchmark",
    "BenchmarkEntry",
    "Call",
    "Episode",
    "compare",
    "evaluate",
    "one_question",
    "score_predictions",
    "single_call",
]
