"""Scores that others have published for the released test split."""

from oddgrid.io.files import Json
from oddgrid.io.terminal import Table

_TASKS = {
    "global count": "Count/GlobalCount",
    "region count": "Count/RegionCount",
    "conditional count": "Count/ConditionalCount",
    "direction": "Relationship/RelationshipRecognition",
    "distance": "Relationship/NearestFarthest",
}
_SCORES = {
    "Qwen3-VL-8B": (23.71, 13.13, 23.45, 65.63, 71.70),
    "InternVL3.5-8B": (33.99, 21.03, 26.31, 43.75, 37.11),
    "MAP, Qwen3-VL-8B": (36.87, 45.09, 24.21, 79.38, 67.92),
    "MAP, InternVL3.5-8B": (43.19, 57.81, 30.86, 44.38, 38.36),
    "HiDe, Qwen2.5-VL-7B": (40.95, 20.20, 40.84, 85.62, 41.51),
    "Gemini-3.1-Pro": (36.67, 20.96, 31.91, 96.25, 84.28),
}


def table(results: Json) -> Table:
    groups = results["groups"]
    ours = [f"{100 * groups[task]['score']:.2f}" if task in groups else "" for task in _TASKS.values()]
    rows = [[f"{name} (published)", *(f"{score:.2f}" for score in scores)] for name, scores in _SCORES.items()]
    note = (
        "Published rows were not measured here. They are from the GeoScope project page (November 2026), which "
        "ran the first two and quotes the rest from the UHR-Micro authors. They cover the whole split, and used "
        "other prompts than this run."
    )
    return Table("Beside published scores (%)", ["", *_TASKS], [["this run", *ours], *rows], [note])
