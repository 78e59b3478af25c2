"""The coefficients that keep a form within a tolerance, by linear programming. Call with NumPy's warnings off."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from wavesmith.fit.curve import Curve
from wavesmith.fit.forms import Form
from wavesmith.fit.model import reference
from wavesmith.language.functions.definition import Array
from wavesmith.language.graph import Op, leaf

_LEAST_DIVISOR = 0.02  # keeps a ratio's poles away


class Coefficients(NamedTuple):
    top: tuple[float, ...]
    bottom: tuple[float, ...]


class Corridor:
    """One form on one curve's samples."""

    def __init__(self, curve: Curve, form: Form) -> None:
        self.form = form
        variable, (x, y) = curve.variable, curve.samples
        s = leaf(Op.INPUT, "the link", variable.fmt)
        base, full = (reference(form.frame(variable, s), {variable: x, s: np.full_like(x, end)}) for end in (0, 1))
        steered = full != base
        self.reachable = bool((np.abs(y - base) <= curve.room(y))[~steered].all() and steered.any())
        x, y, base, gain = (each[steered] for each in (x, y, base, full - base))
        self.wanted, self.room = (y - base) / gain, curve.room(y) / np.abs(gain)
        lead, z = form.argument(variable)
        self.z = reference(z, {variable: x})
        self.lead = np.ones_like(x) if lead is None else reference(lead, {variable: x})
        low, high = curve.window(1)
        self.unit = float(np.abs(self.z[(low <= x) & (x <= high)]).max(initial=0)) or 1.0  # the size of z

    def solve(self, terms: int, share: float) -> Coefficients | None:
        """Those that stay furthest inside `share` of the tolerance, or None if none stay inside."""
        form, link = self.form, self.form.link
        floor, ceiling = self.wanted - share * self.room, self.wanted + share * self.room
        if not self.reachable or (floor > link.high + 1e-9).any() or (ceiling < link.low - 1e-9).any():
            return None
        powers = (self.z[:, None] / self.unit) ** np.arange(max(terms, form.divisor_terms + 1))
        top, bottom = powers[:, :terms] * self.lead[:, None], powers[:, 1 : form.divisor_terms + 1]
        # Each row says: columns·coefficients − margin·depth ≥ least. Past the link's own range there is no wall.
        columns, least, depths = [], [], []
        for side, wall, binds in ((1, floor, floor > link.low), (-1, ceiling, ceiling < link.high)):
            wall = wall + side * link.error * np.abs(wall)
            limit, inside = (
                link.inverse(np.clip(each, link.low, link.high)) - form.middle
                for each in (wall, wall + side * self.room / 4)
            )
            columns.append(side * np.hstack([top, -limit[:, None] * bottom])[binds])
            least.append(side * limit[binds])
            depths.append(np.maximum(np.abs(inside - limit), self.room / 4)[binds])
        if form.divisor_terms:
            columns.append(np.hstack([0 * top, bottom]))
            least.append(np.full(len(top), _LEAST_DIVISOR - 1))
            depths.append(np.full(len(top), _LEAST_DIVISOR / 2))
        found = _deepest(np.vstack(columns), np.concatenate(least), np.concatenate(depths))
        if found is None:
            return None
        exponents = np.concatenate([np.arange(terms), np.arange(1, form.divisor_terms + 1)])
        numbers = (found / self.unit**exponents).tolist()
        return Coefficients(tuple(numbers[:terms]), tuple(numbers[terms:]))


def _deepest(columns: Array, least: Array, depth: Array) -> Array | None:
    """The c for which columns·c ≥ least + margin·depth with the greatest margin, if that is positive."""
    if len(least) < columns.shape[1] or not (np.isfinite(columns).all() and np.isfinite(least).all()):
        return None
    # Far samples make huge rows, and powers are nearly parallel: even both out for the solver.
    size = np.maximum(np.abs(columns).max(axis=1), 1)
    unit = float(np.median(depth))
    left, singular, right = np.linalg.svd(columns / size[:, None], full_matrices=False)
    kept = singular > 1e-12 * singular[0]
    rows = np.hstack([left[:, kept], -(depth / size / unit)[:, None]])
    last = np.arange(rows.shape[1]) == rows.shape[1] - 1
    result = milp(
        -1.0 * last,
        constraints=LinearConstraint(rows, least / size / unit),
        bounds=Bounds(-np.inf, np.where(last, 4, np.inf)),
        options={"presolve": False},
    )
    if not result.success or result.x[-1] <= 0:
        return None
    return right[kept].T @ (result.x[:-1] / singular[kept]) * unit
