"""Fit a program to its precision: the search proposes fits, and the cheapest that a judge passes is used."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Protocol, TypeAlias

import numpy as np

from wavesmith.compiler import amdgpu
from wavesmith.compiler.fit.allowances import Allowance, find_allowances
from wavesmith.compiler.fit.cost import estimate, machine, real_cost
from wavesmith.compiler.fit.curve import Curve
from wavesmith.compiler.fit.model import can_compute, computed
from wavesmith.compiler.fit.parts import find_parts, inner_variables, is_inexact_call, substituted
from wavesmith.compiler.fit.rough import roughened
from wavesmith.compiler.fit.search import EMULATED, find_fits, holds, pushes, worst_error
from wavesmith.compiler.optimize import alternatives, lower
from wavesmith.compiler.optimize.rules import Context, simplify
from wavesmith.compiler.optimize.spans import find_spans
from wavesmith.formats import F16, F32
from wavesmith.fragment import Fragment
from wavesmith.language.functions.definition import Array, Span
from wavesmith.language.graph import Node, Op, leaf, node, walk
from wavesmith.language.precision import FAST, OUTPUT, STANDARD, Precision
from wavesmith.language.program import Output, Program
from wavesmith.targets import Target

_WIDEST = 32  # wider code ranks fits the same way, and only takes longer to make
_SHORTLIST = 8
_CHECKED_BITS = 9  # a fit is run on 2^9 values of every binade, and 2^18 where the curve bends


class Judge(Hashable, Protocol):
    def emulate(self, fragment: Fragment, x: Array, push: Mapping[Op, int]) -> Array: ...

    def accepts(
        self, program: Program, span: Span, inside: Callable[[Array], Array], outside: Callable[[Array], Array]
    ) -> bool: ...


# Each proposes fits, and is asked only if those before it gave none that passed.
Rounds: TypeAlias = tuple[Callable[[Curve, Target, int, Judge], Iterator[Node]], ...]


@lru_cache(maxsize=256)
def choose_fits(program: Program, target: Target, width: int, judge: Judge) -> Program:
    """The program to generate code from. What no fit makes cheaper is left to the recipes."""
    if program.arithmetic not in (F32, F16):
        return program
    width = min(width, _WIDEST)
    # A part is ranked by itself. Within the whole, other work may hide the transcendentals that a fit would spare.
    searches = ((_plain_recipes,), (_output_fits,)) if program.precision == OUTPUT else ((_whole_fits, _inner_fits),)
    found = list(dict.fromkeys([program, *(_fitted(program, rounds, target, width, judge) for rounds in searches)]))
    return min(found, key=lambda each: real_cost(each, target, width)) if len(found) > 1 else program


def _fitted(program: Program, rounds: Rounds, target: Target, width: int, judge: Judge) -> Program:
    # Work on scalars is done once, so it is not worth the share of the error that a fit would take from the others.
    parts = find_parts(program.roots, of_scalars=rounds == (_plain_recipes,))
    allowances = find_allowances(program, parts)
    done: dict[Node, Node] = {}

    def change(original: Node, current: Node) -> Node:
        if original in allowances:
            variable = done[parts[original]]
            x = leaf(Op.INPUT, "x", program.arithmetic)
            alone = substituted(original, {parts[original]: x})
            span = find_spans((variable,), FAST)[variable]
            with np.errstate(all="ignore"):
                fit = _best_fit(alone, x, span, allowances[original], rounds, target, width, judge)
            current = current if fit is None else substituted(fit, {x: variable})
        done[original] = current
        return current

    return program.rebuilt(change)


@lru_cache(maxsize=256)
def _best_fit(
    part: Node, x: Node, span: Span, allowance: Allowance, rounds: Rounds, target: Target, width: int, judge: Judge
) -> Node | None:
    curve = Curve(part, x, span, allowance)
    if len(curve.table[0]) < 2:  # all but nowhere finite, as elu(x) / 0
        return None
    to_beat = real_cost(_program(curve, part), target, width)
    for propose in rounds:
        costs = {fit: real_cost(_program(curve, fit), target, width) for fit in propose(curve, target, width, judge)}
        for fit in sorted(costs, key=costs.__getitem__):
            if costs[fit] < to_beat and _passes(curve, fit, target, judge):
                return fit
    return None


def _whole_fits(curve: Curve, target: Target, width: int, judge: Judge) -> Iterator[Node]:
    x, program = curve.variable, _program(curve, curve.value)
    to_beat = estimate([lower(program, machine(target))[0].value], target, width)
    fits = find_fits(curve, target, width, to_beat)[:_SHORTLIST]
    for inner in inner_variables(curve.value, x)[:1]:
        outer = Curve(substituted(curve.value, {inner: x}), x, _span_of(curve, inner), curve.allowance)
        fits += [substituted(fit, {x: inner}) for fit in find_fits(outer, target, width, to_beat)[:4]]
    return (node(Op.ASSUME, fit, attr=_span(curve)) for fit in fits)


def _plain_recipes(curve: Curve, target: Target, width: int, judge: Judge) -> Iterator[Node]:
    span = _span_of(curve, curve.value)
    recipes = filter(can_compute, dict.fromkeys(_recipes(curve, target)))
    return (node(Op.ASSUME, recipe, attr=span) for recipe in recipes if holds(curve, recipe))


def _output_fits(curve: Curve, target: Target, width: int, judge: Judge) -> Iterator[Node]:
    """The recipes that promise less, as they are and with rough steps, beside the polynomials."""
    context = Context(machine(target), FAST)
    for recipe in _plain_recipes(curve, target, width, judge):
        yield recipe
        rough = (simplify([each], context)[0] for each in roughened(recipe.args[0]))
        yield from (node(Op.ASSUME, each, attr=_widened(recipe.attr, curve)) for each in rough if holds(curve, each))
    yield from _whole_fits(curve, target, width, judge)


def _recipes(curve: Curve, target: Target) -> Iterator[Node]:
    """Those of `fast`, and those that `standard` takes for a 16-bit output of a finite value."""
    x = curve.variable
    finite = Span(max(curve.span.low, x.fmt.min), min(curve.span.high, x.fmt.max), False)
    for precision, span in ((FAST, curve.span), (STANDARD, finite)):
        bounded = substituted(curve.value, {x: node(Op.ASSUME, x, attr=span)})
        program = Program("a recipe", (x,), (), (Output(bounded, F16),), x.fmt, precision)
        others = [{name: n} for name, count in alternatives(program, machine(target)).items() for n in range(1, count)]
        yield from (lower(program, machine(target), choices)[0].value for choices in ({}, *others))


def _inner_fits(curve: Curve, target: Target, width: int, judge: Judge) -> Iterator[Node]:
    """Where no form suits the whole, as in gelu(x) ** 2, its calls may still be fitted, to a tighter tolerance."""
    x = curve.variable
    calls = [value for value in walk([curve.value])[:-1] if is_inexact_call(value) and x in walk([value])]
    for call in filter(_is_innermost, calls[-2:]):
        tighter = Allowance.of_tolerance(curve.allowance.absolute / 3)
        fit = _best_fit(call, x, curve.span, tighter, (_whole_fits, _inner_fits), target, width, judge)
        if fit is not None:
            yield substituted(curve.value, {call: fit})


def _is_innermost(call: Node) -> bool:
    return not any(map(is_inexact_call, walk(call.args)))


def _span_of(curve: Curve, value: Node) -> Span:
    bounded = substituted(value, {curve.variable: node(Op.ASSUME, curve.variable, attr=curve.span)})
    return find_spans((bounded,), FAST)[bounded]


def _span(curve: Curve) -> Span:
    """What a fit can give, so that a pack may skip a clamp."""
    y = curve.table[1]
    left, right = curve.asymptotes
    low, high, _ = _widened(Span(y.min(), y.max()), curve)
    trends = (-left.slope, right.slope)
    nan = _span_of(curve, curve.value).nan
    return Span(-np.inf if min(trends) < 0 else low, np.inf if max(trends) > 0 else high, nan)


def _widened(span: Span, curve: Curve) -> Span:
    ends = np.array(span[:2])
    low, high = np.where(np.isinf(ends), ends, ends + 2 * curve.room(ends) * [-1, 1]).tolist()
    return Span(low, high, span.nan)


def _program(curve: Curve, value: Node) -> Program:
    """`value` by itself, as a function of the curve's variable."""
    x, precision = curve.variable, curve.allowance.precision
    bounded = substituted(value, {x: node(Op.ASSUME, x, attr=curve.span)})
    return Program("a fit", (x,), (), (Output(bounded, x.fmt),), x.fmt, precision)


def _passes(curve: Curve, fit: Node, target: Target, judge: Judge) -> bool:
    """Whether it meets the tolerance over the whole finite range, and the judge accepts it on special values too."""
    program = _program(curve, fit)
    primitives = lower(program, machine(target))[0].value

    def model(x: Array, push: Mapping[Op, int]) -> Array:
        return np.broadcast_to(computed(primitives, {curve.variable: x}, push), x.shape)

    # PTX has only the model, since compiling it needs no GPU.
    run = partial(judge.emulate, amdgpu.generate(program, target, amdgpu.Placement(8))) if target.is_amd else model
    x, want = curve.dense(_CHECKED_BITS)
    if any(worst_error(curve, run(x, push), want) > EMULATED for push in pushes(primitives)):
        return False
    # With no pack the judge knows no allowance but a tolerance. A loose one leaves it the special values to check.
    precision = Precision("tolerance", program.precision.tolerance or 1)
    written = replace(program, outputs=(Output(curve.value, curve.variable.fmt),), precision=precision)
    return judge.accepts(written, curve.span, partial(run, push={}), curve.at)
