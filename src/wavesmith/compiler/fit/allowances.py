"""The error that each part of a program may have: a tolerance, or what its output is too coarse to show.

At `output`, a part that goes straight to the pack has nearly half a step. Under a factor or a divisor of any size it
has a relative error, under one sum an absolute one, and several parts share theirs. Choices and clamps pass that on. An
activation or an exponential passes a sixteenth of its own to its argument, as to tanh in `sigmoid(tanh(x) + y)`. Under
anything else a part has none.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from wavesmith.compiler.optimize.spans import find_spans
from wavesmith.formats import BF16, Format
from wavesmith.language.functions.definition import Array, Span, ulp
from wavesmith.language.graph import Node, Op, walk
from wavesmith.language.precision import ARITHMETIC_LOSS, OUTPUT, Precision
from wavesmith.language.program import Output, Program

_UNDERFLOW = 2.0**-116  # lets a tail flush, far below where any result must be faithful
_KEPT, _PASSED_ON = 7 / 8, 1 / 16  # of a part's allowance, where its argument has parts too; the rest covers roundings
_NEGLIGIBLE = 2.0**-53  # a relative error that only lets an absolute one pass through a sum
# The most that an error of 1 in the argument changes the result; and the functions whose logarithm it changes no more.
_SLOPES = {"sigmoid": 0.25, "hardsigmoid": 1 / 6, "hardswish": 1.5, "tanh": 1, "softplus": 1}
_SLOPES |= dict.fromkeys(("erf", "gelu", "gelu_erf", "silu", "mish"), 1.13)
_EXPONENTIAL = ("exp", "exp2", "sigmoid", "softplus")


@dataclass(frozen=True)
class Allowance:
    """The greater of an absolute error and a relative one."""

    absolute: float
    relative: float
    precision: Precision
    grid: Format | None = None  # the value goes straight to this format, whose own steps allow more
    grid_share: float = 1.0

    @classmethod
    def of_tolerance(cls, tolerance: float) -> "Allowance":
        return cls(tolerance, tolerance, Precision("tolerance", tolerance))

    def times(self, share: float) -> "Allowance":
        absolute = max(self.absolute * share, _UNDERFLOW)
        return replace(self, absolute=absolute, relative=self.relative * share, grid_share=self.grid_share * share)

    def room(self, y: Array) -> Array:
        if self.grid is None:
            return np.maximum(self.absolute, self.relative * np.abs(y))
        held = np.clip(y, self.grid.min, self.grid.max)
        lost = ARITHMETIC_LOSS * np.maximum(np.abs(held), self.grid.evenly_spaced)
        return self.grid_share * (_half_step(np.abs(held), self.grid) - lost + np.abs(y - held) / 2)


def _half_step(size: Array, fmt: Format) -> Array:
    """A value within this of `size` rounds to one of its two neighbours.

    The step below a power of two is the smaller one. From there the room grows with no jump, so that what holds on
    close samples holds between them.
    """
    if not fmt.is_float:
        return np.full_like(size, 0.5)
    step = ulp(size, fmt)
    above_power = size - step * 2**fmt.mantissa_bits
    return np.where(size < 2 * fmt.smallest_normal, step / 2, np.minimum(step / 2, (step + above_power) / 4))


def find_allowances(program: Program, parts: Collection[Node]) -> dict[Node, Allowance]:
    """A part that has none keeps its recipes."""
    if program.precision != OUTPUT:
        return dict.fromkeys(parts, Allowance.of_tolerance(program.precision.tolerance))
    results = program.roots
    order, spans = walk(results), find_spans(results, OUTPUT)
    sources: dict[Node, int] = {}  # how many times the error of some part enters a value
    for value in order:
        sources[value] = 1 if value in parts else sum(sources[arg] for arg in value.args)
    allowed: dict[Node, Allowance | None] = {}

    def demand(value: Node, allowance: Allowance | None) -> None:
        allowed[value] = _stricter(allowed.get(value, allowance), allowance)

    for output in program.outputs:
        demand(output.value, _of_output(output, program.saturate, max(sources[output.value], 1)))
    for value in reversed(order):
        allowance = allowed[value]
        if allowance and value in parts:
            within = sum(sources[arg] for arg in value.args)
            allowance = allowance.times(_PASSED_ON / within) if within else None
        for place, arg in enumerate(value.args):
            demand(arg, allowance and _of_operand(value, place, allowance, spans))
    found = {part: allowance for part in parts if (allowance := allowed[part])}
    return {part: own if found.keys().isdisjoint(walk(part.args)) else own.times(_KEPT) for part, own in found.items()}


def _of_output(output: Output, saturate: str, shares: int) -> Allowance | None:
    fmt = output.fmt
    if fmt.bits > 16 or not (fmt.is_float or saturate == "both"):  # a reduction reads it, or its high bits are lost
        return None
    step = fmt.evenly_spaced * 2 * fmt.unit_roundoff if fmt.is_float else 1
    absolute = step / 2 - 2 * ARITHMETIC_LOSS * fmt.evenly_spaced
    relative = step / fmt.evenly_spaced / (4 if fmt.is_float else 2) - ARITHMETIC_LOSS
    if shares > 1:  # the errors of factors also multiply
        absolute, relative = absolute / shares / (1 + relative), math.expm1(math.log1p(relative) / shares)
    # bf16 may be packed by scaling and truncating, which has only the relative room.
    return Allowance(max(absolute, _UNDERFLOW), relative, OUTPUT, fmt if shares == 1 and fmt is not BF16 else None)


def _of_operand(user: Node, place: int, allowance: Allowance, spans: dict[Node, Span]) -> Allowance | None:
    absolute, relative = allowance.absolute, allowance.relative
    if user.op is Op.MUL:
        absolute /= max(spans[user.args[1 - place]].largest, _UNDERFLOW)
    elif user.op is Op.CALL and user.attr == "divide" and place == 0:
        absolute *= min(spans[user.args[1]].smallest, 1 / _UNDERFLOW)
    elif user.op is Op.ADD and relative:  # a second sum could cancel the first, and leave only its rounding
        relative = 0
    elif user.op is Op.CALL and (user.attr in _SLOPES or user.attr in _EXPONENTIAL):
        by_ratio = math.log1p(relative) if user.attr in _EXPONENTIAL else 0
        # Half, since an error can also tip the rounding of the argument.
        absolute = max(absolute / _SLOPES.get(user.attr, math.inf), by_ratio) / 2
        if absolute <= _UNDERFLOW:
            return None
        relative = min(relative, _NEGLIGIBLE)
    elif not _passes_errors_on(user, place):
        return None
    return Allowance(max(absolute, _UNDERFLOW), relative, OUTPUT) if relative or absolute > _UNDERFLOW else None


def _passes_errors_on(user: Node, place: int) -> bool:
    """Whether it only changes a sign, or picks among its operands."""
    if user.op is Op.CALL:
        return user.attr in ("abs", "relu", "relu6", "min", "max", "clamp")
    return user.op is Op.NEG or (user.op is Op.SELECT and place > 0)


def _stricter(a: Allowance | None, b: Allowance | None) -> Allowance | None:
    if a is None or b is None:
        return None
    return a if a == b else Allowance(min(a.absolute, b.absolute), min(a.relative, b.relative), OUTPUT)
