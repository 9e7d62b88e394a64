"""The plots that reports share."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.special

from oddgrid.report import statistics
from oddgrid.report.page import Picture

_BINS, _LEAST_PER_BIN = 7, 8


@dataclass(frozen=True)
class Trend:
    """Scores against a quantity."""

    label: str
    points: Sequence[tuple[float, float]]
    log: bool = False
    fit: tuple[float, float] | None = None  # The intercept and slope of a logistic curve to draw.
    threshold: float | None = None


def panels(
    columns: int, rows: int = 1, *, width: float = 3.6, height: float = 3, **options: Any
) -> tuple[Any, list[Any]]:
    """A figure, and its axes in reading order."""
    from matplotlib.figure import Figure  # Slow to import, and needed only at the end.

    figure = Figure(figsize=(width * columns, height * rows), dpi=110, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def grid(count: int, **options: Any) -> tuple[Any, list[Any]]:
    """That many panels, three to a row."""
    figure, axes = panels(min(count, 3), -(-count // 3), **options)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def png(figure: Any) -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


def trends(title: str, score_label: str, curves: Sequence[Trend], note: str) -> Picture:
    figure, axes = panels(len(curves), width=2.7 if len(curves) > 2 else 4.4, sharey=True)
    for one, curve in zip(axes, curves, strict=True):
        _draw(one, curve)
    axes[0].set(ylabel=score_label, ylim=(-3, 103))
    return Picture(title, png(figure), f"{note} Each dot is an equal share of the samples, with its 95% interval.")


def _draw(axes: Any, curve: Trend) -> None:
    x, scores = np.array(curve.points).T
    edges = np.quantile(x, np.linspace(0, 1, np.clip(len(x) // _LEAST_PER_BIN, 1, _BINS) + 1)[1:-1])
    bins = np.searchsorted(edges, x)
    members = [bins == index for index in np.unique(bins)]
    value, low, high = 100 * np.array([statistics.mean(scores[own].tolist()) for own in members]).T
    bars = np.maximum([value - low, high - value], 0)
    axes.errorbar([np.median(x[own]) for own in members], value, bars, fmt="o" if curve.fit else "o-", capsize=3)
    if curve.fit:
        along = np.linspace(x.min(), x.max())
        axes.plot(along, 100 * scipy.special.expit(curve.fit[0] + curve.fit[1] * along), color="tab:blue", alpha=0.5)
        axes.axhline(50, color="0.8", linewidth=0.8, zorder=0)
    if curve.threshold is not None:
        axes.axvline(curve.threshold, color="tab:red", linestyle="--", linewidth=1)
    axes.set(xlabel=curve.label, xscale="log" if curve.log else "linear")
    if curve.log:
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
