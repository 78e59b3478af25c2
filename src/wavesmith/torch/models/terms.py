"""Expressions as they are put together from a graph, and their text. Equal terms are one object.

A model spells a function or a norm in many ways. `term` gives such a spelling its name, and so its best recipe.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations
from typing import Any

import numpy as np

from wavesmith.language.axes import joined
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, WHOLE, Extent

GATED = ("gate", "up")  # the names of a gate's two products
ROW_FOLDS = ("row_sum", "row_mean", "row_max", "row_min")
_OF_WHOLE_ROWS = ("rms_norm", "layer_norm", "softmax")

_COMPARISONS = {name: (f"{{}} {name} {{}}", 4, (5, 5)) for name in ("<", "<=", ">", ">=", "==", "!=")}
# How each is written, how tightly it binds, and how tightly its operands must
_OPERATORS: dict[str, tuple[str, int, tuple[int, ...]]] = {
    "if": ("{1} if {0} else {2}", 0, (1, 1, 0)),
    "or": ("{} or {}", 1, (1, 2)),
    "and": ("{} and {}", 2, (2, 3)),
    "not": ("not {}", 3, (3,)),
    **_COMPARISONS,
    "+": ("{} + {}", 5, (5, 6)),
    "-": ("{} - {}", 5, (5, 6)),
    "*": ("{} * {}", 6, (6, 7)),
    "/": ("{} / {}", 6, (6, 7)),
    "neg": ("-{}", 7, (8,)),
    "**": ("{} ** {}", 8, (9, 7)),
}
_ATOM = 9
_LONGEST_LINE = 100  # characters. A longer term becomes a step, which also bounds the nesting

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
ANALYTIC: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "neg": operator.neg,
    "**": np.power,
    **{name: FUNCTIONS[name].reference for name in ("exp", "tanh", "erf", "sigmoid")},
}
_NAMED = ("sigmoid", "silu", "gelu", "gelu_erf", "dgelu", "dgelu_erf")
_PROBES = np.array([0, -1e4, 1e4, -9.1, -4.3, -2.2, -1.1, -0.37, -0.013, 0.021, 0.43, 0.97, 1.9, 3.7, 8.3, 29])
_GRADIENTS = (-2.0, 2.0**-30, 2.0**30)  # which scale exactly
_PROBE_SLACK = np.where((_PROBES == 0) | (abs(_PROBES) > 100), 0, 1e-14)  # none there, so no added epsilon is lost


@dataclass(frozen=True, eq=False)
class Term:
    op: str  # "name", "number", an operator or a function
    args: tuple["Term", ...]
    text: str  # of a name or a number; a function's options
    extent: Extent

    @cached_property
    def depth(self) -> int:
        """The passes over a row that come before it. A maximum and the sum of exponentials under it take one."""
        match self:
            case Term("row_sum", (Term("exp", (Term("-", (x, Term("row_max", (y,)) as most)),)),)) if x is y:
                return most.depth
        return max((arg.depth for arg in self.args), default=0) + (self.op in (*ROW_FOLDS, *_OF_WHOLE_ROWS))

    @cached_property
    def _variables(self) -> tuple["Term", ...]:
        """Each term of which it is an analytic function, with no other variable. The nearest comes first."""
        varying = [arg for arg in self.args if arg.op != "number"]
        if self.op not in ANALYTIC or not varying:
            return ()
        first, *others = [(arg, *arg._variables) for arg in varying]  # noqa: SLF001
        return tuple(each for each in first if all(each in other for other in others))

    @cached_property
    def _leaves(self) -> frozenset["Term"]:
        """The farthest terms of which it is an analytic function."""
        if self.op not in ANALYTIC:
            return frozenset([self] * (self.op != "number"))
        return frozenset().union(*(arg._leaves for arg in self.args))  # noqa: SLF001


_interned = cache(Term)


def name(text: str, extent: Extent) -> Term:
    return _interned("name", (), text, extent)


def number(value: float) -> Term:
    return _interned("number", (), repr(float(value)).removesuffix(".0"), WHOLE)


ONE = number(1)
COLUMN_INDEX = _interned("column", (), "", COLUMN)


def term(op: str, *operands: Term | float, options: str = "") -> Term:
    args = tuple(each if isinstance(each, Term) else number(each) for each in operands)
    extent = joined(*(arg.extent for arg in args))
    if op in ROW_FOLDS:
        extent = extent._replace(columns=ALL)
    elif op in ("col_sum", "rope"):
        extent = COLUMN if op == "col_sum" else ELEMENT
    return _simplified(_interned(op, args, options, extent))


def variance(x: Term) -> Term:
    return term("row_mean", term("**", term("-", x, term("row_mean", x)), 2))


def picked(x: Term, label: Term) -> Term:
    """Each row's element in the column `label`. What the row shares is taken out, so that one pass finds it all."""
    match x:
        case Term("+" | "-", (own, shared)) if shared.extent.columns == ALL:
            return term(x.op, picked(own, label), shared)
    return term("row_sum", term("if", term("==", COLUMN_INDEX, label), x, 0))


def _simplified(whole: Term) -> Term:
    match whole:
        case Term("*" | "/" | "**", (x, one)) if one is ONE:
            return x
        case Term("*", (one, x)) if one is ONE:
            return x
        case Term("neg", (Term("neg", (x,)),)):
            return x
        case Term("to_bf16" | "to_f16", (x,)) if x.op == whole.op:
            return x
        case Term("*", (x, y)) if x is y:
            return term("**", x, 2)
        case Term("*", (x, y)):
            return _norm(x, y) or _norm(y, x) or _function(whole)
        case Term("/", (x, Term("sqrt", (y,)))):
            return _norm(x, term("rsqrt", y)) or whole
        case Term("/", (Term("exp", (Term("-", (x, most)),)) as each, total)):
            if most is term("row_max", x) and total is term("row_sum", each):
                return term("softmax", x)
    return _function(whole)


def _norm(x: Term, factor: Term) -> Term | None:
    match factor:
        case Term("rsqrt", (Term("+", (mean, eps)),)) if mean is term("row_mean", term("**", x, 2)):
            is_centred = x.op == "-" and x.args[1] is term("row_mean", x.args[0])
            if eps.op == "number":
                return term("layer_norm", x.args[0], eps) if is_centred else term("rms_norm", x, eps)
    return None


def _function(whole: Term) -> Term:
    """Analytic functions that agree at all the probes, to less than an f32 rounding, are taken to be the same."""
    if whole.op not in _ARITHMETIC:
        return whole
    with np.errstate(all="ignore"):
        for variable in whole._variables:  # noqa: SLF001
            found = _at_probes(whole, {variable: _PROBES})
            for function in _NAMED:
                wanted = FUNCTIONS[function].reference(_PROBES)
                if _agree(found, wanted):
                    return term(function, variable)
        return _gelu_gradient(whole) or whole


def _gelu_gradient(whole: Term) -> Term | None:
    """Where gelu was written out, its gradient comes as a sum with the arriving gradient in every part."""
    leaves = whole._leaves  # noqa: SLF001
    wanted = FUNCTIONS["dgelu"].reference(_PROBES)
    for dy, x in permutations(leaves) if whole.op == "+" and len(leaves) == 2 else ():
        if all(_agree(_at_probes(whole, {dy: np.float64(each), x: _PROBES}) / each, wanted) for each in _GRADIENTS):
            return term("*", dy, term("dgelu", x))
    return None


def _agree(found: Any, wanted: Any) -> bool:
    return bool((abs(found - wanted) <= 5e-8 * abs(wanted) + _PROBE_SLACK).all())


def _at_probes(whole: Term, known: dict[Term, Any]) -> Any:
    if whole not in known:
        args = [_at_probes(arg, known) for arg in whole.args]
        known[whole] = ANALYTIC[whole.op](*args) if args else np.float64(whole.text)
    return known[whole]


def under(roots: Sequence[Term]) -> list[Term]:
    """Every term, once, after its operands."""
    found: dict[Term, None] = {}

    def visit(each: Term) -> None:
        if each not in found:
            for arg in each.args:
                visit(arg)
            found[each] = None

    for root in roots:
        visit(root)
    return list(found)


def written(results: Sequence[Term]) -> str:
    """What is used twice is a step."""
    order = under(results)
    uses = Counter([*results, *(arg for each in order for arg in each.args)])
    steps: list[str] = []
    known: dict[Term, tuple[str, int]] = {}
    for each in order:
        text, binding = _written(each, [known[arg] for arg in each.args])
        if each.args and (uses[each] > 1 or (len(text) > _LONGEST_LINE and each not in results)):
            steps.append(f"v{len(steps) + 1} = {text}")
            text, binding = f"v{len(steps)}", _ATOM
        known[each] = text, binding
    return "; ".join([*steps, ", ".join(known[each][0] for each in results)])


def _written(whole: Term, args: Sequence[tuple[str, int]]) -> tuple[str, int]:
    if whole.op in ("name", "number"):
        return whole.text, _OPERATORS["neg"][1] if whole.text.startswith("-") else _ATOM
    if whole.op not in _OPERATORS:
        return f"{whole.op}({', '.join(filter(None, [*(text for text, _ in args), whole.text]))})", _ATOM
    form, binding, wanted = _OPERATORS[whole.op]
    texts = [text if own >= least else f"({text})" for (text, own), least in zip(args, wanted, strict=True)]
    return form.format(*texts), binding
