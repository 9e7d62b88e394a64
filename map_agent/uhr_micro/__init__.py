"""UHR-Micro: its agents, its data as TFDS has it, and its evaluation."""

from map_agent.questions.dataset import Dataset, Question, read_dataset
from map_agent.questions.protocols import Frame
from map_agent.questions.scoring import Verdict, aggregate, judge
from map_agent.questions.tasks import TASKS
from map_agent.uhr_micro.benchmark import UhrMicroBenchmark
from map_agent.uhr_micro.builder import UhrMicro, UhrMicroConfig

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
    "judge",
    "read_dataset",
]
