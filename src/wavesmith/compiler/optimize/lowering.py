"""Replace each call by a recipe, and optimise. In: a program. Out: one graph of primitives for each result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wavesmith.compiler.optimize.cancellation import find_rounded
from wavesmith.compiler.optimize.magnification import find_magnified, in_f32, widen
from wavesmith.compiler.optimize.rules import EXACT, EXPANSION, Context, folded_const, rewrite, simplify
from wavesmith.compiler.optimize.scalars import Scalars
from wavesmith.compiler.optimize.spans import argument_spans, find_spans
from wavesmith.errors import Error
from wavesmith.formats import F16, F32
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.functions.definition import EXACT as EXACT_BOUND
from wavesmith.language.functions.definition import Machine, Site, Span
from wavesmith.language.graph import Node, Op, convert, is_const, node, rebuild, walk
from wavesmith.language.precision import FAST
from wavesmith.language.program import Program

UNDISTRIBUTED = "(undistributed)"  # a choice beside the functions': 1 keeps scalar factors out of sums


class Lowered(NamedTuple):
    value: Node  # in the arithmetic format, before the pack
    span: Span


def lower(program: Program, machine: Machine, choices: Mapping[str, int] | None = None) -> tuple[Lowered, ...]:
    """`choices` picks, for a function's name, among the recipes that apply. The default is the first."""
    expanded, spans, _ = _expand_calls(program, machine, choices or {})
    context = Context(machine, program.precision, distributes_scalars=not (choices or {}).get(UNDISTRIBUTED))
    values = rewrite(simplify(expanded, context), context, EXACT, EXPANSION)
    return tuple(map(Lowered, values, spans))


def alternatives(program: Program, machine: Machine) -> dict[str, int]:
    """How many values each choice can take, where that is more than one."""
    counts = _expand_calls(program, machine, {})[2] | {UNDISTRIBUTED: 1 + bool(program.scalars)}
    return {name: count for name, count in counts.items() if count > 1}


def _expand_calls(
    program: Program, machine: Machine, choices: Mapping[str, int]
) -> tuple[tuple[Node, ...], list[Span], dict[str, int]]:
    precision = FAST if program.precision.tolerance else program.precision  # what no fit has replaced
    roots = program.roots
    magnified = find_magnified(roots, precision, tuple(each.value for each in program.outputs if each.magnified))
    if magnified and program.arithmetic is F16:
        roots, magnified = widen(roots, magnified)
    spans, rounded, scalars = find_spans(roots, precision), find_rounded(roots, precision), Scalars()
    narrowed = set(walk(root for root, output in zip(roots, program.outputs, strict=True) if output.fmt.bits == 16))
    floored = _floored(roots) if precision.keeps_meaning else set()
    counts: dict[str, int] = {}
    unfolded: set[Node] = set()  # arithmetic on constants, which a recipe should see as one constant

    def is_safe(scalar: Node) -> bool:
        return not precision.keeps_meaning or scalars.may_invert(scalar)

    def expand(original: Node, current: Node) -> Node:
        if current.op is Op.ASSUME:
            return current.args[0]
        if current.op is not Op.CALL:
            if current.args and all(is_const(arg) or arg in unfolded for arg in current.args):
                unfolded.add(current)
            return current
        name, fmt = current.attr, current.fmt
        args = tuple(
            simplify([arg], Context(machine, precision))[0] if arg in unfolded else arg for arg in current.args
        )
        if all(map(is_const, args)) and fmt.is_float:
            return _evaluated(name, args)
        known = argument_spans(name, [spans[arg] for arg in original.args], fmt, precision)
        # A call in `setup` gains nothing by it, but m / s must round as the x / s that it cancels against.
        gains = not original.uniform or original in rounded
        invertible = tuple(gains and arg.uniform and is_safe(arg) for arg in args)
        site = Site(fmt, precision, machine, known, original in narrowed, original in magnified, invertible)
        recipes = _recipes(name, replace(site, floored=original in floored), args)
        counts[name] = max(counts.get(name, 0), len(recipes))
        return recipes[min(choices.get(name, 0), len(recipes) - 1)]

    def change(original: Node, current: Node) -> Node:
        value = expand(original, current)
        return node(Op.ROUNDED, value) if original in rounded else value

    return rebuild(roots, change), [spans[root] for root in roots], counts


def _floored(roots: tuple[Node, ...]) -> set[Node]:
    """What reaches a rounding to whole numbers through nothing that errs, as x / s does in round(x / s + z)."""
    found: set[Node] = set()
    for value in reversed(walk(roots)):
        name = value.attr if value.op is Op.CALL else None
        passes_on = value in found and (name is None or name == "divide" or FUNCTIONS[name].bound is EXACT_BOUND)
        if passes_on or name in ("floor", "ceil", "round"):
            found.update(value.args)
    return found


def _evaluated(name: str, args: tuple[Node, ...]) -> Node:
    fmt = args[0].fmt
    with np.errstate(all="ignore"):
        value = float(FUNCTIONS[name].reference(*(np.array([fmt.round(arg.attr)]) for arg in args))[0])
    return folded_const(value, fmt)


def _recipes(name: str, site: Site, args: tuple[Node, ...]) -> list[Node]:
    built = (recipe(site, *args) for recipe in FUNCTIONS[name].recipes)
    found = list(dict.fromkeys(value for value in built if value is not None))
    if found:
        return found
    if site.fmt is not F16:
        raise Error(f"{name} has no form for these arguments in {site.fmt} at precision {site.precision}")
    widened = tuple(map(in_f32, args))
    return [convert(value, F16) for value in _recipes(name, replace(site, fmt=F32, narrow_output=False), widened)]
