"""Rotary embeddings, however they are spelled, and their gradients.

The two features of each pair are followed through slices, joins, signs and products. If each comes out as a sum of
both, each times one table, that is a turn.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from torch.fx import Node

from wavesmith.torch.models.nodes import (
    CAST,
    FLOATS,
    RESHAPES,
    SPLITS,
    arguments,
    aten,
    columns_of,
    constant,
    is_one,
    is_tensor,
    is_view,
    same,
    same_shape,
    shape,
    unshaped,
    value,
)
from wavesmith.torch.models.steps import Kind, Part, Step, read_step
from wavesmith.torch.models.terms import COLUMN_INDEX, Term, term

_JOINS = (aten.cat.default, aten.slice_scatter.default)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_COPIES = (CAST, aten.clone.default)
_AFTER_JOIN, _AFTER_SOURCE = 4, 12  # steps, at most, to the result


class _Factor(NamedTuple):
    is_negative: bool = False
    table: Part | None = None


_Sum: TypeAlias = dict[int, _Factor]  # of the source's first and second features, 0 and 1


class _NoTurn(Exception):
    pass


def read_turn(result: Node) -> Step | None:
    return _of_first_features(result) or _of_all_features(result)


def _of_first_features(result: Node) -> Step | None:
    """They are turned, and joined to the rest of each head again."""
    if result.target is not aten.cat.default or len(result.args[0]) != 2 or not is_tensor(result, FLOATS):
        return None
    (turned, rest), head = result.args[0], shape(result)[-1]
    kept = columns_of(rest, head) if isinstance(head, int) else None
    turn = _of_all_features(turned, head) if kept else None
    if not (kept and turn and len(turn.operands) == 3):
        return None
    first, width = turn.inputs[0], shape(turned)[-1]
    if (columns_of(first, head), kept) != (range(width), range(width, head)):
        return None
    splits = [each.args[0] for each in (first, rest) if each.target is operator.getitem]
    whole, *others = {(each.args[0] if each.target is operator.getitem else each).args[0] for each in (first, rest)}
    interior = {*turn.interior, turned, first, rest, *splits}
    is_alike = same_shape(shape(whole), shape(result))
    if others or not (is_alike and _is_private(interior, result)):
        return None
    return replace(turn, operands=(whole, *turn.operands[1:]), interior=tuple(interior))


def _is_private(interior: set[Node], result: Node) -> bool:
    return all(user is result or user in interior for each in interior for user in each.users)


def _of_all_features(result: Node, head: int | None = None) -> Step | None:
    """`head` is the width of those that they are the first features of."""
    if result.target not in (*_SUMS, aten.cat.default, aten.view.default) or not is_tensor(result, FLOATS):
        return None
    own = shape(result)
    if not (own and isinstance(own[-1], int) and own[-1] % 2 == 0):
        return None
    if not any(each.target in _JOINS for each in _before(result, _AFTER_JOIN)):
        return None
    for source in _before(result, _AFTER_SOURCE)[1:]:
        if same_shape(shape(source), own):
            for interleaved in (False, True):
                with suppress(_NoTurn):
                    return _Following(source, interleaved).turn(result, head or own[-1])
    return None


def _before(node: Node, steps: int) -> list[Node]:
    """The nearest come first."""
    found, last = {node: None}, [node]
    for _ in range(steps):
        last = [each for user in last for each in user.all_input_nodes if each not in found]
        last = [each for each in dict.fromkeys(last) if is_tensor(each, FLOATS) or is_view(each)]
        found |= dict.fromkeys(last)
    return [each for each in found if is_tensor(each)]


class _Following:
    def __init__(self, source: Node, interleaved: bool) -> None:
        self.source, self.interleaved = source, interleaved
        *self.leading, self.head = shape(source)
        half = self.head // 2
        self.columns = [(0, self.head, 2), (1, self.head, 2)] if interleaved else [(0, half, 1), (half, self.head, 1)]
        self.interior: list[Node] = []

    def turn(self, result: Node, head: int) -> Step:
        first, second = self._whole(result, 0), self._whole(result, 1)
        interior = set(self.interior) - {result}
        factors = [each.get(feature, _Factor()) for each in (first, second) for feature in (0, 1)]
        if not (_is_private(interior, result) and all(each.table for each in factors)):
            raise _NoTurn
        cos1, sin1, sin2, cos2 = factors
        factors = [cos1, sin1._replace(is_negative=not sin1.is_negative), cos2, sin2]
        factors = factors[:2] if factors[:2] == factors[2:] else factors
        named = zip((each.table for each in factors if each.table), ("cos", "sin") * 2, strict=False)
        tables = [table._replace(role=role) for table, role in named]
        say = _saying([each.is_negative for each in factors], head, self.interleaved)
        return Step(Kind.TURN, (self.source, *tables), say, (len(self.leading),), tuple(interior))

    def _whole(self, node: Node, feature: int) -> _Sum:
        """The first or second feature of each pair, in a value that has both."""
        if node is self.source:
            return {feature: _Factor()}
        if constant(node) == 0:
            return {}
        self._visit(node, [(self.head,)])
        if node.target is aten.cat.default and not self.interleaved and self._joins_two(node, len(self.leading)):
            return self._half(node.args[0][feature])
        if node.target in RESHAPES and self.interleaved and node.args[0].target is aten.cat.default:
            stacked = node.args[0]
            self._visit(stacked, [(self.head // 2, 2)])
            if self._joins_two(stacked, len(self.leading) + 1):
                return self._half(stacked.args[0][feature])
        if node.target is aten.slice_scatter.default:
            is_replaced = self._feature(node) == feature
            return self._half(node.args[1]) if is_replaced else self._whole(node.args[0], feature)
        return self._linear(node, lambda each: self._whole(each, feature), feature)

    def _half(self, node: Node) -> _Sum:
        """A value that has one feature for each pair."""
        self._visit(node, [(self.head // 2,), (self.head // 2, 1)])
        if node.target is operator.getitem and node.args[0].target in SPLITS and not self.interleaved:
            split, feature = node.args
            self.interior.append(split)
            if len(split.meta["val"]) == 2:
                return self._whole(split.args[0], feature)
        if node.target is operator.getitem and node.args[0].target is aten.unbind.int:
            unbind, feature = node.args
            if self._is_paired(pairs := unbind.args[0]) and arguments(unbind)["dim"] in (-1, len(self.leading) + 1):
                self.interior += [unbind, pairs]
                return self._whole(pairs.args[0], feature)
        if node.target in (aten.select.int, aten.slice.Tensor) and self._is_paired(pairs := node.args[0]):
            given = arguments(node)
            self.interior.append(pairs)
            feature = given["index"] if "index" in given else given["start"] or 0
            if isinstance(feature, int) and given["dim"] % value(pairs).dim() == len(self.leading) + 1:
                return self._whole(pairs.args[0], feature % 2)
        if node.target is aten.slice.Tensor:
            return self._whole(node.args[0], self._feature(node))
        return self._half(node.args[0]) if node.target in RESHAPES else self._linear(node, self._half, None)

    def _linear(self, node: Node, follow: Callable[[Node], _Sum], feature: int | None) -> _Sum:
        if node.target in _COPIES:
            return follow(node.args[0])
        if node.target is aten.neg.default:
            return _negated(follow(node.args[0]))
        if node.target in _SUMS and arguments(node)["alpha"] == 1:
            a, b = map(follow, node.args[:2])
            if a.keys().isdisjoint(b):
                return a | (_negated(b) if node.target is aten.sub.Tensor else b)
        if node.target is aten.mul.Tensor and value(node).dim() == len(self.leading) + 1:
            for turned, table in (node.args, node.args[::-1]):
                known = len(self.interior)
                with suppress(_NoTurn):
                    return self._scaled(follow(turned), table, feature)
                del self.interior[known:]
        raise _NoTurn

    def _scaled(self, turned: _Sum, table: Node, feature: int | None) -> _Sum:
        width = self.head // 2 if feature is None else self.head
        if not (is_tensor(table, FLOATS) and same_shape(shape(table)[-1:], [width])) or table is self.source:
            raise _NoTurn
        if any(factor.table for factor in turned.values()):
            raise _NoTurn
        part = Part(table)
        if feature is not None:
            part = Part(table, columns=self.columns[0 if self._repeats(table) else feature])
        return {key: factor._replace(table=part) for key, factor in turned.items()}

    def _repeats(self, table: Node) -> bool:
        """Whether both features of a pair are known to have one value."""
        if not (shape(table) and same(shape(table)[-1], self.head)):
            return is_one(*shape(table)[-1:])
        if table.target is aten.cat.default:
            is_doubled = self._joins_two(table, value(table).dim() - 1) and table.args[0][0] is table.args[0][1]
            return is_doubled and not self.interleaved
        copied = unshaped(table)
        if copied.target is aten.clone.default and copied.args[0].target is aten.expand.default:
            spread, axis = value(copied.args[0]), -1 if self.interleaved else -2
            wanted = (self.head // 2, 2) if self.interleaved else (2, self.head // 2)
            if same_shape(spread.shape[-2:], wanted):
                return same(spread.stride(axis), 0)
        step = read_step(table)
        if step and step.kind is Kind.RESHAPE:
            return same_shape(shape(step.inputs[0])[-1:], [self.head]) and self._repeats(step.inputs[0])
        return bool(step and step.kind in (Kind.COPY, Kind.POINTWISE) and all(map(self._repeats, step.inputs)))

    def _visit(self, node: Node, endings: list[tuple[int, ...]]) -> None:
        fits = is_tensor(node, FLOATS) and any(same_shape(shape(node), (*self.leading, *each)) for each in endings)
        if not fits or node.op != "call_function" or len(self.interior) > 8 * _AFTER_SOURCE:
            raise _NoTurn
        self.interior.append(node)

    def _is_paired(self, node: Node) -> bool:
        wanted = (*self.leading, self.head // 2, 2)
        return self.interleaved and node.target in RESHAPES and same_shape(shape(node), wanted)

    def _joins_two(self, cat: Node, axis: int) -> bool:
        parts = cat.args[0]
        is_along = arguments(cat)["dim"] % value(cat).dim() == axis
        return is_along and len(parts) == 2 and same_shape(shape(parts[0]), shape(parts[1]))

    def _feature(self, node: Node) -> int:
        """Which of them a slice takes, or a scatter replaces."""
        given = arguments(node)
        bounds = given["start"], given["end"], given["step"]
        if given["dim"] % value(node).dim() == len(self.leading) and not any(isinstance(e, Node) for e in bounds):
            taken = range(self.head)[slice(*bounds)]
            for feature, columns in enumerate(self.columns):
                if taken == range(*columns):
                    return feature
        raise _NoTurn


def _negated(turned: _Sum) -> _Sum:
    return {key: factor._replace(is_negative=not factor.is_negative) for key, factor in turned.items()}


def _saying(signs: list[bool], head: int, interleaved: bool) -> Callable[..., Term]:
    """With four tables, the second feature of each pair has a cosine and a sine of its own."""

    def say(x: Term, *tables: Term) -> Term:
        signed = [
            term("neg", table) if is_negative else table for table, is_negative in zip(tables, signs, strict=True)
        ]
        options = f"head={head}" + ", interleaved=True" * interleaved
        first, *second = (term("rope", x, *signed[n : n + 2], options=options) for n in range(0, len(signed), 2))
        if not second:
            return first
        period = 2 if interleaved else head
        feature = term("-", COLUMN_INDEX, term("*", term("floor", term("/", COLUMN_INDEX, period)), period))
        return term("if", term("<", feature, period // 2), first, *second)

    return say
