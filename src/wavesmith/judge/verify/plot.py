"""Draw the error against the input, with the bound."""

from pathlib import Path
from typing import Any

import numpy as np

from wavesmith import pictures
from wavesmith.judge.verify.curves import ErrorCurve
from wavesmith.judge.verify.report import Report

_MARKS = (1, 10, 1e4, 1e38)
_ERROR, _BOUND, _MISS = "#1f6fb2", "#d98200", "#c4122f"


def draw(report: Report, curve: ErrorCurve, path: Path) -> None:
    order = np.argsort(curve.x)
    curve = ErrorCurve(*(row[order[np.isfinite(curve.x[order])]] for row in curve))
    name = next(iter(report.worst.inputs))
    with pictures.figure(path, (9, 6)) as figure:
        near, everywhere = figure.subplots(2, height_ratios=(3, 2))
        inputs = "every input" if report.exhaustive else "sampled inputs"
        title = f"{report.expression[:70]} to {', '.join(report.formats)} on {report.target}"
        figure.suptitle(f"{title}\nprecision {report.precision}, {inputs}, {report.label}", parse_math=False)
        _draw_errors(near, curve, name)
        _draw_ratios(everywhere, curve, name)


def _draw_errors(axes: Any, curve: ErrorCurve, name: str) -> None:
    """The inputs where activations bend, on a linear axis."""
    x, error, bound, _ = (row[np.abs(curve.x) <= 16] for row in curve)
    axes.plot(x, np.where(bound > 0, bound, np.nan), color=_BOUND, linewidth=1.2, label="bound")
    axes.plot(x, np.where(error > 0, error, np.nan), ".", color=_ERROR, markersize=2, label="worst error nearby")
    if (top := max(error.max(), bound.max())) > 0:
        floor = np.concatenate([error[(error > 0) & (np.abs(x) > 0.1)], [top / 10]]).min()
        axes.set_yscale("log")
        axes.set_ylim(max(floor / 2, np.median(np.maximum(bound, error)[np.abs(x) > 0.1]) / 1e5), top * 3)
    else:
        axes.text(0.5, 0.7, "exact", transform=axes.transAxes, horizontalalignment="center")
    axes.set(xlim=(-16, 16), xlabel=name, ylabel="absolute error")
    axes.legend(loc="upper left", markerscale=4)
    axes.grid(alpha=0.25)


def _draw_ratios(axes: Any, curve: ErrorCurve, name: str) -> None:
    """All finite inputs, on an axis that is linear near 0 and doubly logarithmic far from it."""
    place = _squeezed(curve.x)
    ratio, missed = curve.error_over_bound, curve.error_over_bound > 1
    axes.plot(place[~missed], ratio[~missed], ".", color=_ERROR, markersize=1.5, rasterized=True)
    axes.axhline(1, color=_BOUND, linewidth=1.2)
    if missed.any():
        shown = np.minimum(ratio[missed], 2)
        axes.plot(place[missed], shown, "x", color=_MISS, markersize=3, label="miss (capped at 2)", rasterized=True)
        axes.legend(loc="lower left")
    marks = np.array([0, *(sign * mark for mark in _MARKS if mark <= curve.x.max() for sign in (1, -1))])
    axes.set_xticks(_squeezed(marks), [f"{mark:g}" for mark in marks])
    axes.set(ylim=(0, 2.1 if missed.any() else 1.1), xlabel=f"{name}, every finite value", ylabel="error / bound")
    axes.grid(alpha=0.25)


def _squeezed(x: np.ndarray) -> np.ndarray:
    return np.arcsinh(np.arcsinh(x))
