"""The immutable, typed expression graph. Equal nodes are one object.

A source graph holds what the user wrote, and only the ops up to CALL. Lowering replaces each CALL by primitives.
"""

import math
from collections.abc import Callable, Container, Iterable
from enum import Enum, auto
from threading import Lock
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from wavesmith.formats import BOOL, Format


class Op(Enum):
    INPUT = auto()  # attr: its name. In the format that it arrives in
    SCALAR = auto()  # attr: its name
    CONST = auto()  # attr: a float64, rounded to the node's format only when code is made
    CONVERT = auto()  # to the node's format, nearest-even; float to i32 truncates, saturates and gives 0 for NaN
    ADD = auto()  # i32 wraps, here and below
    MUL = auto()
    NEG = auto()
    CMP = auto()  # attr: lt, le, gt, ge, eq (false on NaN), ne (true on NaN) or unordered
    SELECT = auto()  # (a CMP, value if true, value if false)
    INDEX = auto()  # an i32 leaf. attr: row, column, or columns for their number. This and the next three: see axes.py
    REDUCE = auto()  # attr: a Fold
    ROPE = auto()  # (value, cos, sin); attr: a Rope
    SPREAD = auto()  # its operand, taken to vary over the Extent that is its attr. A finished program has none
    CALL = auto()  # attr: the name of a function

    FMA = auto()
    MULZ = auto()  # optional: a product in which 0 beats inf and NaN, giving +0
    DIV = auto()  # optional: the correctly rounded quotient
    ABS = auto()
    MIN = auto()  # a lone quiet NaN loses; a signalling one may not
    MAX = auto()
    MINIMUM = auto()  # NaN wins
    MAXIMUM = auto()
    MED3 = auto()  # the median; with one NaN, any of the operands
    CLAMP01 = auto()  # to [0, 1]; NaN gives 0, unless the machine says otherwise
    COPYSIGN = auto()
    ROUND = auto()  # to a whole number, ties to even
    FLOOR = auto()
    CEIL = auto()
    LDEXP = auto()  # (f32 or f64, i32)
    MANTISSA = auto()  # frexp of an f32 or f64: in ±[0.5, 1); 0, inf and NaN pass through
    EXPONENT = auto()  # frexp's other part, as i32; 0 for 0, inf and NaN

    # Hardware transcendentals: 1 ULP. In f32 they flush subnormal arguments and results.
    EXP2 = auto()
    LOG2 = auto()
    RCP = auto()
    RSQRT = auto()
    SQRT = auto()
    TANH = auto()  # optional, and with no published bound

    BITCAST = auto()  # between f32 and i32; from a narrower format to i32, zero-extended (i8: sign-extended)
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()  # logical
    SAR = auto()  # arithmetic
    RANDOM = auto()  # 32 bits drawn for each element from the seed and its index

    ASSUME = auto()  # its operand, known to lie in the Span that is its attr; lowering drops it
    ROUNDED = auto()  # its operand, which no rewrite may fuse with what uses it; lowering drops it
    NATIVE = auto()  # attr: an instruction that a back end has fused its operands into

    __hash__ = object.__hash__  # Enum's own is slow, and ops are hashed in every pass


TRANSCENDENTALS = frozenset({Op.EXP2, Op.LOG2, Op.RCP, Op.RSQRT, Op.SQRT, Op.TANH})
_VARYING = frozenset({Op.INPUT, Op.INDEX, Op.REDUCE, Op.ROPE, Op.RANDOM})

Value: TypeAlias = "Node | float"


class Node:
    """Make nodes with `node`, `const` and the operators. `==` is identity: use `compare` for a CMP."""

    __slots__ = ("__weakref__", "args", "attr", "fmt", "op", "uniform")
    __match_args__ = ("op", "args", "attr")

    def __init__(self, op: Op, args: tuple["Node", ...], fmt: Format, attr: Any) -> None:
        self.op, self.args, self.fmt, self.attr = op, args, fmt, attr
        # The same for every element, so it can be computed once.
        self.uniform: bool = op not in _VARYING and all(arg.uniform for arg in args)

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return _intern, (self.op, self.args, self.fmt, self.attr)

    def __repr__(self) -> str:
        return describe(self)

    def __add__(self, other: Value) -> "Node":
        return node(Op.ADD, self, other)

    def __radd__(self, other: float) -> "Node":
        return node(Op.ADD, other, self)

    def __sub__(self, other: Value) -> "Node":
        return node(Op.ADD, self, -other)

    def __rsub__(self, other: float) -> "Node":
        return node(Op.ADD, other, -self)

    def __mul__(self, other: Value) -> "Node":
        return node(Op.MUL, self, other)

    def __rmul__(self, other: float) -> "Node":
        return node(Op.MUL, other, self)

    def __neg__(self) -> "Node":
        return const(-self.attr, self.fmt) if self.op is Op.CONST else node(Op.NEG, self)

    def __abs__(self) -> "Node":
        return node(Op.ABS, self)

    def __lt__(self, other: Value) -> "Node":
        return compare("lt", self, other)

    def __le__(self, other: Value) -> "Node":
        return compare("le", self, other)

    def __gt__(self, other: Value) -> "Node":
        return compare("gt", self, other)

    def __ge__(self, other: Value) -> "Node":
        return compare("ge", self, other)


class Derivative(NamedTuple):
    """What a `grad` was asked and what it gave, for the judge to check by its own means."""

    value: Node
    variable: Node
    slope: Node
    gradient: Node | None = None  # of the value; with one, the slope is their vector-Jacobian product


_NODES: WeakValueDictionary[tuple[object, ...], Node] = WeakValueDictionary()
_INTERNING = Lock()  # or two threads could each make the same node


def _intern(op: Op, args: tuple[Node, ...], fmt: Format, attr: Any) -> Node:
    key = (op, args, fmt, attr.hex() if op is Op.CONST else attr)  # by bits, since 0.0 == -0.0
    found = _NODES.get(key)
    if found is None:
        with _INTERNING:
            found = _NODES.setdefault(key, Node(op, args, fmt, attr))
    return found


def const(value: float, fmt: Format) -> Node:
    """An i32 constant wraps, so a bit pattern such as 0x80000000 may be given as it is."""
    if not fmt.is_float:
        value = (int(value) + 2**31) % 2**32 - 2**31
    return _intern(Op.CONST, (), fmt, float(value))


def leaf(op: Op, name: str, fmt: Format) -> Node:
    return _intern(op, (), fmt, name)


def node(op: Op, *args: Value, fmt: Format | None = None, attr: Any = None) -> Node:
    """Plain numbers, and the result unless `fmt` is given, take the format of the first operand that has one."""
    shared = next((arg.fmt for arg in args if isinstance(arg, Node) and arg.fmt is not BOOL), fmt)
    assert shared is not None, "give fmt when every operand is a plain number"
    operands = tuple(arg if isinstance(arg, Node) else const(arg, shared) for arg in args)
    return _intern(op, operands, fmt or shared, attr)


def with_args(original: Node, args: tuple[Node, ...]) -> Node:
    return original if args == original.args else _intern(original.op, args, original.fmt, original.attr)


def fma(a: Value, b: Value, c: Value) -> Node:
    return node(Op.FMA, a, b, c)


def compare(relation: str, a: Value, b: Value) -> Node:
    return node(Op.CMP, a, b, fmt=BOOL, attr=relation)


def select(condition: Node, if_true: Value, if_false: Value) -> Node:
    """Two plain numbers take the format of what was compared."""
    formats = [value.fmt for value in (if_true, if_false, condition.args[0]) if isinstance(value, Node)]
    return node(Op.SELECT, condition, if_true, if_false, fmt=formats[0])


def convert(value: Node, fmt: Format) -> Node:
    return value if value.fmt is fmt else node(Op.CONVERT, value, fmt=fmt)


def unconverted(value: Node) -> Node:
    return value.args[0] if value.op is Op.CONVERT else value


def bitcast(value: Node, fmt: Format) -> Node:
    return value if value.fmt is fmt else node(Op.BITCAST, value, fmt=fmt)


def call(name: str, *args: Value) -> Node:
    return node(Op.CALL, *args, attr=name)


def is_const(value: Node, number: float | None = None) -> bool:
    """Whether `value` is a constant; with `number`, exactly that one, the sign of zero included."""
    if value.op is not Op.CONST:
        return False
    return number is None or (value.attr == number and math.copysign(1, value.attr) == math.copysign(1, number))


def is_made(value: Node) -> bool:
    """Whether a leaf stands for what another step computed. No user's name has a dot."""
    return "." in value.attr


def is_power_of_two(value: Node) -> bool:
    """Of either sign. A product with one is exact."""
    return value.op is Op.CONST and abs(math.frexp(value.attr)[0]) == 0.5


def walk(roots: Iterable[Node], first: Callable[[Node], int] | None = None, done: Container[Node] = ()) -> list[Node]:
    """Every node under `roots` once, operands first, but for those `done`. `first` is a sort key among operands.

    Iterative, since graphs may be deep.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, operands_done = stack.pop()
        if operands_done:
            order.append(current)
        elif current not in seen and current not in done:
            seen.add(current)
            stack.append((current, True))
            args = sorted(current.args, key=first) if first else current.args
            stack.extend((arg, False) for arg in reversed(args))
    return order


def rebuild(roots: Iterable[Node], change: Callable[[Node, Node], Node]) -> tuple[Node, ...]:
    """Apply `change(original, original over its new operands)` to every node, operands first."""
    roots = tuple(roots)
    done: dict[Node, Node] = {}
    for original in walk(roots):
        done[original] = change(original, with_args(original, tuple(done[arg] for arg in original.args)))
    return tuple(done[root] for root in roots)


def describe(value: Node, depth: int = 4) -> str:
    """A short form for messages and comments."""
    if value.op is Op.CONST:
        return f"{value.attr:.9g}" if value.fmt.is_float else str(int(value.attr))
    if value.op in (Op.INPUT, Op.SCALAR):
        return value.attr
    name = value.fmt.name if value.op is Op.CONVERT else value.op.name.lower()
    name = str(value.attr) if value.op is Op.REDUCE or isinstance(value.attr, str) else name
    return f"{name}({', '.join(describe(arg, depth - 1) for arg in value.args) if depth else '…'})"
