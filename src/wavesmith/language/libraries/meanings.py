"""What PyTorch and NumPy mean alike, in the language's own functions."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from wavesmith.errors import Error, excerpt
from wavesmith.formats import FORMATS, Format
from wavesmith.language.graph import Op, unconverted
from wavesmith.language.terms import Operand, Term, binary, both, call, either, is_truth, negation, number, truth, where

_FORMATS = {fmt.dtype.name: fmt for fmt in FORMATS.values()}


class DType(NamedTuple):
    """An element type, by NumPy's name. One that is read off a value is only what the request implies."""

    name: str
    is_implied: bool = False

    def __repr__(self) -> str:
        return self.name

    def __call__(self, value: Operand, /) -> Operand:
        return cast(value, self)


class Limits(NamedTuple):
    min: float
    max: float
    eps: float
    tiny: float
    smallest_normal: float


def dtype_of(value: Operand) -> DType:
    if is_truth(value):
        return DType("bool")
    if not isinstance(value, Term):
        return DType("float32", is_implied=True)
    given = unconverted(value.node)
    fmt = given.fmt if given.op is Op.INPUT else value.scope.compute
    return DType(fmt.dtype.name, is_implied=True)


def as_dtype(given: object) -> DType:
    """From text, or from PyTorch's, NumPy's or Python's own object."""
    if isinstance(given, DType):
        return given
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    name = {"float": "float64", "int": "int64"}.get(name, name)
    if name not in (*_FORMATS, "bool", "int16", "int64"):
        raise Error(f"{excerpt(given)} is not an element type, such as float32")
    return DType(name)


def cast(value: Operand, dtype: object) -> Operand:
    """Only a cast that changes no value, and leaves the arithmetic after it as it is."""
    if dtype is None:
        return value
    name = as_dtype(dtype).name
    if name == "bool":
        return truth(value)
    fmt: Format | None = _FORMATS.get(name)
    if not isinstance(value, Term):
        return fmt.round(value) if fmt and fmt.is_float else float(math.trunc(value))
    arithmetic = value.scope.arithmetic
    if value.is_truth or fmt is arithmetic:
        return number(value)
    if fmt and fmt.is_float and (fmt.bits > arithmetic.bits or not arithmetic.is_float):
        raise Error(f"a cast to {name} asks for other arithmetic than {arithmetic}; use compute={fmt.name!r}")
    inside = f", or round one value with to_{fmt}(x)" if fmt and fmt.bits == 16 else ""
    raise Error(f"a cast to {name} rounds all that follows it; drop it and name the format in `out`{inside}")


def finfo(dtype: object, /) -> Limits:
    name, is_implied = as_dtype(dtype)
    fmt = _FORMATS.get(name)
    if is_implied or not (fmt and fmt.is_float):
        raise Error("finfo needs a float type by its name, since one expression serves inputs of any format")
    return Limits(fmt.min, fmt.max, 2 * fmt.unit_roundoff, fmt.smallest_normal, fmt.smallest_normal)


def equals(value: object, constant: float) -> bool:
    """Whether an argument is this very number, as opposed to a value that may turn out to be."""
    return not isinstance(value, Term) and value == constant


def add(a: Operand, b: Operand) -> Operand:
    if is_truth(a) and is_truth(b):
        raise Error("PyTorch and NumPy add two comparisons as `|`, where Python counts them; write `|`, or 1.0 * one")
    return binary("+", a, b)


def clip(x: Operand, low: "Operand | None", high: "Operand | None") -> Operand:
    """Where the limits cross the upper one wins, unlike in our own clamp."""
    if isinstance(x, Term) and not x.scope.arithmetic.is_float:
        raised = x if low is None else call("max", x, low)
        return raised if high is None else call("min", raised, high)
    if low is None or high is None:
        return call("clamp", x, -math.inf if low is None else low, math.inf if high is None else high)
    return call("clamp", x, where(high < low, high, low), high)


def rounded(x: Operand, decimals: Operand) -> Operand:
    if not equals(decimals, 0):
        raise Error("rounding to decimals is not exact in binary; write it out, as in round(x * 100) / 100")
    return call("round", x)


def filled(like: Operand, value: Operand, dtype: object) -> Operand:
    """`value` for every element of `like`."""
    is_bool = (dtype_of(like) if dtype is None else as_dtype(dtype)).name == "bool"
    value = truth(value) if is_bool else cast(value, dtype)
    return where(False, truth(like), value) if isinstance(like, Term) else value


def isnan(x: Operand) -> Operand:
    return binary("ne", x, x)


def _logaddexp(a: Operand, b: Operand) -> Operand:
    """The choices keep equal infinities from making a NaN, and give each of two equal values half the slope."""
    tied = where(binary("eq", a, b), 0, -abs(a - b))
    return call("max", a, b) + call("softplus", tied)


def nan_to_num(x: Operand, nan: Operand, posinf: "Operand | None", neginf: "Operand | None") -> Operand:
    if posinf is None or neginf is None:
        raise Error("nan_to_num replaces ±inf by limits that depend on the tensor's type; give posinf and neginf")
    return where(isnan(x), nan, where(binary("eq", x, math.inf), posinf, where(binary("eq", x, -math.inf), neginf, x)))


def _own(name: str) -> Callable[..., Operand]:
    return lambda *operands: call(name, *operands)


def _operator(symbol: str) -> Callable[[Operand, Operand], Operand]:
    return lambda a, b: binary(symbol, a, b)


LOGIC: Mapping[str, Callable[..., Operand]] = {"&": both, "|": either, "^": _operator("ne"), "~": negation}


def logical(symbol: str, *operands: Operand) -> Operand:
    """`&`, `|`, `^` or `~` on truths."""
    if not all(map(is_truth, operands)):
        instead = {"|": ", or abs(x) for |x|", "^": ", or x ** 2 for a power"}.get(symbol, "")
        raise Error(
            f"`{symbol}` takes comparisons here, not the bits of numbers; write (mask != 0) for a mask{instead}"
        )
    return LOGIC[symbol](*operands)


_OWN = ("abs", "ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p", "log2", "sin", "sqrt", "tanh")

OF_ONE: Mapping[str, Callable[[Operand], Operand]] = {
    **{name: _own(name) for name in _OWN},
    "absolute": _own("abs"),
    "bitwise_not": lambda x: logical("~", x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "fix": lambda x: OF_ONE["trunc"](x),
    "isfinite": lambda x: abs(x) < math.inf,
    "isinf": lambda x: binary("eq", abs(x), math.inf),
    "isnan": isnan,
    "isneginf": lambda x: binary("eq", x, -math.inf),
    "isposinf": lambda x: binary("eq", x, math.inf),
    "log10": lambda x: call("log2", x) * math.log10(2),
    "logical_not": negation,
    "negative": lambda x: -x,
    "positive": number,
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: binary("/", 1, x),
    "square": lambda x: x * x,
    "trunc": lambda x: where(x < 0, call("ceil", x), call("floor", x)),
}

OF_TWO: Mapping[str, Callable[[Operand, Operand], Operand]] = {
    "bitwise_and": lambda a, b: logical("&", a, b),
    "bitwise_or": lambda a, b: logical("|", a, b),
    "bitwise_xor": lambda a, b: logical("^", a, b),
    "fmax": lambda a, b: where(either(a < b, isnan(a)), b, a),
    "fmin": lambda a, b: where(either(a > b, isnan(a)), b, a),
    "greater": _operator("gt"),
    "greater_equal": _operator("ge"),
    "less": _operator("lt"),
    "less_equal": _operator("le"),
    "logaddexp": _logaddexp,
    "logical_and": lambda a, b: both(truth(a), truth(b)),
    "logical_or": lambda a, b: either(truth(a), truth(b)),
    "logical_xor": lambda a, b: binary("ne", truth(a), truth(b)),
    "maximum": _own("max"),
    "minimum": _own("min"),
    "multiply": _operator("*"),
    "not_equal": _operator("ne"),
    "true_divide": _operator("/"),
}

DTYPES = {name: DType(name) for name in (*_FORMATS, "bool", "int16", "int64")}
CONSTANTS = {"e": math.e, "inf": math.inf, "nan": math.nan, "pi": math.pi}
