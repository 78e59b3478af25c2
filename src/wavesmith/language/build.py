"""Source-graph construction, with the checks that text and traced functions have in common."""

import math
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from wavesmith.errors import Error, excerpt
from wavesmith.formats import BOOL, F16, I32, Format
from wavesmith.language.adjoint import vector_jacobian
from wavesmith.language.axes import ExtentOf, by_role, find_extents, is_pointwise, joined
from wavesmith.language.derivative import derivative
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.graph import (
    Derivative,
    Node,
    Op,
    compare,
    const,
    convert,
    is_const,
    leaf,
    node,
    select,
    unconverted,
    walk,
)
from wavesmith.language.precision import STANDARD, Precision
from wavesmith.language.shapes import ALL, ELEMENT

MAX_OPERATIONS = 2_000
MAX_REDUCTIONS = 64
NOT_A_VARIABLE = "grad(f, x) takes an input, a scalar or a step of f as x, as in grad(gelu(x), x)"
TAKERS = "ws.elementwise, ws.gemm, their commands and wavesmith.torch take it"
READING: ContextVar["Scope"] = ContextVar("the scope being read")  # for column(), which has no operand to ask


class NeedsF32(Exception):
    """Start again: f16 arithmetic holds neither a sum nor an index."""


@dataclass
class Scope:
    """The names of one expression, and the operations on its values."""

    compute: Format
    arithmetic: Format
    scalars: Sequence[str] = ()
    formats: Mapping[str, Format] = field(default_factory=dict)
    leaves: dict[str, Node] = field(default_factory=dict)  # filled in order of first appearance
    precision: Precision = STANDARD
    differentiated: int = 0  # operations, since each grad multiplies the work of the next
    derivatives: list[Derivative] = field(default_factory=list)
    variables: list[Node] = field(default_factory=list)  # the x of each grad(y, x, dy)
    extent_of: ExtentOf | None = None  # only where the expression is one of matrices
    turns: list[Node] = field(default_factory=list)  # each rope, also one that no result depends on

    def look_beyond_element(self, what: str, hint: str = "") -> None:
        if self.extent_of is None:
            cause = "needs an element's place" if what in ("row", "column") else "combines elements"
            raise Error(f"{what} {cause}, and this code sees each element by itself; {TAKERS}{hint}")
        if self.arithmetic is F16:
            raise NeedsF32

    def name(self, name: str) -> Node:
        if name not in self.leaves:
            op, default = (Op.SCALAR, self.arithmetic) if name in self.scalars else (Op.INPUT, self.compute)
            fmt = self.formats.get(name, default)
            if fmt.is_float and self.arithmetic is I32:
                raise Error(f"{name} is {fmt}, which i32 arithmetic cannot hold; use compute='f32'")
            self.leaves[name] = leaf(op, name, fmt)
        return convert(self.leaves[name], self.arithmetic)

    def number(self, value: float) -> Node:
        if self.arithmetic is I32:
            if not (-(2**31) <= value < 2**31 and value == int(value)):
                raise Error(f"{excerpt(value)} is not an i32; use a whole number in range, or compute='f32'")
        elif value != 0 and (isinstance(value, int) or math.isfinite(value)):
            rounded = math.inf if abs(value) > 1.7e308 else self.arithmetic.round(value)
            if math.isinf(rounded):
                raise Error(f"{excerpt(value)} is too large for {self.arithmetic}; compute in a wider format")
        return const(value, self.arithmetic)

    def value(self, operand: Node) -> Node:
        """A comparison used as a number is 1 or 0."""
        return self.where(operand, self.number(1), self.number(0)) if operand.fmt is BOOL else operand

    def where(self, condition: Node, if_true: Node, if_false: Node, unfold: int = 4) -> Node:
        """`if_true` where the condition holds or is not zero. `unfold` levels of and, or and not become choices."""
        if_true, if_false = self.value(if_true), self.value(if_false)
        if is_const(condition):
            return if_true if condition.attr else if_false
        if unfold and condition.op is Op.SELECT and any(is_const(arm) for arm in condition.args[1:]):
            test, *arms = condition.args
            return select(test, *(self.where(arm, if_true, if_false, unfold - 1) for arm in arms))
        return select(condition if condition.fmt is BOOL else compare("ne", condition, 0), if_true, if_false)

    def binary(self, symbol: str, a: Node, b: Node) -> Node:
        a, b = self.value(a), self.value(b)
        match symbol:
            case "+":
                return a + b
            case "-":
                return a - b
            case "*":
                return a * b
            case "/" | "**":
                return FUNCTIONS["divide" if symbol == "/" else "power"].apply([a, b])
        return compare(symbol, a, b)

    def grad(self, value: Node, variable: Node) -> Node:
        self._count_grad(value, variable)
        value = self.value(value)
        slope = derivative(value, variable, self.precision)
        self.derivatives.append(Derivative(value, variable, slope))
        return slope

    def summed_grad(self, value: Node, variable: Node, gradient: Node) -> Node:
        """The vector-Jacobian product, in the shape of the variable."""
        value, gradient, extent_of = self.value(value), self.value(gradient), self.extent_of or by_role((), ())
        extents = find_extents([value, variable, gradient], extent_of)
        own, theirs, is_plain = extents[value], extents[gradient], is_pointwise([value])
        self.variables.append(variable)
        if is_plain and extents[variable] == ELEMENT:
            return node(Op.SPREAD, gradient * self.grad(value, variable), attr=ELEMENT)
        self.look_beyond_element("the sum that grad(y, x, dy) takes for this x")
        for axis, role, has, wants in zip(("rows", "columns"), ("cols", "rows"), own, theirs, strict=True):
            if has == ALL != wants and not is_plain:
                way_out = f"name it in `{role}`" if own != (ALL, ALL) else "make it a scalar"
                raise Error(f"in grad(y, x, dy), y has one value for all {axis}, and dy must too; {way_out}")
        self._count_grad(value, variable)
        result = value, gradient, joined(own, theirs)
        product = vector_jacobian([result], variable, extent_of, self.precision)
        self.derivatives.append(Derivative(value, variable, product, gradient))
        return node(Op.SPREAD, product, attr=extents[variable])

    def _count_grad(self, value: Node, variable: Node) -> None:
        named = unconverted(variable)
        if named.op not in (Op.INPUT, Op.SCALAR) and variable not in walk([value]):
            raise Error(NOT_A_VARIABLE)
        self.differentiated += check_size([value])
        if self.differentiated > 4 * MAX_OPERATIONS:
            raise Error(f"the expression differentiates more than {4 * MAX_OPERATIONS} operations in all; split it")


def check_size(values: Sequence[Node]) -> int:
    order = walk(values)
    if sum(value.op is Op.REDUCE for value in order) > MAX_REDUCTIONS:
        raise Error(f"the expression has more than {MAX_REDUCTIONS} reductions; split it into several")
    if (size := len(order)) > MAX_OPERATIONS:
        raise Error(f"the expression has more than {MAX_OPERATIONS} operations; split it into several")
    return size
