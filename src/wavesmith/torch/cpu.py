"""The CPU path: each piece of an operation by its plan, on whole tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavesmith.formats import E2M1, F64, I32
from wavesmith.language.axes import ROW_INDEX, is_column_sum
from wavesmith.language.graph import walk
from wavesmith.language.operation import SEED, Operation
from wavesmith.language.plan import Reduction, Source, Step, Value
from wavesmith.language.product import Factor
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, WHOLE, Extent, Shape
from wavesmith.language.split import Domain, Split, split
from wavesmith.torch.call import DTYPES, Call
from wavesmith.torch.definition import load
from wavesmith.torch.evaluation import evaluate
from wavesmith.torch.experts import spans, sum_on_cpu
from wavesmith.torch.scales import decoded, spread_scales
from wavesmith.torch.ungrouping import ungrouped

_FEWEST_SLABS, _LARGEST_SLAB = 8, 1 << 24  # elements


def run(call: Call) -> list[Tensor]:
    """A linear whose results are row vectors, such as a loss, takes a slab of rows at a time."""
    definition, shape = call.definition, call.shape
    if definition.grouped:
        return ungrouped(call, _products(call), _run_alone, sum_on_cpu)
    is_by_row = definition.products and set(definition.extents) == {ROW} and len(shape) > 1 and 0 not in shape
    if not is_by_row or any(each is ROW_INDEX or is_column_sum(each) for each in walk(definition.values)):
        return _run_whole(call)
    assert definition.product
    if (scaling := definition.product.a.scaling) and scaling.extent.rows > 1:
        return _run_whole(call)
    rows, slabs = shape[-2], max(_FEWEST_SLABS, math.prod(shape) // _LARGEST_SLAB)
    height, found = -(-rows // slabs), []
    has_rows = [*(name in ("a", "a_scales") for name in definition.factors), *[True] * len(definition.operands)]
    varies = [may and each.shape[-2:-1] == (rows,) for may, each in zip(has_rows, call.tensors, strict=True)]
    for start in range(0, rows, height):
        pairs = zip(call.tensors, varies, strict=True)
        tensors = [each[..., start : start + height, :] if does else each for each, does in pairs]
        found.append(_run_whole(Call(definition, tensors)))
    return [torch.cat(each, -1) for each in zip(*found, strict=True)]


def _run_alone(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return _run_whole(Call(load(definition), tensors))


def _run_whole(call: Call) -> list[Tensor]:
    """Every tensor on the way has at least two axes, and broadcasts to the matrix."""
    results, shape = call.allocate(), (1,) * (2 - len(call.shape)) + call.shape
    operands = call.operands | dict(zip(call.operation.products, _products(call), strict=True))
    operands |= {name: operands[name].clamp(int(I32.min), int(I32.max)).int() for name in call.operation.wide}
    tensors = {f"in.{name}": each for name, each in operands.items()}
    for piece in _split(call.operation).pieces:
        own, operation = piece.shape(shape, given=call.given), piece.operation
        inputs = {name: tensors[stored] for name, stored in piece.reads.items()}
        if piece.domain in (Domain.COLUMN_PARTS, Domain.ROWS_AS_ROW):  # the batches may have become one
            inputs |= {name: each.reshape(own) for name, each in inputs.items() if operation.extent_of(name) == ELEMENT}
        made = _Passes(operation, operands | inputs, own, call.pairs).run()
        tensors |= {name: made[each.name] for name, each in zip(piece.writes, operation.results, strict=True)}
    for result, tensor in zip(results, call.operation.results, strict=True):
        made_here = tensors[tensor.name].to(DTYPES[tensor.fmt])
        result.view(made_here.dtype).copy_(made_here.reshape(result.shape))
    return results


@lru_cache(maxsize=256)
def _split(operation: Operation) -> Split:
    """The product is one more matrix here, so every row is whole."""
    return split(replace(operation, product=None))


def _products(call: Call) -> Sequence[Tensor]:
    product = call.operation.product
    if not product:
        return ()
    pairs = zip((*product.factors, product.w), call.factors.matrices, strict=False)
    a, *weights = (_values(call, factor, *matrix) for factor, matrix in pairs)
    with torch.autocast("cpu", enabled=False):
        wholes = [_multiplied(a, w, call.factors.ends) for w in weights]
    wholes = [(each.long() if product.accumulator is I32 else each).to(DTYPES[product.accumulator]) for each in wholes]
    if product.interleaved:
        return wholes[0][..., ::2], wholes[0][..., 1::2]
    return [part for each in wholes for part in each.tensor_split(product.parts, -1)]


def _values(call: Call, factor: Factor, codes: Tensor, scales: Tensor | None) -> Tensor:
    """In f64 where f32 would round them, or their sums of integers."""
    if scales is None:
        return codes.to(DTYPES[F64 if call.operation.accumulator is I32 else call.operation.accumulator])
    return decoded(factor, codes, call.depth).double() * spread_scales(factor, scales, codes, call.depth)


def _multiplied(a: Tensor, w: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return (a[None] if a.dim() == 1 and w.dim() > 2 else a) @ w.mT
    product = a.new_zeros(len(a), w.shape[1])
    for own, span in zip(w, spans(ends, len(a)), strict=True):
        product[span] = a[span] @ own.T
    return product


class _Passes:
    def __init__(self, operation: Operation, operands: Mapping[str, Tensor], shape: Shape, pairs: int) -> None:
        self.operation, self.operands, self.shape, self.pairs = operation, operands, shape, pairs
        self.plan = operation.plan
        self.known: dict[str, Tensor] = {}

    def run(self) -> dict[str, Tensor]:
        """The results, by their tensors' names."""
        for each in self.plan.passes:
            for work in (*each.work, *each.finish):
                made = self._step(work) if isinstance(work, Step) else [self._reduce(work)]
                self.known |= zip(work.gives, made, strict=True)
        results = {tensor.name: self.known[name] for name, tensor in self.plan.stores.items()}
        if self.operation.program.outputs[0].fmt is E2M1:
            name = self.operation.outputs[0].name
            codes = pad(results[name], (0, self.shape[-1] % 2))
            results[name] = codes[..., ::2] | codes[..., 1::2] << 4
        return results

    def _shape_of(self, extent: Extent) -> Shape:
        *batches, m, n = self.shape
        return (*batches, *(-(-size // step) if step != ALL else 1 for size, step in zip((m, n), extent, strict=True)))

    def _step(self, step: Step) -> list[Tensor]:
        arguments = [self._read(name, step.extent) for name in step.reads]
        seed = self.operands[SEED] if step.program.stochastic else None
        return evaluate(step.program, arguments, self._shape_of(step.extent), seed)

    def _read(self, name: str, extent: Extent = ELEMENT) -> Tensor:
        value = self.plan.values[name]
        if name not in self.known:
            given = self._given(value)
            self.known[name] = given.reshape(given.shape[-len(self.shape) :])
        tensor = self.known[name]
        if extent == ELEMENT and value.extent not in (ELEMENT, ROW, COLUMN, WHOLE):
            rows, columns = value.extent
            tensor = tensor.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            return tensor[..., : self.shape[-2], : self.shape[-1]]
        return tensor

    def _given(self, value: Value) -> Tensor:
        m, n = self.shape[-2:]
        match value.source:
            case Source.OPERAND:
                return self.operands[value.name]
            case Source.ROW:
                return torch.arange(m, dtype=torch.int32, device="cpu")[:, None]
            case Source.COLUMN:
                return torch.arange(n, dtype=torch.int32, device="cpu")
            case Source.LENGTH:
                return torch.tensor(n, dtype=torch.int32, device="cpu")
        turn, partner, pair = self._pairing()
        if value.source is Source.TURN:
            return turn.to(DTYPES[value.fmt])
        if value.source is Source.PARTNER:
            whole = self._read(value.of)
            return whole.expand(*whole.shape[:-1], n)[..., partner]
        table = self.operands[value.of]
        return table[..., pair] if self.pairs else table.new_zeros(())

    def _pairing(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each column: its turn, its partner, and its pair's place in the tables."""
        rope, column = self.operation.rope, torch.arange(self.shape[-1], device="cpu")
        assert rope
        feature = column % rope.head
        turns = (feature < 2 * self.pairs) & (column < (self.shape[-1] if rope.columns is None else rope.columns))
        distance = 1 if rope.interleaved else max(self.pairs, 1)
        turn = torch.where(turns, feature // distance % 2 * 2 - 1, 0)
        return turn, column - turn * distance, (feature // 2 if rope.interleaved else feature % distance) * turns

    def _reduce(self, reduction: Reduction) -> Tensor:
        first, *others = (self._read(name).expand(self.shape) for name in reduction.of)
        terms = first * others[0] if others else first.abs() if reduction.kind == "absmax" else first
        if reduction.extent == WHOLE:  # amax, which spans the batches too
            return terms.amax() if terms.numel() else terms.new_zeros(())
        if 0 in self.shape:
            return terms.new_full(self._shape_of(reduction.extent), reduction.identity)
        *batches, down, along = self._shape_of(reduction.extent)
        (m, n), (rows, columns) = self.shape[-2:], reduction.extent
        rows, columns = rows or m, columns or n
        if (down * rows, along * columns) != (m, n):
            terms = pad(terms, (0, along * columns - n, 0, down * rows - m), value=reduction.identity)
        blocks = terms.reshape(*batches, down, rows, along, columns)
        if reduction.kind == "sum":
            return blocks.sum((-3, -1), dtype=terms.dtype)
        return blocks.amin((-3, -1)) if reduction.kind == "min" else blocks.amax((-3, -1))
