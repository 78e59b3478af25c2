"""Where a source graph leaves the compiler a choice. Decided from the graph alone, before any input is seen."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property, reduce
from operator import or_

from wavesmith.formats import F16
from wavesmith.judge.verify.gains import find_magnified
from wavesmith.language.axes import dependents
from wavesmith.language.constants import find_constants
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.functions.definition import EXACT
from wavesmith.language.graph import Node, Op, is_const, is_made, is_power_of_two, walk
from wavesmith.language.precision import OUTPUT, STANDARD, Precision
from wavesmith.language.program import Program

_LINEAR = (Op.ADD, Op.MUL, Op.NEG)


class _Holds(Flag):
    """The constants within a sum of products, with which another one could be merged."""

    NOTHING = 0
    FACTOR = auto()
    TERM = auto()


@dataclass(frozen=True)
class Freedoms:
    order: tuple[Node, ...]  # operands first
    constant: frozenset[Node]  # made of numbers alone, so it may be computed in float64
    folded: frozenset[Node]  # sums and products that may stay unrounded, and whose constants may be merged
    # At `standard`: the roundoffs by which each of those may err, relative to itself. At `fast`, it is to its terms
    moved: dict[Node, int]
    assumed: dict[Node, Counter[Node]]  # for a step that may be folded: the scalars to keep in range, as powers
    magnified: frozenset[Node]  # calls that owe their relative bound
    widened: frozenset[Node]  # f16 steps that may be computed in f32
    # At a tolerance: each part that may be approximated whole, and whether it is a function of one exact input
    approximated: dict[Node, bool]

    @cached_property
    def ranged(self) -> Counter[Node]:
        return _greatest(self.assumed.values())


def is_approximate(value: Node) -> bool:
    return value.op is Op.CALL and FUNCTIONS[value.attr].bound is not EXACT


def _has_relative_bound(value: Node) -> bool:
    return value.op is Op.CALL and FUNCTIONS[value.attr].relative is not None


def find_freedoms(program: Program, scalars_in_range: bool = True) -> Freedoms:
    """`scalars_in_range` is whether the code may assume so."""
    results = program.roots
    order = tuple(walk(results))
    constant, precision = find_constants(order), program.precision
    folded = _folded(order, constant, not precision.keeps_meaning) if not precision.is_accurate else frozenset()
    may_assume = scalars_in_range and not precision.is_accurate
    may_widen = precision == STANDARD and program.arithmetic is F16
    return Freedoms(
        order,
        frozenset(constant),
        folded,
        moved=_moved(order, folded) if precision.keeps_meaning else {},
        assumed=_assumed(order, constant, folded, given=precision.keeps_meaning) if may_assume else {},
        magnified=_magnified(order, results, constant, precision),
        widened=frozenset(dependents(results, _has_relative_bound) if may_widen else ()),
        approximated=_one_input_parts(order, results, constant) if precision.tolerance else {},
    )


def _magnified(
    order: tuple[Node, ...], results: tuple[Node, ...], constant: set[Node], precision: Precision
) -> frozenset[Node]:
    if precision == OUTPUT:
        return frozenset(filter(_has_relative_bound, order))
    return find_magnified(order, results, constant) if precision.keeps_meaning else frozenset()


def _folded(order: tuple[Node, ...], constant: set[Node], across_sums: bool) -> frozenset[Node]:
    """A lone x·a + b has nothing to fold. With one more constant, or a function beside it, it has.

    `across_sums` lets a factor reach into a sum of two inputs.
    """

    def pace(value: Node) -> int:
        return 0 if value in constant else 1 if value.uniform else 2

    holds: dict[Node, _Holds] = {}
    folded: set[Node] = set()
    for value in order:
        within = _Holds.NOTHING
        for arg in value.args:
            if pace(arg) == pace(value):
                within |= holds[arg]
        if is_approximate(value):
            holds[value] = _Holds.FACTOR | _Holds.TERM
            folded.update(arg for arg in value.args if holds[arg] and arg.op in _LINEAR)
        elif value.op not in _LINEAR:
            holds[value] = _Holds.NOTHING
        elif len({pace(arg) for arg in value.args}) == 1:
            holds[value] = within if across_sums or value.op is not Op.ADD else _Holds.NOTHING
        else:
            if _Holds.TERM in within or (within and value.op is Op.MUL):
                folded.add(value)
            holds[value] = within | (_Holds.FACTOR if value.op is Op.MUL else _Holds.TERM)
    for value in reversed(order):
        if value in folded:
            folded.update(arg for arg in value.args if arg.op in _LINEAR and (holds[arg] or arg.uniform))
    return frozenset(folded)


def _moved(order: tuple[Node, ...], folded: frozenset[Node]) -> dict[Node, int]:
    """A rounding moves only where two inexact factors meet. So the product in exp(x·s − m) is the one written."""
    factors: dict[Node, int] = {}  # of the product that ends here: those that are uniform and no power of two
    for value in order:
        if value.op in (Op.MUL, Op.NEG):
            factors[value] = sum(factors[arg] for arg in value.args)
        elif is_const(value):
            factors[value] = int(not is_power_of_two(value))
        else:  # a recipe may end on a factor, and a sum that cannot cancel may take one in
            factors[value] = int(value.uniform or is_approximate(value) or value in folded)
    gathered = {value for value in order if factors[value] > 1}
    for value in reversed(order):
        if is_approximate(value) or (value in gathered and value.op in (Op.MUL, Op.NEG)):
            gathered.update(arg for arg in value.args if factors[arg])
    return {value: 2 if value.op is Op.ADD else int(value in gathered) for value in folded}


def _assumed(
    order: tuple[Node, ...], constant: set[Node], folded: frozenset[Node], given: bool
) -> dict[Node, Counter[Node]]:
    """With `given`, the scalars as the caller gives them. Without, all that `setup` may multiply together."""
    scaled: set[Node] = set()  # what a factor can reach
    for value in reversed(order):
        if is_approximate(value) or (value in folded and (value.op is Op.MUL or value in scaled)):
            scaled.update([value, *value.args])
    assumed: dict[Node, Counter[Node]] = {}
    for value in order:
        if (value in folded and value in scaled) or (is_approximate(value) and len(value.args) > 1):
            uniform = [arg for arg in value.args if arg.uniform and arg not in constant]
            if given:
                assumed[value] = Counter(each for each in walk(uniform) if each.op is Op.SCALAR and not is_made(each))
            else:
                uniform = [arg for arg in uniform if not all(is_made(e) for e in walk([arg]) if e.op is Op.SCALAR)]
                assumed[value] = Counter(uniform) + _greatest(assumed[arg] for arg in value.args if arg in assumed)
    return assumed


def _greatest(counts: Iterable[Counter[Node]]) -> Counter[Node]:
    return reduce(or_, counts, Counter())


def _one_input_parts(order: tuple[Node, ...], results: tuple[Node, ...], constant: set[Node]) -> dict[Node, bool]:
    variable: dict[Node, Node] = {}  # the deepest value that a node is a function of, beside numbers
    worth_it: set[Node] = set()
    outermost = set(results)
    for value in order:
        if value in constant:
            continue
        args = [arg for arg in value.args if arg not in constant]
        variables = {variable[arg] for arg in args}
        if len(variables) == 1:
            variable[value] = variables.pop()
            if any(arg in worth_it and variable[arg] is not arg for arg in args):
                worth_it.add(value)
        else:
            variable[value] = value
            outermost.update(args)
        if is_approximate(value):
            worth_it.add(value)
    return {
        value: not variable[value].args
        for value in order
        if value in worth_it and (value in outermost or variable[value] is value)
    }
