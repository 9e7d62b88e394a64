"""One evaluation loop for every benchmark, agent and model, with the names that a benchmark is written in."""

from oddgrid.evaluation.benchmark import Benchmark
from oddgrid.evaluation.comparison import compare
from oddgrid.evaluation.runner import evaluate, score_predictions
from oddgrid.evaluation.simple import SimpleBenchmark
from oddgrid.io.registry import BenchmarkEntry
from oddgrid.io.terminal import Table
from oddgrid.report.page import Card, Figure, Gallery, Mark, Picture, Section
from oddgrid.rollout.driver import run_episodes
from oddgrid.rollout.endpoint import EndpointModel
from oddgrid.rollout.episodes import Call, Episode, Outcome, Turn, one_question, replay, single_call
from oddgrid.rollout.jax_model import JaxModel
from oddgrid.rollout.models import Model, Reply, Request

__all__ = [
    "Benchmark",
    "BenchmarkEntry",
    "Call",
    "Card",
    "EndpointModel",
    "Episode",
    "Figure",
    "Gallery",
    "JaxModel",
    "Mark",
    "Model",
    "Outcome",
    "Picture",
    "Reply",
    "Request",
    "Section",
    "SimpleBenchmark",
    "Table",
    "Turn",
    "compare",
    "evaluate",
    "one_question",
    "replay",
    "run_episodes",
    "score_predictions",
    "single_call",
]
