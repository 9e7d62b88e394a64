"""OddGridBench: find the one icon in a grid that differs from the others."""

from oddgrid.bench.benchmark import OddGridBenchmark
from oddgrid.bench.builder import OddGridBench, OddGridConfig
from oddgrid.bench.difficulty import difficulty
from oddgrid.bench.export import write_released
from oddgrid.bench.from_images import FromImages
from oddgrid.bench.ranges import Ranges
from oddgrid.bench.records import Differences, Record
from oddgrid.bench.replies import is_correct, keeps_format, predicted_cell
from oddgrid.bench.reward import distance_reward, total_reward
from oddgrid.bench.sources import Generated, Released
from oddgrid.bench.task import OddGridTask

__all__ = [
    "Differences",
    "FromImages",
    "Generated",
    "OddGridBench",
    "OddGridBenchmark",
    "OddGridConfig",
    "OddGridTask",
    "Ranges",
    "Record",
    "Released",
    "difficulty",
    "distance_reward",
    "is_correct",
    "keeps_format",
    "predicted_cell",
    "total_reward",
    "write_released",
]
