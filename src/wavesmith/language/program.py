"""A program: an expression's source graph, with every choice that fixes what it computes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from wavesmith.errors import Error, choose, excerpt, unknown
from wavesmith.formats import BF16, E2M1, F16, F32, F64, I32, Format, find_format
from wavesmith.language.axes import ExtentOf, dependents, find_extents, is_pointwise
from wavesmith.language.build import READING, NeedsF32, Scope, check_size
from wavesmith.language.constants import warn_of_lost_constants
from wavesmith.language.graph import Derivative, Node, Op, rebuild, walk
from wavesmith.language.parse import parse
from wavesmith.language.precision import ACCURATE, FAST, OUTPUT, STANDARD, Precision, find_precision
from wavesmith.language.shapes import ELEMENT, Extent
from wavesmith.language.trace import trace
from wavesmith.targets import Target

Expression: TypeAlias = str | Callable[..., Any]

# What each compute format does its arithmetic in.
ARITHMETIC = {F32: F32, F16: F16, BF16: F32, F64: F64, I32: I32}
ROUNDINGS = ("nearest", "stochastic", "away", "zero")
SATURATIONS = ("both", "upper", "lower", "none")


@dataclass(frozen=True)
class Output:
    value: Node  # in the arithmetic format, before the pack
    fmt: Format
    rounding: str = "nearest"
    extent: Extent = ELEMENT  # any other makes it a vector
    partial: bool = False  # it is a reduction, which each workgroup takes over the part that it sees
    magnified: bool = False  # what reads it may magnify its error, as a sum of many does

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"


@dataclass(frozen=True)
class Program:
    text: str  # on one line, and safe in a comment of any language that we write
    inputs: tuple[Node, ...]  # INPUT nodes, in order of first appearance; `attr` is the name
    scalars: tuple[Node, ...]  # SCALAR nodes, in the order declared
    outputs: tuple[Output, ...]
    arithmetic: Format
    precision: Precision
    saturate: str = "both"  # which ends of i8 and u8 saturate; at the others the low byte is kept
    derivatives: tuple[Derivative, ...] = field(default=(), compare=False)  # one for each `grad`; they change no code
    variables: tuple[Node, ...] = field(default=(), compare=False)  # the x of each grad(y, x, dy)

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def roots(self) -> tuple[Node, ...]:
        """Each output's value."""
        return tuple(output.value for output in self.outputs)

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether each element of each result depends on that element of the inputs alone."""
        return all(each.extent == ELEMENT for each in self.outputs) and is_pointwise(self.roots)

    @property
    def rounding(self) -> str:
        """The one that was asked for. Outputs that it does not apply to round to nearest."""
        return next((output.rounding for output in self.outputs if output.rounding != "nearest"), "nearest")

    def own_name(self, name: str) -> str:
        """What we call a port of our own, such as `seed`: with underscores, if an input or a scalar has its name."""
        while any(each.attr == name for each in (*self.inputs, *self.scalars)):
            name += "_"
        return name

    @property
    def output_names(self) -> list[str]:
        several = len(self.outputs) > 1
        return [self.own_name(f"out{number if several else ''}") for number in range(len(self.outputs))]

    def with_rough_quotients(self) -> "Program":
        return replace(self, precision=replace(self.precision, rough_quotients=True))

    def rebuilt(self, change: Callable[[Node, Node], Node]) -> "Program":
        """With its graph changed as `rebuild` does it."""
        values = zip(self.outputs, rebuild(self.roots, change), strict=True)
        return replace(self, outputs=tuple(replace(output, value=value) for output, value in values))

    def with_leaves(self, changed: Mapping[Node, Node]) -> "Program":
        """With some inputs and scalars replaced by others."""
        leaves = [changed.get(each, each) for each in (*self.inputs, *self.scalars)]
        return replace(
            self.rebuilt(lambda old, new: changed.get(old, new)),
            inputs=tuple(each for each in leaves if each.op is Op.INPUT),
            scalars=tuple(each for each in leaves if each.op is Op.SCALAR),
        )


def make_program(
    expression: Expression,
    target: Target,
    *,
    out: object = None,
    scalars: str | Iterable[str] = (),
    compute: object = "f32",
    formats: Mapping[str, object] | None = None,
    precision: object = "standard",
    rounding: str = "nearest",
    saturate: str = "both",
    extent_of: ExtentOf | None = None,
) -> Program:
    """Read and check everything that a user says about an expression's meaning.

    `extent_of` gives the inputs' roles in an operation on matrices. Without it, no element can see another.
    """
    compute_format = find_format(compute, target)
    if compute_format not in ARITHMETIC:
        raise Error(
            f"{compute_format} is a storage format: compute in {', '.join(map(str, ARITHMETIC))}, "
            f"and name {compute_format} in `out` or `formats`"
        )
    arithmetic = ARITHMETIC[compute_format]
    chosen_precision = find_precision(precision, arithmetic)
    if chosen_precision is ACCURATE and arithmetic is not F32:
        raise Error(f"precision 'accurate' needs f32 arithmetic, not {arithmetic}; use compute='f32' or 'standard'")
    if not isinstance(formats, Mapping | None):
        raise Error(f"formats maps names to formats, as in {{'x': 'bf16'}}; got {excerpt(formats)}")
    named_formats = {name: _storage_format(fmt, target) for name, fmt in (formats or {}).items()}
    scalar_names = split_names(scalars)

    scope = Scope(compute_format, arithmetic, scalar_names, named_formats, {}, chosen_precision, extent_of=extent_of)
    try:
        text, values = _read(expression, scope)
    except NeedsF32:
        arithmetic = F32
        scope = replace(scope, arithmetic=F32, leaves={}, differentiated=0, derivatives=[], variables=[])
        text, values = _read(expression, scope)
    for kind, names in (("scalar", scalar_names), ("input", named_formats)):
        for name in names:
            if name not in scope.leaves:
                raise unknown(kind, name, scope.leaves)
    inputs = tuple(leaf for leaf in scope.leaves.values() if leaf.op is Op.INPUT)
    if not inputs:
        raise Error(f"{excerpt(text)} has no per-element input; use a name that is not a scalar, such as x")
    check_size(values)
    _check_tables(values, scope.turns)
    warn_of_lost_constants(values)

    outputs = _outputs(values, compute_format if out is None else out, target, choose("rounding", rounding, ROUNDINGS))
    outputs = _with_extents(outputs, extent_of)
    if _needs_standard(outputs, chosen_precision):
        outputs = tuple(replace(output, magnified=chosen_precision is OUTPUT) for output in outputs)
        chosen_precision = STANDARD
    if chosen_precision is OUTPUT:
        _check_faithful(outputs, arithmetic)
    saturate = choose("saturate", saturate, SATURATIONS)
    if saturate != "both" and not any(output.fmt.bits == 8 and not output.fmt.is_float for output in outputs):
        raise Error(f"saturate={saturate!r} applies to i8 and u8 outputs; other packs have fixed rules")
    scalar_leaves = tuple(scope.leaves[name] for name in scalar_names)
    derivatives, variables = tuple(scope.derivatives), tuple(scope.variables)
    return Program(text, inputs, scalar_leaves, outputs, arithmetic, chosen_precision, saturate, derivatives, variables)


def _read(expression: Expression, scope: Scope) -> tuple[str, tuple[Node, ...]]:
    if not (isinstance(expression, str) or callable(expression)):
        raise Error(f"an expression is text such as 'gelu(x)', or a Python function; got {excerpt(expression)}")
    outer = READING.set(scope)
    try:
        return parse(expression, scope) if isinstance(expression, str) else trace(expression, scope)
    finally:
        READING.reset(outer)


def _check_tables(values: Sequence[Node], turns: Sequence[Node]) -> None:
    """An input that nothing reads is taken for a matrix, which a table is not."""
    used = set(walk(values)) if turns else set()
    for each in walk(table for turn in turns for table in turn.args[1:]):
        if each.op is Op.INPUT and each not in used:
            raise Error(f"no result depends on the rope that reads {each.attr}; leave it out")


def _with_extents(outputs: tuple[Output, ...], extent_of: ExtentOf | None) -> tuple[Output, ...]:
    """Where no element looks beyond itself every result is a matrix, even one that reads only `rows`."""
    roots = [output.value for output in outputs]
    if is_pointwise(roots):
        return outputs
    extents = find_extents(roots, extent_of) if extent_of else dict.fromkeys(roots, ELEMENT)
    values = rebuild(roots, lambda old, new: new.args[0] if new.op is Op.SPREAD else new)
    return tuple(
        replace(output, value=value, extent=extents[output.value])
        for output, value in zip(outputs, values, strict=True)
    )


def _needs_standard(outputs: Sequence[Output], precision: Precision) -> bool:
    """A fit's error would be summed. And `fast` knows neither a mask's -inf nor how large a reduction may be."""
    roots = [output.value for output in outputs]
    if precision.tolerance or precision is OUTPUT:
        return not is_pointwise(roots)
    if precision is not FAST:
        return False
    reducing = dependents(roots, lambda value: value.op is Op.REDUCE)
    elements = [output.value for output in outputs if output.extent == ELEMENT]
    return not reducing.isdisjoint([*elements, *(each.args[0] for each in reducing if each.op is Op.REDUCE)])


def split_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Names given as a list, or in one text with commas or spaces between."""
    items = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(items, Iterable):
        raise Error(f"expected a list of names, not {excerpt(given)}")
    if isinstance(items, set | frozenset):  # its order changes between runs
        items = sorted(items, key=str)
    return tuple(dict.fromkeys(name for item in items for name in str(item).replace(",", " ").split()))


def split_formats(given: object) -> list[object]:
    """One format, or several as a list or with commas between."""
    if isinstance(given, str):
        return list(given.split(","))
    return list(given) if isinstance(given, list | tuple) and given else [given]


def _storage_format(name: object, target: Target) -> Format:
    fmt = find_format(name, target)
    if fmt is E2M1:
        raise Error("e2m1 (fp4) exists only in MX blocks: add quantize='mx', which ws.gemm and ws.elementwise take")
    return fmt


def _outputs(values: Sequence[Node], out: object, target: Target, rounding: str) -> tuple[Output, ...]:
    formats = [_storage_format(name, target) for name in split_formats(out)]
    if len(formats) == 1:
        formats *= len(values)
    if len(formats) != len(values):
        raise Error(f"the expression has {len(values)} result(s) but `out` names {len(formats)}; give one, or one each")
    check_rounding(rounding, formats)
    return tuple(Output(value, fmt, rounding_of(fmt, rounding)) for value, fmt in zip(values, formats, strict=True))


def _check_faithful(outputs: Sequence[Output], arithmetic: Format) -> None:
    """A faithful result needs arithmetic with bits to spare, and a pack that adds at most half a step."""
    if arithmetic is not F32:
        raise Error(
            f"precision 'output' needs f32 arithmetic, not {arithmetic}; use compute='f32', and name the formats of "
            "the inputs in `formats`"
        )
    for output in outputs:
        if output.fmt.bits > 16:
            raise Error(
                f"precision 'output' needs results of 16 bits or fewer, not {output.fmt}; name their formats in "
                "`out`, or use 'standard' or 'accurate'"
            )
        if output.rounding in ("stochastic", "zero"):
            raise Error(f"precision 'output' leaves no room for rounding={output.rounding!r}; use 'fast' with it")


def rounding_of(fmt: Format, asked: str) -> str:
    return asked if fmt is BF16 or (fmt.is_fp8 and asked == "stochastic") else "nearest"


def check_rounding(asked: str, formats: Sequence[Format]) -> None:
    if any(rounding_of(fmt, asked) == asked for fmt in formats):
        return
    if asked == "stochastic":
        raise Error(f"stochastic rounding needs a bf16 or 8-bit float output, not {formats[0]}")
    raise Error(f"rounding={asked!r} needs a bf16 output, not {formats[0]}")
