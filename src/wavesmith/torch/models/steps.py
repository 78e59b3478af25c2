"""What each ATen operation means in the language. The graph is functional, and Inductor has decomposed it."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._inductor import inductor_prims
from torch.fx import Node

from wavesmith.torch.models.nodes import (
    CAST,
    FLOATS,
    RESHAPES,
    arguments,
    aten,
    constant,
    is_one,
    is_tensor,
    value,
)
from wavesmith.torch.models.terms import COLUMN_INDEX, Term, picked, term, variance

VALUES = (*FLOATS, torch.bool)
ROUNDINGS = {torch.bfloat16: "to_bf16", torch.float16: "to_f16"}


class Kind(Enum):
    RESHAPE = auto()
    PERMUTE = auto()
    COPY = auto()  # a cast or a broadcast too
    POINTWISE = auto()
    REDUCTION = auto()
    PICK = auto()  # one element of each row
    MARK = auto()  # a constant matrix with one other element in each row
    TURN = auto()  # a rotary embedding


class Part(NamedTuple):
    """An operand that is read as it is: a label, a table, or some columns of a tensor."""

    node: Node
    role: str = ""  # its name in the expression
    columns: tuple[int, int, int] | None = None  # start, end and step


@dataclass(frozen=True)
class Step:
    kind: Kind
    operands: tuple[Node | Part | float, ...]
    say: Callable[..., Term]  # from the operands' terms
    axes: tuple[int, ...] = ()  # a permutation, or those that the step works along
    interior: tuple[Node, ...] = ()  # the further nodes that it stands for

    @property
    def inputs(self) -> list[Node]:
        nodes = [each.node if isinstance(each, Part) else each for each in self.operands]
        return [each for each in nodes if isinstance(each, Node)]

    @property
    def is_view(self) -> bool:
        return self.kind in (Kind.RESHAPE, Kind.PERMUTE)


def _same(x: Term) -> Term:
    return x


_OWN_NAMES = "abs relu floor ceil round sigmoid tanh erf exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos neg"
_SPELLINGS = {
    "mul": "*", "div": "/", "minimum": "min", "maximum": "max", "clamp_min": "max", "clamp_max": "min", "where": "if",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "pow": "**",
    "logical_not": "not", "logical_and": "and", "logical_or": "or",
    "bitwise_not": "not", "bitwise_and": "and", "bitwise_or": "or",
}  # fmt: skip
_POINTWISE: dict[Any, Callable[..., Term]] = {
    **{getattr(aten, name): partial(term, name) for name in _OWN_NAMES.split()},
    **{getattr(aten, name): partial(term, op) for name, op in _SPELLINGS.items()},
    aten.add: lambda a, b, alpha: term("+", a, term("*", b, alpha)),
    aten.sub: lambda a, b, alpha: term("-", a, term("*", b, alpha)),
    aten.reciprocal: lambda x: term("/", 1, x),
    inductor_prims.fma.overloadpacket: lambda a, b, c: term("+", term("*", a, b), c),
}
_LOGICAL = (aten.logical_not, aten.logical_and, aten.logical_or)  # which take any number but 0 as true
_FOLDS = {
    aten.sum.dim_IntList: "row_sum",
    aten.mean.dim: "row_mean",
    aten.amax.default: "row_max",
    aten.amin.default: "row_min",
}


def read_step(node: Node) -> Step | None:
    """None if the language cannot say it."""
    if node.op != "call_function" or not is_tensor(node, VALUES):
        return None
    if node.target is operator.getitem:
        return _moment(*node.args)
    if node.target is aten.scatter.value:
        return _mark(*node.args)
    if not (hasattr(node.target, "overloadpacket") and node.args):
        return None
    say, first = _POINTWISE.get(node.target.overloadpacket), node.args[0]
    if say:
        return _pointwise(node, say)
    if not is_tensor(first, VALUES):
        return None
    if node.target in RESHAPES:
        return Step(Kind.RESHAPE, (first,), _same)
    if node.target is aten.permute.default:
        return Step(Kind.PERMUTE, (first,), _same, _axes(first, node.args[1]))
    if node.target in (aten.clone.default, aten.expand.default):
        return Step(Kind.COPY, (first,), _same)
    if node.target is CAST:
        return Step(Kind.COPY, (first,), _cast(node))
    return _across(node) if is_tensor(first, FLOATS) and is_tensor(node, FLOATS) else None


def _pointwise(node: Node, say: Callable[..., Term]) -> Step | None:
    if node.target in (aten.div.Tensor_mode, aten.div.Scalar_mode, aten.round.decimals):
        return None
    operands = tuple(arguments(node).values())
    is_number = [isinstance(each, int | float) and not math.isnan(each) for each in operands]
    if not all(number or is_tensor(each, VALUES) for number, each in zip(is_number, operands, strict=True)):
        return None
    packet = node.target.overloadpacket
    if (packet is aten.pow and not is_number[1]) or (packet is aten.add and not is_tensor(node, FLOATS)):
        return None  # the sum of two bools is their `or`
    if packet in _LOGICAL and any(is_tensor(each, FLOATS) for each in operands):
        return Step(Kind.POINTWISE, operands, lambda *given: say(*(term("!=", each, 0) for each in given)))
    return Step(Kind.POINTWISE, operands, say)


def _cast(node: Node) -> Callable[[Term], Term]:
    """A cast that the model wrote rounds. Those that a decomposition put around its arithmetic need not."""
    dtype = value(node).dtype
    if dtype is torch.bool:
        return lambda x: term("!=", x, 0)
    is_written = str(node.meta.get("original_aten")) == "aten._to_copy.default"
    return partial(term, ROUNDINGS[dtype]) if is_written and dtype in ROUNDINGS else _same


def _axes(node: Node, given: Any) -> tuple[int, ...]:
    rank = value(node).dim()
    return tuple(axis % max(rank, 1) for axis in given or range(rank))


def _across(node: Node) -> Step | None:
    x = node.args[0]
    if node.target in _FOLDS:
        return Step(Kind.REDUCTION, (x,), partial(term, _FOLDS[node.target]), _axes(x, arguments(node)["dim"]))
    if node.target is aten.var.correction and arguments(node)["correction"] == 0:
        return Step(Kind.REDUCTION, (x,), variance, _axes(x, arguments(node)["dim"]))
    if node.target is aten.gather.default:
        axis, label = node.args[1:3]
        return Step(Kind.PICK, (x, Part(label, "t")), picked, _axes(x, [axis]))
    return None


def _moment(both: Node, which: int) -> Step | None:
    if both.target is not aten.var_mean.correction or arguments(both)["correction"] != 0:
        return None
    say, x = partial(term, "row_mean") if which else variance, both.args[0]
    return Step(Kind.REDUCTION, (x,), say, _axes(x, arguments(both)["dim"]), (both,))


def _mark(base: Node, axis: int, label: Node, mark: Any) -> Step | None:
    filling, axes = constant(base), _axes(base, [axis])
    if filling is None or not isinstance(mark, int | float) or value(label).dim() != value(base).dim():
        return None
    if not is_one(value(label).shape[axes[0]]) or not is_tensor(base, FLOATS):
        return None
    return Step(Kind.MARK, (Part(label, "t"),), lambda t: term("if", term("==", COLUMN_INDEX, t), mark, filling), axes)
