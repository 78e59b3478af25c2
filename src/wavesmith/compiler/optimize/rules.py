"""Algebra on primitives. Each rule is one identity, and says whether it changes a rounding.

Where the precision keeps an expression's meaning, a rule may drop a rounding, or move one that stays relative to the
value that it rounds. It may not turn the rounding of a sum into roundings of its terms, which can be far larger.

A commutative operation keeps its most constant operand second, so rules look for it only there.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

from wavesmith.compiler.optimize.scalars import Scalars
from wavesmith.formats import F16, F32, I32, Format
from wavesmith.language.functions.definition import Machine
from wavesmith.language.graph import (
    Node,
    Op,
    compare,
    const,
    fma,
    is_const,
    is_power_of_two,
    node,
    rebuild,
    select,
    walk,
    with_args,
)
from wavesmith.language.precision import Precision

# At `fast`, any scalar may be folded with constants up to 2^FOLD_LIMIT: the room that SCALAR_RANGE leaves.
FOLD_LIMIT = {F32: 7, F16: 3}


@dataclass
class Context:
    machine: Machine
    precision: Precision
    distributes_scalars: bool = True  # trades a product in the body for two uniform operands of one fma
    uses: Counter[Node] = field(default_factory=Counter)
    scalars: Scalars = field(default_factory=Scalars)

    def is_unshared(self, value: Node) -> bool:
        """Whether rewriting its one user makes `value` dead."""
        return self.uses[value] <= 1


Rule: TypeAlias = Callable[[Node, Any], Node | None]  # takes a Context, or a back end's subclass of it
Rules: TypeAlias = dict[Op, list[Rule]]

EXACT: Rules = defaultdict(list)  # the same bits, but for NaN payloads
FOLDING: Rules = defaultdict(list)  # constants and scalars gathered
CONTRACTION: Rules = defaultdict(list)


def rule(group: Rules, *ops: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:
            group[op].append(function)
        return function

    return register


def count_uses(roots: Iterable[Node]) -> Counter[Node]:
    roots = list(roots)
    return Counter([*roots, *(arg for value in walk(roots) for arg in value.args)])


def rewrite(roots: Iterable[Node], context: Context, *groups: Rules) -> tuple[Node, ...]:
    """One pass, operands first. What a rule makes is rewritten too."""
    roots = tuple(roots)
    original_uses = count_uses(roots)
    context.uses = Counter()
    settled: set[Node] = set()

    def change(original: Node, current: Node) -> Node:
        result = _settle(current, context, groups, settled)
        # A node that a rule only passes on takes over its user's uses.
        context.uses[result] += original_uses[original] - (context.uses[result] > 0 and result in current.args)
        return result

    return rebuild(roots, change)


def _settle(value: Node, context: Context, groups: tuple[Rules, ...], settled: set[Node]) -> Node:
    if value not in settled:
        value = with_args(value, tuple([_settle(arg, context, groups, settled) for arg in value.args]))
        for group in groups:
            for apply in group.get(value.op, ()):
                if (better := apply(value, context)) is not None:
                    return _settle(better, context, groups, settled)
        settled.add(value)
    return value


def simplify(roots: Iterable[Node], context: Context) -> tuple[Node, ...]:
    folded = rewrite(roots, context, EXACT, {} if context.precision.is_accurate else FOLDING)
    return rewrite(folded, context, EXACT, CONTRACTION)


def _constancy(value: Node) -> int:
    return 2 if is_const(value) else int(value.uniform)


@rule(EXACT, Op.ADD, Op.MUL, Op.MULZ, Op.FMA, Op.MIN, Op.MAX, Op.MINIMUM, Op.MAXIMUM, Op.AND, Op.OR, Op.XOR)
def constant_second(value: Node, context: Context) -> Node | None:
    a, b, *rest = value.args
    return with_args(value, (b, a, *rest)) if _constancy(a) > _constancy(b) else None


_RELATIONS: dict[str, Callable[[float, float], bool]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "unordered": lambda a, b: math.isnan(a) or math.isnan(b),
}
_EVALUATE: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.FMA: lambda a, b, c: a * b + c,
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.MIN: min,
    Op.MAX: max,
    Op.MINIMUM: min,
    Op.MAXIMUM: max,
    Op.MED3: lambda *three: sorted(three)[1],
    Op.COPYSIGN: math.copysign,
    Op.RCP: lambda a: 1 / a if a else math.copysign(math.inf, a),
}


@rule(EXACT, *_EVALUATE)
def fold_constants(value: Node, context: Context) -> Node | None:
    """In float64, so that a chain of constants is rounded once."""
    if not all(is_const(arg) and not math.isnan(arg.attr) for arg in value.args):
        return None
    operands = [arg.attr if arg.fmt.is_float else int(arg.attr) for arg in value.args]
    return folded_const(_EVALUATE[value.op](*operands), value.fmt)


def folded_const(number: float, fmt: Format) -> Node:
    """It keeps its float64 digits, unless the format would overflow or underflow there."""
    return const(number if not fmt.is_float or _is_normal(number, fmt) else fmt.round(number), fmt)


@rule(EXACT, Op.CONVERT)
def convert_constant(value: Node, context: Context) -> Node | None:
    (source,) = value.args
    return const(source.fmt.round(source.attr), value.fmt) if is_const(source) and value.fmt.is_float else None


@rule(EXACT, Op.SELECT)
def decided_choice(value: Node, context: Context) -> Node | None:
    condition, if_true, if_false = value.args
    if all(map(is_const, condition.args)):
        holds = _RELATIONS[condition.attr](*(arg.fmt.round(arg.attr) for arg in condition.args))
        return if_true if holds else if_false
    return if_true if if_true is if_false else None


@rule(EXACT, Op.ADD, Op.MUL)
def identity(value: Node, context: Context) -> Node | None:
    """x·1, x·-1 and x + -0. For floats x + 0 stays: it changes -0."""
    x, k = value.args
    if value.op is Op.ADD:
        return x if is_const(k, -0.0 if value.fmt.is_float else 0) else None
    return x if is_const(k, 1) else -x if is_const(k, -1) else None


@rule(EXACT, Op.NEG, Op.ABS, Op.MUL, Op.FMA)
def signs(value: Node, context: Context) -> Node | None:
    """A negation goes where it is free everywhere: into a constant, or nowhere."""
    match value:
        case Node(Op.NEG, (Node(Op.NEG, (x,)),)):
            return x
        case Node(Op.ABS, (Node(Op.NEG | Op.ABS, (x,)),)):
            return abs(x)
        case Node(Op.NEG, (Node(Op.MUL, (a, b)) as product,)) if context.is_unshared(product):
            return a * -b
        case Node(Op.MUL | Op.FMA, (Node(Op.NEG, (a,)), b, *rest)) if is_const(b) or b.op is Op.NEG:
            return with_args(value, (a, -b, *rest))
    return None


@rule(EXACT, Op.BITCAST)
def cast_back(value: Node, context: Context) -> Node | None:
    match value.args:
        case (Node(Op.BITCAST, (x,)),) if x.fmt is value.fmt:
            return x
    return None


@rule(EXACT, Op.SELECT)
def step_by_clamp(value: Node, context: Context) -> Node | None:
    """1 if x > 0 else 0 is x·inf clamped to [0, 1], where the clamp turns NaN (0·inf too) into 0."""
    match value.args:
        case (Node(Op.CMP, (x, zero), "gt"), one, other) if (
            is_const(zero, 0) and is_const(one, 1) and is_const(other, 0) and x.fmt is value.fmt
        ):
            if context.machine.clamp_zeroes_nan and x.fmt in (F32, F16):
                return node(Op.CLAMP01, x * math.inf)
    return None


@rule(EXACT, Op.MIN, Op.MAX, Op.MED3)
def unit_clamp(value: Node, context: Context) -> Node | None:
    match value:
        case (
            Node(Op.MED3, (x, low, high))
            | Node(Op.MIN, (Node(Op.MAX, (x, low)), high))
            | Node(Op.MAX, (Node(Op.MIN, (x, high)), low))
        ) if is_const(low, 0) and is_const(high, 1) and value.fmt in (F32, F16) and context.machine.clamp_zeroes_nan:
            return node(Op.CLAMP01, x)
    return None


def _is_normal(number: float, fmt: Format) -> bool:
    return fmt.smallest_normal <= abs(number) <= fmt.max


def _may_gather(a: Node, b: Node, context: Context) -> bool:
    """Whether a·b is uniform, and can be taken first without leaving the format's range."""
    if not (a.uniform and b.uniform):
        return False
    if a.fmt is I32:
        return True
    if is_const(a) and is_const(b):
        return _is_normal(a.attr * b.attr, a.fmt)
    if context.precision.keeps_meaning:
        factors = [each.attr for each in (a, b) if is_const(each)]
        return any(0 < abs(factor) < math.inf for factor in factors) and context.scalars.may_multiply(a, b)
    if not (is_const(a) or is_const(b)):
        return a.fmt is not F16
    constant, scalar = (a, b) if is_const(a) else (b, a)
    size = constant.attr * (scalar.args[1].attr if scalar.op is Op.MUL and is_const(scalar.args[1]) else 1)
    return 0 < abs(size) < math.inf and abs(math.log2(abs(size))) <= FOLD_LIMIT.get(a.fmt, 64)


@rule(FOLDING, Op.MUL, Op.FMA)
def gather_factors(value: Node, context: Context) -> Node | None:
    """(x·a)·b = x·(a·b) for uniform a and b, across a function's boundary too."""
    match value.args:
        case (Node(Op.MUL, (x, a)) as inner, b, *rest) if context.is_unshared(inner) and _may_gather(a, b, context):
            return with_args(value, (x, a * b, *rest))
    return None


@rule(FOLDING, Op.MUL)
def distribute_factor(value: Node, context: Context) -> Node | None:
    """(x·a + b)·c = x·(a·c) + b·c for uniform a, b and c. Not (x + b)·c, whose sum may be exact."""
    inner, c = value.args
    match inner:
        case Node(Op.FMA, (x, a, b)):
            pass
        case Node(Op.ADD, (Node(Op.MUL, (x, a)) as product, b)) if context.is_unshared(product):
            pass
        case _:
            return None
    gathers = _may_gather(a, c, context) and _may_gather(b, c, context)
    if not (gathers and not x.uniform and context.is_unshared(inner) and value.fmt.is_float):
        return None
    if context.precision.keeps_meaning and not (_cancels_alike(x, a, b, c) and context.scalars.sizes(c).finite):
        return None
    return fma(x, a * c, b * c) if context.distributes_scalars or is_const(c) else None


def _cancels_alike(x: Node, a: Node, b: Node, c: Node) -> bool:
    """Whether x·a + b cancels just as far once a and b are multiplied by c and rounded, as in (1 − 2·r)·c."""
    if is_power_of_two(c) or (is_power_of_two(a) and is_power_of_two(b)) or b in (a, -a):
        return True
    if not (is_const(a) and is_const(b)):
        return False
    if _is_never_negative(x) and (a.attr > 0) == (b.attr > 0):
        return True
    if not is_const(c):
        return False
    before, after = (
        Fraction(x.fmt.round(a.attr * factor)) / Fraction(x.fmt.round(b.attr * factor) or math.ulp(0))
        for factor in (1, c.attr)
    )
    return before == after


def _is_never_negative(value: Node, depth: int = 4) -> bool:
    match value:
        case Node(Op.CONST, _, number):
            return number >= 0
        case Node(Op.MUL, (a, b)) if a is b:
            return True
        case Node(Op.ADD | Op.MUL | Op.FMA | Op.RCP, args) if depth:
            return all(_is_never_negative(arg, depth - 1) for arg in args)
    return value.op in (Op.ABS, Op.EXP2, Op.SQRT, Op.CLAMP01)


_SMALL_TERM = 16  # a larger one may be there to round, as in x + 1.5·2^23 - 1.5·2^23


@rule(FOLDING, Op.ADD)
def gather_terms(value: Node, context: Context) -> Node | None:
    """fma(x, a, b) + c = fma(x, a, b + c) for small constants whose sum is exact, as in tanh(x) + 1."""
    match value.args:
        case (Node(Op.FMA, (x, a, Node(Op.CONST, _, b))) as inner, Node(Op.CONST, _, c)) if context.is_unshared(inner):
            rounded = value.fmt.round
            if c and max(abs(b), abs(c)) <= _SMALL_TERM and rounded(b + c) == rounded(b) + rounded(c):
                return fma(x, a, b + c)
    return None


@rule(CONTRACTION, Op.ADD)
def contract(value: Node, context: Context) -> Node | None:
    """a·b + c in one rounding. A uniform product stays apart: `setup` computes it.

    Of two products the second is fused, so that the sum can build up in the first input's register.
    """
    if value.fmt.is_float:
        for product, c in (value.args[::-1], value.args):
            if product.op is Op.MUL and context.is_unshared(product) and product.uniform == value.uniform:
                return node(Op.FMA, *product.args, c)
    return None


EXPANSION: Rules = defaultdict(list)


@rule(EXPANSION, Op.ROUNDED)
def drop_mark(value: Node, context: Context) -> Node | None:
    return value.args[0]


@rule(EXPANSION, Op.MINIMUM, Op.MAXIMUM)
def keep_nan_by_choice(value: Node, context: Context) -> Node | None:
    """For machines whose min and max drop NaN."""
    a, b = value.args
    is_min = value.op is Op.MINIMUM
    plain = node(Op.MIN if is_min else Op.MAX, a, b)
    if not value.fmt.is_float:
        return plain
    if (value.op, value.fmt) in context.machine.natives:
        return None
    if not is_const(b) or math.isnan(b.attr):
        return select(compare("unordered", a, b), math.nan, plain)
    match a:
        case Node(Op.SELECT, (Node(Op.CMP, (x, limit), "lt" | "le" | "gt") as test, chosen, other)) if (
            chosen is limit and other is x and is_const(limit) and context.is_unshared(a)
        ):  # the other half of a clamp: one NaN test serves both
            clamped = with_args(plain, (node(Op.MIN if test.attr == "gt" else Op.MAX, x, limit), b))
            return select(compare("unordered", x, x), math.nan, clamped)
    return select(a > b if is_min else a <= b if is_const(b, 0) else a < b, b, a)  # max(-0, 0) is 0
