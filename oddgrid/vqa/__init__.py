"""Users' own image-question-answer data, in the layouts of other trainers and harnesses: to train on and to test on."""

from oddgrid.vqa.assistant import Assistant, Ranked, load
from oddgrid.vqa.benchmark import VqaBenchmark
from oddgrid.vqa.columns import Columns
from oddgrid.vqa.records import Record, read_records
from oddgrid.vqa.rewards import Rewards
from oddgrid.vqa.shipped import box_iou, exact_match, multiple_choice, number, tagged_format
from oddgrid.vqa.task import VqaTask

__all__ = [
    "Assistant",
    "Columns",
    "Ranked",
    "Record",
    "Rewards",
    "VqaBenchmark",
    "VqaTask",
    "box_iou",
    "exact_match",
    "load",
    "multiple_choice",
    "number",
    "read_records",
    "tagged_format",
]
