"""The coefficients that keep a form within a tolerance, by linear programming. Call with NumPy's warnings off."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from wavesmith.compiler.fit.curve import Curve
from wavesmith.compiler.fit.forms import Form
from wavesmith.compiler.fit.model import reference
from wavesmith.language.functions.definition import Array
from wavesmith.language.graph import Op, leaf

_LEAST_DIVISOR = 0.02  # keeps a ratio's poles away
_THINNING = 24
_EXCHANGES = 24


class Coefficients(NamedTuple):
    top: tuple[float, ...]
    bottom: tuple[float, ...]


class _Wall(NamedTuple):
    side: int  # 1 if G must stay above it, -1 if below
    limit: Array
    depth: Array  # how far G moves for a quarter of the tolerance
    binds: Array  # past the link's own range there is no wall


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

        self.active = np.arange(len(x)) % _THINNING == 0  # the samples that the linear program sees

    def may_suffice(self, terms: int, share: float) -> bool:
        """A quick test that leaves out the tails. If it fails, so does `solve`, for these terms or fewer."""
        walls = self._walls(share)
        near = self.active & (np.abs(self.z) <= 1.5 * self.unit)
        return bool(walls) and not _deepest(*_rows(*self._columns(terms), walls, near))[1] <= 0

    def solve(self, terms: int, share: float) -> Coefficients | None:
        """Those that stay furthest inside `share` of the tolerance, or None if none stay inside.

        It starts on a few samples, and adds those where the error peaks above that until there are none.
        """
        walls, (top, bottom) = self._walls(share), self._columns(terms)
        for _ in range(_EXCHANGES if walls else 0):
            found, margin = _deepest(*_rows(top, bottom, walls, self.active))
            if not margin > 0:
                return None
            divisor = 1 + bottom @ found[terms:]
            g = top @ found[:terms] / divisor
            misses = [np.where(wall.binds, wall.side * (wall.limit - g) / wall.depth, 0) for wall in walls]
            miss = np.pad(np.where(divisor > 0, np.maximum(*misses), 1e9 - divisor), 1)
            peaks = (miss[1:-1] > 1e-3) & (miss[1:-1] >= miss[2:]) & (miss[1:-1] > miss[:-2])
            if not peaks.any():
                exponents = np.concatenate([np.arange(terms), np.arange(1, self.form.divisor_terms + 1)])
                numbers = (found / self.unit**exponents).tolist()
                return Coefficients(tuple(numbers[:terms]), tuple(numbers[terms:]))
            self.active |= peaks
        return None

    def _columns(self, terms: int) -> tuple[Array, Array]:
        """What each coefficient multiplies, above and below the line."""
        powers = np.vander(self.z / self.unit, max(terms, self.form.divisor_terms + 1), increasing=True)
        return powers[:, :terms] * self.lead[:, None], powers[:, 1 : self.form.divisor_terms + 1]

    def _walls(self, share: float) -> list[_Wall]:
        """There are none if the curve goes where the link cannot follow."""
        link = self.form.link
        floor, ceiling = self.wanted - share * self.room, self.wanted + share * self.room
        if not self.reachable or (floor > link.high + 1e-9).any() or (ceiling < link.low - 1e-9).any():
            return []
        return [self._wall(1, floor, floor > link.low), self._wall(-1, ceiling, ceiling < link.high)]

    def _wall(self, side: int, value: Array, binds: Array) -> _Wall:
        link = self.form.link
        value = value + side * link.error * np.abs(value)
        limit, inside = (
            link.inverse(np.clip(each, link.low, link.high)) - self.form.middle
            for each in (value, value + side * self.room / 4)
        )
        return _Wall(side, limit, np.maximum(np.abs(inside - limit), self.room / 4), binds)


def _rows(top: Array, bottom: Array, walls: list[_Wall], active: Array) -> tuple[Array, Array, Array]:
    """Each wall, times the divisor, is linear in the coefficients."""
    columns, least, depths = [], [], []
    for side, limit, depth, binds in walls:
        # At an odd form's centre G is 0, whatever its terms.
        at = binds & active & (top.any(axis=1) | (side * limit > 0))
        columns.append(side * np.hstack([top[at], -limit[at, None] * bottom[at]]))
        least.append(side * limit[at])
        depths.append(depth[at])
    if bottom.size:
        columns.append(np.hstack([0 * top[active], bottom[active]]))
        least.append(np.full(active.sum(), _LEAST_DIVISOR - 1))
        depths.append(np.full(active.sum(), _LEAST_DIVISOR / 2))
    return np.vstack(columns), np.concatenate(least), np.concatenate(depths)


def _deepest(columns: Array, least: Array, depth: Array) -> tuple[Array, float]:
    """The c for which columns·c ≥ least + margin·depth with the greatest margin, which is NaN if the solver is lost."""
    if not len(least) or not (np.isfinite(columns).all() and np.isfinite(least).all()):
        return None, 0
    # Far samples make huge rows, and powers are nearly parallel: even both out for the solver.
    size = np.maximum(np.abs(columns).max(axis=1), 1)
    unit = float(np.median(depth))
    left, singular, right = np.linalg.svd(columns / size[:, None], full_matrices=False)
    kept = singular > 1e-12 * singular[0]
    rows = np.hstack([left[:, kept], -np.maximum(depth / size / unit, 0.01)[:, None]])
    last = np.arange(rows.shape[1]) == rows.shape[1] - 1
    result = milp(
        -1.0 * last,
        constraints=LinearConstraint(rows, least / size / unit),
        bounds=Bounds(-np.inf, np.where(last, 4, np.inf)),
        options={"presolve": False},
    )
    if not result.success:
        return None, np.nan
    return right[kept].T @ (result.x[:-1] / singular[kept]) * unit, result.x[-1]
