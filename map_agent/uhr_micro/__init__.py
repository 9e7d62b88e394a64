"""UHR-Micro: its tasks, the official parser and metrics, its data, and benchmarks made from your own labels."""

from map_agent.uhr_micro.benchmark import UhrMicroBenchmark
from map_agent.uhr_micro.builder import UhrMicro, UhrMicroConfig
from map_agent.uhr_micro.building.assembly import build_benchmark
from map_agent.uhr_micro.dataset import Dataset, Question, read_dataset
from map_agent.uhr_micro.protocols import Frame
from map_agent.uhr_micro.scoring import Verdict, aggregate, judge
from map_agent.uhr_micro.tasks import TASKS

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
