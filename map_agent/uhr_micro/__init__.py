"""UHR-Micro: its tasks, the official parser and metrics, and its data."""

from typing import TYPE_CHECKING, Any

from map_agent.uhr_micro.benchmark import UhrMicroBenchmark
from map_agent.uhr_micro.builder import UhrMicro, UhrMicroConfig
from map_agent.uhr_micro.dataset import Dataset, Question, read_dataset
from map_agent.uhr_micro.protocols import Frame
from map_agent.uhr_micro.scoring import Verdict, aggregate, judge
from map_agent.uhr_micro.tasks import TASKS

if TYPE_CHECKING:
    from map_agent.building import build_benchmark

__all__ = [
    "TASKS",
    "Dataset",
    "Frame",
    "Question",
    "UhrMicro",
    "UhrMicroBenchmark",
    "UhrMicroConfig",
    "Verdict",
    "aggregate",
    "build_benchmark",
    "judge",
    "read_dataset",
]


def __getattr__(name: str) -> Any:
    """`build_benchmark` was released under this package, and lives in one that imports this one."""
    if name != "build_benchmark":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from map_agent.building import build_benchmark

    return build_benchmark
