"""What it takes to define a function."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module
from itertools import product
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from wavesmith.errors import Error
from wavesmith.formats import F16, F32, Format
from wavesmith.language.graph import Node, Op, call
from wavesmith.language.precision import ACCURATE_ULPS, BOUND_IN_ROUNDOFFS, STANDARD, Precision

Array: TypeAlias = Any  # float64, NumPy's or CuPy's: use only calls that both answer


class Span(NamedTuple):
    """What is known of a value when compiling. `nan` is whether it may be a NaN that has to be kept."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = True

    @property
    def largest(self) -> float:
        """The greatest magnitude."""
        return max(-self.low, self.high)

    @property
    def smallest(self) -> float:
        """The least magnitude."""
        return max(self.low, -self.high, 0.0)


class Operand(NamedTuple):
    """What decides how far an operation magnifies errors."""

    span: Span
    size: float  # what it counts for as a factor: run-time values count as 1

    def inverse(self, power: float = 1) -> float:
        """The most that |value|^-power can be."""
        with np.errstate(all="ignore"):
            return float(np.float64(self.span.smallest) ** -power)


@dataclass(frozen=True)
class Machine:
    """What a back end offers beyond the primitives that all have."""

    natives: frozenset[tuple[Op, Format]] = frozenset()  # of MULZ, TANH, DIV, MINIMUM and MAXIMUM
    clamp_zeroes_nan: bool = True  # CLAMP01(NaN) is 0
    f32_denormals: bool = True
    may_choose_f64: bool = False  # its cost there is known, so a recipe in f64 can be weighed against one in f32


@dataclass(frozen=True)
class Site:
    """One call that a recipe is asked for."""

    fmt: Format  # of the arithmetic
    precision: Precision
    machine: Machine
    spans: tuple[Span, ...]  # of the arguments
    narrow_output: bool = False  # the result goes on to a 16-bit float, so small values need relative accuracy
    magnified: bool = False  # what follows magnifies the result's error, so the function's `relative` bound applies
    invertible: tuple[bool, ...] = ()  # for each argument, whether `setup` may invert it ahead of its use
    floored: bool = False  # floor, ceil or round follows, so a result that should be whole, or a tie, must be

    def has(self, op: Op) -> bool:
        return (op, self.fmt) in self.machine.natives

    @property
    def accurate(self) -> bool:
        return self.precision.is_accurate

    @property
    def relative(self) -> bool:
        """Whether a small result must be right in its own leading digits, not only beside 1."""
        to_16_bits = self.narrow_output and self.precision.keeps_specials and self.fmt is F32
        return self.accurate or self.magnified or to_16_bits


@dataclass(frozen=True)
class Bound:
    """The error that a function may have at exact arguments."""

    text: str  # for the manual and reports
    # (reference value, arguments, arithmetic format, precision) -> the largest absolute error
    allowed: Callable[[Array, Sequence[Array], Format, Precision], Array]


EXACT = Bound("exact", lambda ref, args, fmt, precision: np.zeros_like(ref))
SMALLEST_IN_ULPS = 2.0**-100  # a smaller result is held to an absolute error only


def ulp(value: Array, fmt: Format) -> Array:
    """The spacing of `fmt` at `value`."""
    _, exponent = np.frexp(np.clip(np.abs(value), fmt.smallest_normal, fmt.max))
    return np.ldexp(fmt.unit_roundoff, exponent)


def bound(text: str, roundoffs: Callable[..., Array]) -> Bound:
    """`roundoffs(|ref|, format, *arguments)` unit roundoffs; at `accurate`, 8 ULP."""

    def allowed(ref: Array, args: Sequence[Array], fmt: Format, precision: Precision) -> Array:
        if precision.is_accurate:
            return np.where(np.abs(ref) < SMALLEST_IN_ULPS, SMALLEST_IN_ULPS, ACCURATE_ULPS * ulp(ref, fmt))
        return fmt.unit_roundoff * roundoffs(np.abs(ref), fmt, *args)

    return Bound(text, allowed)


ACTIVATION = bound("6u·max(|ref|, 1)", lambda size, fmt, *args: BOUND_IN_ROUNDOFFS * np.maximum(size, 1))
# Near a root away from 0, no precision promises ULP.
ABSOLUTE = Bound(ACTIVATION.text, lambda ref, args, fmt, precision: ACTIVATION.allowed(ref, args, fmt, STANDARD))

RELATIVE_ROUNDOFFS = 2 * ACCURATE_ULPS


def relative_bound(
    text: str, growth: Callable[..., Array] = lambda *args: 0, beside: Callable[..., Array] = lambda *args: 0
) -> Bound:
    """(16 + growth(*arguments))u·(|ref| + beside(*arguments)).

    In a tail, the rounding of an exponential's argument grows with it. At a root, terms of the size `beside` cancel.
    """

    def allowed(ref: Array, args: Sequence[Array], fmt: Format, precision: Precision) -> Array:
        size = np.abs(ref) + beside(*args)
        roundoffs = RELATIVE_ROUNDOFFS + np.minimum(growth(*args), 1024)  # by then every tail has underflowed
        error = fmt.unit_roundoff * roundoffs * size
        if fmt is F16:
            return error + ulp(np.zeros_like(size), F16)
        return np.where(size < SMALLEST_IN_ULPS, SMALLEST_IN_ULPS, error)

    return Bound(text, allowed)


RELATIVE = relative_bound("16u·|ref|")
ALWAYS_RELATIVE = relative_bound(RELATIVE.text)  # the usual recipe keeps it, in f16 too

# (site, *arguments) -> a graph of primitives, or None where it does not apply
Recipe: TypeAlias = Callable[..., Node | None]
SomeRecipe = TypeVar("SomeRecipe", bound=Recipe)


@dataclass
class Function:
    name: str
    summary: str
    parameters: tuple[str, ...]
    defaults: Mapping[str, float]
    reference: Callable[..., Array]  # in float64, with the limit at ±inf and NaN for NaN
    bound: Bound
    # (*arguments) -> the partial derivative by each, as source graphs
    derivative: Callable[..., Sequence[Node | float]]
    # Where `bound` is absolute: the bound that a call keeps as well if what follows magnifies its error.
    relative: Bound | None = None
    # (*Operands) -> how many times each argument's error can be magnified, beside max(|result|, 1)
    steepness: Callable[..., Sequence[float]] = lambda *operands: [1] * len(operands)
    # The arithmetic that it exists in. In f16, a call that no recipe takes is computed in f32.
    arithmetic: tuple[Format, ...] = (F32, F16)
    # (*other arguments) -> the values of the first argument between which the function is monotonic
    turning_points: Callable[..., Sequence[Array]] = lambda *others: ()
    # Where corners and turning points do not bound it: (*intervals) -> (least, greatest)
    enclosure: Callable[..., tuple[Array, Array]] | None = None
    # (*arguments) -> a simpler source graph that this call means, or None
    shorthand: Callable[..., Node | None] = lambda *args: None
    public: bool = True  # False for what an operator or a derivative calls
    repeats: bool = False  # it has periods or steps without end, which samples can miss, so no fit may stand for it
    is_cast: bool = False  # it only rounds, and its slope is 1 by convention
    reach: float = math.inf  # of its first argument: beyond it, `standard` promises no ULP of a 16-bit output
    # (*arguments) -> where a step within it is flushed though the result is not small, so that no ULP is promised
    flushes: Callable[..., Array] | None = None
    recipes: list[Recipe] = field(default_factory=list)  # the cheapest of those that apply is used

    @property
    def signature(self) -> str:
        shown = [f"{name}={self.defaults[name]:g}" if name in self.defaults else name for name in self.parameters]
        return f"{self.name}({', '.join(shown)})"

    @property
    def has_ulp_bound(self) -> bool:
        return self.bound is not ABSOLUTE

    def allowed(self, ref: Array, args: Sequence[Array], fmt: Format, precision: Precision, magnified: bool) -> Array:
        """The largest absolute error of a call."""
        error = self.bound.allowed(ref, args, fmt, precision)
        if magnified and self.relative and precision.keeps_meaning:
            return np.fmin(error, self.relative.allowed(ref, args, fmt, precision))
        return error

    def apply(self, args: Sequence[Node]) -> Node:
        """The source graph of a call."""
        simpler = self.shorthand(*args)
        if simpler is not None:
            return simpler
        self.check_arithmetic(args)
        return call(self.name, *args)

    def recipe(self, build: SomeRecipe) -> SomeRecipe:
        self.recipes.append(build)
        return build

    def check_arithmetic(self, args: Sequence[Node]) -> None:
        if args[0].fmt not in self.arithmetic:
            works = " or ".join(f"compute={fmt.name!r}" for fmt in self.arithmetic)
            raise Error(f"{self.name} does not exist in {args[0].fmt} arithmetic; use {works}")

    def enclose(self, *intervals: tuple[Array, Array]) -> tuple[Array, Array]:
        """The least and greatest reference value over a box of arguments; NaN where every corner gives NaN."""
        with np.errstate(all="ignore"):
            return self.enclosure(*intervals) if self.enclosure else extremes(self.at_corners(*intervals))

    def at_corners(self, *intervals: tuple[Array, Array]) -> list[Array]:
        """The reference at the corners of a box, and at the turning points on its edges."""
        (low, high), *others = intervals
        values = []
        for corner in product(*((a,) if a is b else (a, b) for a, b in others)):
            inner = [np.minimum(np.maximum(low, point), high) for point in self.turning_points(*corner)]
            values += [self.reference(x, *corner) for x in (low, high, *inner)]
        return values


def special_function(name: str, x: Array) -> Array:
    """Compiling needs only a few values, and so does not wait for SciPy."""
    if isinstance(x, np.ndarray | float) and np.size(x) <= 8:
        return np.vectorize(getattr(math, name), otypes=[float])(x)
    return getattr(import_module("scipy.special"), name)(x)


def extremes(values: Sequence[Array]) -> tuple[Array, Array]:
    return reduce(np.fmin, values), reduce(np.fmax, values)


def at_zero(*others: Array) -> tuple[float, ...]:
    """With a slope among the arguments, also just above 0: an infinite slope makes the value at 0 itself NaN."""
    return (0.0, math.ulp(0)) if others else (0.0,)


FUNCTIONS: dict[str, Function] = {}


def function(*, name: str = "", **properties: Any) -> Callable[[Callable[..., Array]], Function]:
    """Define a function by its float64 reference, whose docstring is its line in the manual."""

    def define(reference: Callable[..., Array]) -> Function:
        parameters = inspect.signature(reference).parameters
        defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
        defined = Function(
            name or reference.__name__, reference.__doc__ or "", tuple(parameters), defaults, reference, **properties
        )
        FUNCTIONS[defined.name] = defined
        return defined

    return define
