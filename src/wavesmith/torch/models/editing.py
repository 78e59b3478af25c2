"""Puts an operator into a graph, between views that give it matrices and give its results their old shapes."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from wavesmith.errors import Error
from wavesmith.language.shapes import COLUMN, ROW
from wavesmith.torch.models.frames import Lay
from wavesmith.torch.models.lifting import TABLES, Lifted, Operand
from wavesmith.torch.models.nodes import (
    CAST,
    Size,
    aten,
    hint,
    is_light,
    is_one,
    is_tensor,
    prims,
    same,
    same_shape,
    shape,
    unshaped,
    value,
)
from wavesmith.torch.models.regions import Flow

_INHERITED = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "partitioner_tag", "custom")


class Editor:
    """All that it makes goes before `place`, and what that needs from later on is moved there."""

    def __init__(self, flow: Flow, place: Node, like: Node) -> None:
        self.flow, self.graph, self.place, self.like = flow, flow.graph, place, like
        self._made: list[Node] = []

    def call(self, target: Any, *args: Any, **options: Any) -> Node:
        args = torch.fx.node.map_aggregate(args, self._argument)
        with self.graph.inserting_before(self.place):
            node = self.graph.call_function(target, args, options)
        self._made.append(node)
        node.meta = {key: self.like.meta[key] for key in _INHERITED if key in self.like.meta}
        with value(self.like).fake_mode, torch.no_grad():
            node.meta["val"] = target(*map_arg(args, value), **options)
        return node

    def reshaped(self, node: Node, sizes: Sequence[Size]) -> Node:
        return node if same_shape(shape(node), sizes) else self.call(aten.view.default, self.dense(node), list(sizes))

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def dense(self, node: Node) -> Node:
        if _has_strides(node, _dense_strides(shape(node))):
            return node
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def cast(self, node: Node, like: Node) -> Node:
        dtype = value(like).dtype
        return node if value(node).dtype is dtype else self.call(CAST, node, dtype)

    def operands(self, lifted: Lifted) -> list[Node]:
        return [self._operand(lifted.operands[name], lifted.region.frame.n) for name in lifted.definition.inputs]

    def like_old(self, old: Node, result: Node, lay: Lay) -> Node:
        """A result in the shape and the strides that the node had, which views and callers may rely on."""
        if value(old).dtype is torch.bool:
            result = self.call(aten.view.dtype, result, torch.bool)
        sizes = lay.rows + lay.columns
        if value(result).dim() == 1 and lay.extent not in (ROW, COLUMN):  # the same along each row
            result = self.reshaped(result, lay.rows + (1,) * len(lay.columns))
            result = self.call(aten.expand.default, result, list(sizes))
        new = self.permuted(self.reshaped(result, sizes), _inverse(lay.order))
        if not _has_strides(new, value(old).stride()):
            order = sorted(range(value(old).dim()), key=lambda axis: -(hint(value(old).stride(axis)) or 0))
            new = self.permuted(self.dense(self.permuted(new, order)), _inverse(order))
        assert same_shape(shape(new), shape(old)) and value(new).dtype is value(old).dtype
        return new

    def checked(self, labels: Node, n: Size) -> Node:
        """Read through a table, so that PyTorch still refuses a label that is out of range."""
        kind = {"dtype": torch.int64, "device": value(labels).device, "requires_grad": False}
        return self.call(aten.gather.default, self.call(prims.iota.default, n, start=0, step=1, **kind), 0, labels)

    def erase(self, replaced: Iterable[Node]) -> None:
        """These, and the light work that only they used. Also all that was made here to no purpose."""
        known = {*replaced, *self._made}
        waiting = set(known)
        while waiting:
            waiting.remove(node := max(waiting))
            if not node.users and (node in known or is_light(node)) and not node.is_impure():
                waiting.update(node.all_input_nodes)
                self.graph.erase_node(node)

    def _operand(self, operand: Operand, n: Size) -> Node:
        (node, role, columns), lay, _ = operand
        if role not in TABLES:
            return self._laid_out(operand, n)
        key = (unshaped(node), str(shape(node)), columns, lay.order, str(lay.rows))
        if key not in self.flow.tables or not self.flow.tables[key].users:
            self.flow.tables[key] = self._laid_out(operand, n)
        return self.flow.tables[key]

    def _laid_out(self, operand: Operand, n: Size) -> Node:
        (node, role, columns), lay, extent = operand
        if not shape(node):  # it may be on the CPU
            return node
        if columns:
            node = self.call(aten.slice.Tensor, node, -1, *columns)
        rows, own = lay.sizes(shape(node))
        while value(node).dim() < len(lay.order):
            node = self.call(aten.unsqueeze.default, node, 0)
        rows = rows if is_one(*rows) else lay.rows
        own = own if is_one(*own) or role in TABLES else lay.columns
        node = self.permuted(node, lay.order)
        if not same_shape(shape(node), rows + own):
            node = self.call(aten.expand.default, node, [*rows, *own])
        if role == "t":
            node = self.checked(self.reshaped(node, [math.prod(rows)]), n)
        return self.reshaped(node, [math.prod(own)] if extent == COLUMN else [math.prod(rows), math.prod(own)])

    def _argument(self, given: Any) -> Any:
        if isinstance(given, torch.SymInt):
            return self.size(given)
        if isinstance(given, Node) and self.place < given:
            for each in given.all_input_nodes:
                self._argument(each)
            self.place.prepend(given)
        return given

    def size(self, size: torch.SymInt) -> Node | int:
        formula = size.node.expr
        if formula.is_number:
            return int(formula)
        if formula in self._symbols:
            given, *axis = self._symbols[formula]
            return self.call(aten.sym_size.int, given, *axis) if axis else given
        if not formula.free_symbols <= self._symbols.keys():
            raise Error(f"the size {size} is not known from the graph's inputs")
        tracer, before = GraphAppendingTracer(self.graph), self.place.prev
        with self.graph.inserting_before(self.place):
            known = {each: Proxy(self.size(self._symbol_value(each)), tracer) for each in formula.free_symbols}
            made = sympy_interp(PythonReferenceAnalysis, known, formula).node
        while (before := before.next) is not self.place:
            if "val" not in before.meta:
                before.meta["val"] = before.target(*map_arg(before.args, value))
        return made

    def _symbol_value(self, symbol: Any) -> torch.SymInt:
        given, *axis = self._symbols[symbol]
        return shape(given)[axis[0]] if axis else value(given)

    @cached_property
    def _symbols(self) -> dict[Any, tuple[Any, ...]]:
        """Where the graph's inputs give each size: an input, or an input and its axis."""
        found: dict[Any, tuple[Any, ...]] = {}
        for node in self.graph.find_nodes(op="placeholder"):
            if isinstance(node.meta.get("val"), torch.SymInt):
                found[value(node).node.expr] = (node,)
            for axis, size in enumerate(shape(node) if is_tensor(node) else ()):
                # A joint graph's gradients come last, and must give no size to its forward pass.
                if isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= found.keys():
                    found.setdefault(size.node.expr, (node, axis))
        return found


def retrace(node: Node, like: Node) -> None:
    """After its inputs' shapes or strides have changed. `like` gives the fake mode, as a split's value is a list."""
    node.meta.pop("tensor_meta", None)
    with value(like).fake_mode, torch.no_grad():
        node.meta["val"] = node.target(*map_arg(node.args, value), **node.kwargs)


def take_sizes_from_inputs(flow: Flow) -> None:
    """Or a value would have to be stored only so that its size can be asked."""
    for target in (aten.sym_size.int, aten.sym_numel.default):
        for node in flow.graph.find_nodes(op="call_function", target=target):
            if node.args[0].op != "placeholder" and isinstance(node.meta.get("val"), torch.SymInt):
                with suppress(Error):
                    size = Editor(flow, node, node.args[0]).size(value(node))
                    if isinstance(size, Node):
                        node.replace_all_uses_with(size)
                        flow.graph.erase_node(node)


def _inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def _dense_strides(sizes: Sequence[Size]) -> list[Size]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _has_strides(node: Node, strides: Sequence[Size]) -> bool:
    each = zip(shape(node), value(node).stride(), strides, strict=True)
    return all(is_one(size) or same(own, wanted) for size, own, wanted in each)
