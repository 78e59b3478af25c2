"""Find the values of one input or scalar at which something inside the expression changes.

That is where a sum cancels, where a comparison or a choice turns, and where any value passes a constant, a landmark or
the end of a format's range, and where a result passes a tie of its pack. Call with NumPy's warnings off.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from wavesmith.formats import BOOL, Format
from wavesmith.judge.verify.draws import LANDMARKS, cast, ladder, ties
from wavesmith.judge.verify.evaluation import LEAVES, evaluate
from wavesmith.language.graph import Node, Op, walk
from wavesmith.language.program import Program

AROUND = 8
_RUNGS = 24  # on each side of 0
_MOST_SIGNALS = 64


class Signal(NamedTuple):
    """value + sign·other, and the levels whose crossing is sought."""

    value: Node
    other: Node
    sign: float
    levels: tuple[float, ...]


class Crossings(NamedTuple):
    rows: np.ndarray  # which of the given rows each was found in
    values: np.ndarray  # [crossing, AROUND], in the leaf's format: pairs on either side, the nearest first


def constants_of(program: Program) -> list[float]:
    return [value.attr for value in walk(program.roots) if value.op is Op.CONST]


def pack_ties(program: Program, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Of either sign. At one of these, the least error shows through a pack that would hide it elsewhere."""
    sizes = ties(fmt, 64, rng) if fmt.bits < program.arithmetic.bits or not fmt.is_float else np.zeros(0)
    return np.concatenate([sizes, -sizes])


def find_crossings(
    program: Program, leaf: Node, rows: Mapping[str, np.ndarray], tries: int, rng: np.random.Generator
) -> Crossings:
    """`rows` gives every leaf some values, and the others keep them while `leaf` moves."""
    signals = _signals(program, leaf, rng)
    if not signals:
        return Crossings(np.zeros(0, int), np.zeros((0, AROUND), leaf.fmt.dtype))
    watched = dict.fromkeys(node for signal in signals for node in signal[:2])
    order, fixed = walk(watched), {name: values.astype(np.float64) for name, values in rows.items()}

    def measure(values: Mapping[str, np.ndarray]) -> np.ndarray:
        done = evaluate(order, values, watched)
        found = np.empty((len(signals), *np.broadcast_shapes(*(each.shape for each in values.values()))))
        for line, (value, other, sign, _) in zip(found, signals, strict=True):
            line[:] = done[value] + sign * done[other] if sign else done[value]
        return found

    sizes = _ordinals(ladder(leaf.fmt, _RUNGS), leaf.fmt)
    grid = np.unique([0, *sizes, *(-sizes if leaf.fmt.min < 0 else ())])
    table = measure({name: each[:, None] for name, each in fixed.items()} | {leaf.attr: _wide(grid[None], leaf.fmt)})

    which, level = _aims(signals, tries, rng)
    row = rng.integers(table.shape[1], size=len(which))
    above, below = (side(table[which, row], level[:, None]) for side in (np.greater, np.less_equal))
    turns = (above[:, 1:] & below[:, :-1]) | (below[:, 1:] & above[:, :-1])
    step, found = (turns * rng.uniform(1, 2, turns.shape)).argmax(axis=1), turns.any(axis=1)
    which, level, row, step, starts_above = (each[found] for each in (which, level, row, step, above))

    each_try = np.arange(len(row))
    low, high, starts_above = grid[step], grid[step + 1], starts_above[each_try, step]
    beside = {name: each[row] for name, each in fixed.items()}
    while (high - low > 1).any():
        middle = low + (high - low) // 2
        is_above = measure(beside | {leaf.attr: _wide(middle, leaf.fmt)})[which, each_try] > level
        low, high = np.where(is_above == starts_above, (middle, high), (low, middle))
    return Crossings(row, _values(_around(low, grid[0], grid[-1], leaf.fmt, rng), leaf.fmt))


def _around(below: np.ndarray, first: int, last: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """The nearest pair may lie within the error that is allowed, so the others lie further off, up to a factor of 2."""
    further = AROUND // 2 - 1
    shares = (np.arange(further) + rng.random((len(below), further))) / further
    steps = np.pad(2.0 ** (shares * (fmt.mantissa_bits or 8)), [(0, 0), (1, 0)]).astype(np.int64)
    below = below[:, None]
    pairs = np.maximum(below, first + steps) - steps, np.minimum(below + 1, last - steps) + steps
    return np.clip(np.stack(pairs, axis=-1).reshape(-1, AROUND), first, last)


def _signals(program: Program, leaf: Node, rng: np.random.Generator) -> list[Signal]:
    """A scalar is moved only for what `setup` can compute: for the rest, moving an input does as well."""
    formats = {program.arithmetic, *(output.fmt for output in program.outputs)}
    ends = [end for fmt in formats for end in (fmt.max, 1 / fmt.max, fmt.smallest_normal if fmt.is_float else 0.5)]
    kinds = [
        np.unique([*sizes, *np.negative(sizes)]).tolist() for sizes in (ends, [*LANDMARKS, *constants_of(program)[:32]])
    ]
    moving, signals = {leaf}, []
    for value in walk(program.roots):
        if value.op in LEAVES or moving.isdisjoint(value.args) or value.uniform != leaf.uniform:
            continue
        moving.add(value)
        if value.fmt is not BOOL and value.op not in (Op.CONVERT, Op.NEG):
            signals += [Signal(value, value, 0, tuple(levels)) for levels in kinds]
        if value.op is Op.ADD:
            signals.append(Signal(value, value, 0, (0.0,)))
        if value.op in (Op.CMP, Op.CALL):
            pairs = [pair for pair in combinations(value.args, 2) if not moving.isdisjoint(pair)]
            signals += [Signal(a, b, -1, (0.0,)) for a, b in pairs]
    signals = [signals[at] for at in rng.permutation(len(signals))[:_MOST_SIGNALS]]
    for output in program.outputs[:4]:
        if output.value in moving and len(midway := pack_ties(program, output.fmt, rng)):
            signals += [Signal(output.value, output.value, 0, tuple(midway.tolist()))] * (1 + len(signals) // 4)
    return signals


def _aims(signals: list[Signal], tries: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A signal and a level for each try. The signals take turns, and so do the levels of each."""
    share = -(-tries // len(signals))
    levels = [np.resize(rng.permutation(signal.levels), share) for signal in signals]
    return np.tile(np.arange(len(signals)), share), np.stack(levels, axis=1).reshape(-1)


def _ordinals(sizes: np.ndarray, fmt: Format) -> np.ndarray:
    """Places among the format's values, counted from 0."""
    return cast(sizes, fmt).view(fmt.unsigned).astype(np.int64)


def _values(ordinals: np.ndarray, fmt: Format) -> np.ndarray:
    if not fmt.is_float:
        return ordinals.astype(fmt.dtype)
    sign = (ordinals < 0).astype(fmt.unsigned) << (fmt.bits - 1)
    return (np.abs(ordinals).astype(fmt.unsigned) | sign).view(fmt.dtype)


def _wide(ordinals: np.ndarray, fmt: Format) -> np.ndarray:
    return _values(ordinals, fmt).astype(np.float64)
