"""Which metrics get a curve, and how one is drawn."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from oddgrid.io.files import Json

_HEALTH = {
    "kl": "KL to the reference",
    "entropy": "entropy per token",
    "flat_groups": "share of zero-variance groups",
    "reply_tokens": "tokens per reply",
    "gradient_norm": "gradient norm",
    "clipped": "share of clipped tokens",
    "legal_share": "probability of a legal reply",
    "loss": "loss",
}
_MOST_HEALTH = 6


def curve_titles(rows: Sequence[Json]) -> dict[str, str]:
    """Titles by metric: the reward's parts, the task's own metrics, and up to six diagnostics (the loss last)."""
    logged = dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
    parts = [key for key in logged if key.startswith(("reward_", "source_reward.")) and key not in _HEALTH]
    health = [key for key in _HEALTH if key in logged][:_MOST_HEALTH] or ["loss"]
    own = {key: key.replace("_", " ") for row in rows for key in row.get("val_metrics", ())}
    return (
        {key: "reward: " + re.sub(r"^(?:source_)?reward[._]", "", key) for key in parts}
        | own
        | {key: _HEALTH[key] for key in health}
    )


def smoothed(axes: Any, rows: Sequence[Json], key: str, *, color: str, label: str = "") -> None:
    if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
        steps, values = zip(*points, strict=True)
        window = np.ones(len(points) // 50 + 1)
        smooth = np.convolve(values, window, "same") / np.convolve(np.ones(len(points)), window, "same")
        axes.plot(steps, values, color=color, alpha=0.2, linewidth=0.8)
        axes.plot(steps, smooth, ".-" if len(points) < 20 else "-", color=color, label=label)
