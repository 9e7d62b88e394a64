"""One evaluation loop for every benchmark, agent and model."""

from oddgrid.evaluation.benchmark import Benchmark, BenchmarkEntry
from oddgrid.evaluation.comparison import compare
from oddgrid.evaluation.endpoint import EndpointModel
from oddgrid.evaluation.episodes import Call, Episode, Outcome, Turn, replay, run_episodes, single_call
from oddgrid.evaluation.jax_model import JaxModel
from oddgrid.evaluation.models import Model, Reply, Request
from oddgrid.evaluation.page import Card, Figure, Gallery, Mark, Picture, Section
from oddgrid.evaluation.runner import evaluate, score_predictions
from oddgrid.runtime.terminal import Table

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
    "Table",
    "Turn",
    "compare",
    "evaluate",
    "replay",
    "run_episodes",
    "score_predictions",
    "single_call",
]
