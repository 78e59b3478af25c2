"""Tensors that are made from sizes alone, as formulas of their indices, so that one proof serves every size.

A formula is asked about a whole polygon of indices at once. Its answer is linear in them, and a comparison of two such
answers holds throughout if it holds at the corners. Where it does not, the formula raises `Unknown`.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from wavesmith.torch.models.nodes import Size, aten, is_one, same, same_shape


class Unknown(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Line:
    """A constant plus multiples of some unknowns. False and True are 0 and 1."""

    constant: Size | float
    slopes: dict[object, int] = field(default_factory=dict)

    def plus(self, other: "Line", times: int = 1) -> "Line":
        slopes = {key: self.slopes.get(key, 0) + times * other.slopes.get(key, 0) for key in self.slopes | other.slopes}
        return Line(self.constant + times * other.constant, {key: slope for key, slope in slopes.items() if slope})

    def at(self, corner: Mapping[object, Size]) -> Size | float:
        if not self.slopes.keys() <= corner.keys():
            raise Unknown
        return self.constant + sum(slope * corner[key] for key, slope in self.slopes.items())

    @property
    def number(self) -> float:
        if self.slopes or not isinstance(self.constant, int | float):
            raise Unknown
        return self.constant


def unknown(key: object = None) -> Line:
    return Line(0, {key or object(): 1})


@dataclass(frozen=True)
class Polygon:
    corners: Sequence[Mapping[object, Size]]
    assumed: list[torch.SymBool]  # what was true of this call's sizes, but need not be of others

    def is_negative(self, line: Line) -> bool:
        found = [line.at(corner) for corner in self.corners]
        for answer, claims in ((True, [each < 0 for each in found]), (False, [each >= 0 for each in found])):
            if all(each if isinstance(each, bool) else each.node.hint for each in claims):
                self.assumed.extend(each for each in claims if not statically_known_true(each))
                return answer
        raise Unknown


Index: TypeAlias = Sequence[Line]
Formula: TypeAlias = Callable[[Polygon, Index], Line]

_ZERO, _ONE = Line(0), Line(1)
_FILLINGS = {
    **dict.fromkeys((aten.ones, aten.new_ones, aten.ones_like), 1),
    **dict.fromkeys((aten.zeros, aten.new_zeros, aten.zeros_like), 0),
    **dict.fromkeys((aten.full, aten.new_full, aten.full_like, aten.scalar_tensor), None),
}
_COMPARISONS = {getattr(aten, name): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_DECIDING = {aten.bitwise_and: False, aten.logical_and: False, aten.bitwise_or: True, aten.logical_or: True}
_RESHAPES = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)  # noqa: SLF001


class Formulas(TorchDispatchMode):
    """Follows fake tensors through ATen's operations. It runs none that it cannot say."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Tensor, Formula] = {}

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim" or func.overloadpacket in (aten.sym_size, aten.sym_stride, aten.sym_numel):
            return func(*args, **kwargs or {})
        rule = self._rule(func.overloadpacket, args, kwargs or {})
        if func._schema.is_mutable or "out" in (kwargs or {}):  # noqa: SLF001
            raise Unknown
        made = func(*args, **kwargs or {})
        self._known[made] = lambda polygon, index: _in_type(rule(polygon, index, made), made.dtype)
        return made

    def read(self, operand: Any, polygon: Polygon, index: Index) -> Line:
        """Of a number, or of a tensor that broadcasts."""
        if not isinstance(operand, Tensor):
            return Line(operand)
        if operand not in self._known:
            raise Unknown
        own = zip(index[len(index) - operand.dim() :], operand.shape, strict=True)
        return self._known[operand](polygon, [_ZERO if is_one(size) else each for each, size in own])

    def _rule(self, op: Any, args: Any, options: Any) -> Callable[[Polygon, Index, Tensor], Line]:
        read = self.read
        match op, args:
            case _ if op in _FILLINGS:
                return lambda *_: Line(args[-1] if _FILLINGS[op] is None else _FILLINGS[op])
            case aten.arange, [_] | [_, _]:
                return lambda _, index, __: index[0].plus(Line(args[0] if args[1:] else 0))
            case aten.expand | aten.alias | aten.clone | aten.detach | aten._to_copy, [x, *_]:  # noqa: SLF001
                return lambda polygon, index, _: read(x, polygon, index)
            case _, [x, *rest] if op in _RESHAPES and not any(isinstance(each, torch.dtype) for each in rest):
                return lambda polygon, index, made: read(x, polygon, _reshaped(index, made.shape, x.shape))
            case aten.slice, [x, axis, start, _] if start is None or statically_known_true(start >= 0):
                return lambda polygon, index, _: read(x, polygon, _moved(index, axis, start or 0))
            case aten.add | aten.sub, [x, y] if not options and torch.result_type(x, y) is torch.int64:
                sign = 1 if op is aten.add else -1
                return lambda polygon, index, _: read(x, polygon, index).plus(read(y, polygon, index), sign)
            case _, [x, y] if op in _COMPARISONS and (torch.result_type(x, y) is torch.int64 or _is_bit(y)):
                return lambda polygon, index, _: _compared(op, polygon, *(read(e, polygon, index) for e in (x, y)))
            case _, [x, y] if op in _DECIDING and torch.result_type(x, y) is torch.bool:
                return lambda polygon, index, _: self._joined(_DECIDING[op], (x, y), polygon, index)
            case aten.bitwise_not | aten.logical_not, [x] if x.dtype is torch.bool:
                return lambda polygon, index, _: Line(not read(x, polygon, index).number)
            case (aten.where, [test, yes, no]) | (aten.masked_fill, [no, test, yes]):
                return lambda polygon, index, _: read(yes if read(test, polygon, index).number else no, polygon, index)
            case aten.tril | aten.triu, [x, *diagonal]:
                return lambda polygon, index, _: self._triangle(op, x, sum(diagonal), polygon, index)
            case aten.cumsum, [x, axis] if not options:
                return lambda polygon, index, _: self._counted(x, axis, polygon, index)
            case aten.cat, [[first, rest], axis] if first.dim() == rest.dim() and is_one(first.shape[axis]):
                return lambda polygon, index, _: self._prepended(first, rest, axis, polygon, index)
            case aten.index, [x, places] if all(each is None or each.dtype is torch.int64 for each in places):
                # It has a number only if it is the same throughout.
                return lambda polygon, *_: Line(read(x, polygon, [unknown() for _ in x.shape]).number)
        raise Unknown

    def _joined(self, deciding: bool, sides: Sequence[Any], polygon: Polygon, index: Index) -> Line:
        found = []
        for side in sides:
            with suppress(Unknown):
                found.append(bool(self.read(side, polygon, index).number))
        if deciding not in found and len(found) < len(sides):
            raise Unknown
        return Line(deciding if deciding in found else not deciding)

    def _triangle(self, op: Any, x: Tensor, diagonal: Size, polygon: Polygon, index: Index) -> Line:
        is_kept = _compared(aten.le if op is aten.tril else aten.ge, polygon, index[-1], index[-2].plus(Line(diagonal)))
        return self.read(x, polygon, index) if is_kept.number else _ZERO

    def _counted(self, x: Tensor, axis: int, polygon: Polygon, index: Index) -> Line:
        each = self.read(x, polygon, _with(index, axis, unknown())).number
        if not isinstance(each, int):
            raise Unknown
        return _ZERO.plus(index[axis].plus(_ONE), each)

    def _prepended(self, first: Tensor, rest: Tensor, axis: int, polygon: Polygon, index: Index) -> Line:
        """Only where the first element is what the formula of the rest would give one step earlier."""
        if is_one(rest.shape[axis]) and not index[axis].slopes:
            return self.read(rest if index[axis].number else first, polygon, index)
        if self.read(first, polygon, index).plus(self.read(rest, polygon, _with(index, axis, Line(-1))), -1).number:
            raise Unknown
        return self.read(rest, polygon, _moved(index, axis, -1))


def _in_type(line: Line, dtype: torch.dtype) -> Line:
    """Only int64 counts without overflow or rounding. Any other type must hold one number throughout."""
    if dtype is torch.int64 and not isinstance(line.constant, float | torch.SymFloat):
        return line
    if dtype is torch.bool:
        return Line(bool(line.number))
    if not dtype.is_floating_point:
        raise Unknown
    with _disable_current_modes():
        return Line(torch.tensor(line.number, dtype=torch.float64, device="cpu").to(dtype).item())


def _compared(op: Any, polygon: Polygon, x: Line, y: Line) -> Line:
    compare, difference = _COMPARISONS[op], x.plus(y, -1)
    if not (x.slopes or y.slopes) and isinstance(difference.constant, int | float):
        return Line(compare(x.constant, y.constant))
    if compare(-1, 0) != compare(0, 0) and polygon.is_negative(difference):
        return Line(compare(-1, 0))
    if compare(1, 0) != compare(0, 0) and polygon.is_negative(_ZERO.plus(difference, -1)):
        return Line(compare(1, 0))
    return Line(compare(0, 0))


def _is_bit(operand: Any) -> bool:
    """Every type holds it exactly."""
    return isinstance(operand, int | float) and operand in (0, 1)


def _with(index: Index, axis: int, new: Line) -> Index:
    return [new if number == axis % len(index) else each for number, each in enumerate(index)]


def _moved(index: Index, axis: int, distance: Size) -> Index:
    return _with(index, axis, index[axis].plus(Line(distance)))


def _reshaped(index: Index, new: Sequence[Size], old: Sequence[Size]) -> Index:
    """Only where axes of 1 come or go."""
    if not same_shape(*([size for size in each if not is_one(size)] for each in (new, old))):
        raise Unknown
    longer = (each for each, size in zip(index, new, strict=True) if not is_one(size))
    return [_ZERO if same(size, 1) else next(longer) for size in old]
