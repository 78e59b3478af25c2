"""Polynomials for recipes: coefficients derived on first use, and Horner's rule as a graph."""

from collections.abc import Callable, Sequence

import numpy as np

from wavesmith.formats import F32
from wavesmith.language.functions.definition import Array
from wavesmith.language.graph import Node, const, fma

_NODES = 160
_REWEIGHTINGS = 12


def coefficients(
    exact: Callable[[Array], Array], low: float, high: float, count: int, weight: Callable[[Array], Array]
) -> tuple[float, ...]:
    """`count` f32 coefficients, the constant first, that come near to minimising max |weight·(P − exact)|.

    Each is rounded before the higher ones are fitted, so that they make up for its rounding.
    """
    x = low + (high - low) * np.sin(np.pi / 2 * (np.arange(_NODES) + 0.5) / _NODES) ** 2
    weights = weight(x)
    powers, wanted = x[:, None] ** np.arange(count) * weights[:, None], exact(x) * weights
    scales = np.abs(powers).max(axis=0)
    powers /= scales
    emphasis = np.ones(_NODES)

    def solve(columns: Array) -> Array:
        root = np.sqrt(emphasis)
        return np.linalg.lstsq(columns * root[:, None], wanted * root, rcond=None)[0]

    for _ in range(_REWEIGHTINGS):  # Lawson's iteration
        emphasis = emphasis * np.abs(powers @ solve(powers) - wanted)
        emphasis = emphasis / emphasis.max() + 1e-6
    found = []
    for index in range(count):
        found.append(F32.round(solve(powers[:, index:])[0] / scales[index]))
        wanted = wanted - found[-1] * scales[index] * powers[:, index]
    return tuple(found)


def horner(x: Node, terms: Sequence[float]) -> Node:
    """terms[0] + terms[1]·x + …"""
    total = const(terms[-1], x.fmt)
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def stationary_point(slope: Callable[[float], float], low: float, high: float) -> float:
    """Where `slope` changes sign, by bisection."""
    rising = slope(high) > 0
    while low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if (slope(middle) > 0) == rising else (middle, high)
    return middle
