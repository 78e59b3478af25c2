"""The lines that say what is wrong with one of a kernel's results. None means that it is right."""

import numpy as np

from wavesmith.judge.verify.intervals import Interval


def misshapen(what: str, got: np.ndarray, shape: tuple[int, ...]) -> list[str]:
    return [f"{what}: the shape is {got.shape}, not {shape}"] * (got.shape != shape)


def outside(what: str, got: np.ndarray, limits: Interval) -> list[str]:
    return wrong(what, got, limits, limits.holds(got))


def wrong(what: str, got: np.ndarray, limits: Interval, right: np.ndarray) -> list[str]:
    if right.all():
        return []
    at = tuple(map(int, np.unravel_index(right.argmin(), right.shape)))
    found, low, high = (f"{np.broadcast_to(array, right.shape)[at]:.9g}" for array in (got, limits.low, limits.high))
    wanted = low if low == high else f"from {low} to {high}"
    return [f"{what}: {(~right).sum():,} of {right.size:,} wrong; the first, at {list(at)}, is {found}, not {wanted}"]
