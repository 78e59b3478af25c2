"""The plan of a call that kernels take as it is."""

import math
from collections.abc import Sequence
from itertools import starmap
from typing import TypeAlias

import torch
from torch import Tensor
from torch.cuda import _exchange_device, _maybe_exchange_device

from wavesmith.language.operation import SEED
from wavesmith.language.shapes import ALL, ROW, Shape
from wavesmith.language.split import LENGTH, Piece, split
from wavesmith.language.tensors import UNDIVIDED
from wavesmith.torch.call import DTYPES, Call
from wavesmith.torch.factors import factor_names, is_per_expert
from wavesmith.torch.gpu import tiles
from wavesmith.torch.gpu.choosing import linear_launch
from wavesmith.torch.gpu.expert_kernels import Clearing
from wavesmith.torch.gpu.launches import ElementwiseLaunch, Job, Launch, Runner, traffic

Allocation: TypeAlias = tuple[Shape, Shape, torch.dtype]  # sizes and strides
Step: TypeAlias = tuple[Runner, list[int], list[int]]  # with the places of what it reads and writes


class Pieces:
    """The launches of one call, and the tensors that each takes: the call's own, its results, and workspace.

    Of a call's tensors it reads only the addresses, or the values of those on the CPU. It keeps none.
    """

    def __init__(self, call: Call) -> None:
        operation, definition, self.device = call.operation, call.definition, call.device
        self._index = -1 if call.device.index is None else call.device.index
        self._results, self._amax, self._parts = len(operation.results), bool(operation.amax), UNDIVIDED
        pieces, workspace = split(operation, _sees_whole_rows(call))
        self._workspace = {each.name: each for each in workspace}
        names = [
            *(f"the.{name}" for name in factor_names(operation)),
            *(each.name for each in operation.inputs.values()),
            *map(_of_scalar, (*definition.operands[len(operation.inputs) :], LENGTH)),
            *(each.name for each in operation.results),
        ]
        self._length = torch.tensor(call.shape[-1:] or [1], dtype=torch.int32, device="cpu")[0]
        self._places = {name: place for place, name in enumerate(names)}
        made = call.allocate()
        self._layouts = [_layout(each) for each in made]
        # Inductor's own way to allocate, on the current device. torch.empty_strided takes three times as long.
        self._empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{self.device.type}")  # noqa: SLF001
        self._launches: list[Launch] = []
        self._steps: list[Step] = []
        with torch.cuda.device(self._index):
            torch.cuda.set_device(self._index)
            tensors = [*call.tensors, self._length, *made]
            for piece in pieces:
                self._add(piece, call, tensors)
            if operation.grouped:
                ends, writes = self._places["the.ends"], [self._places[each.name] for each in operation.results]
                writes = writes[: len(writes) - self._amax]
                self._steps.append((Clearing(tensors[ends], [tensors[n] for n in writes]), [ends], writes))
        self._leading = len(call.shape) - 1  # dimensions
        has_all_rows = all(each.layout.rows == math.prod(call.shape[:-1]) for each in self._launches)
        most = min(each.most_rows for each in self._launches) * has_all_rows
        self.rows = range(max(each.fewest_rows for each in self._launches), most + 1)  # that it can be resized to
        self.lends = all(each.lends for each in self._launches) and not operation.program.stochastic

    def resized(self, leading: torch.Size) -> "Pieces":
        """For tensors that differ from the call's only in these dimensions, and whose rows lie as far apart."""
        layouts = [_dense(own and (*leading, *own[self._leading :]), dtype) for own, _, dtype in self._layouts]
        pairs = zip(self._launches, self._steps, strict=True)
        steps = [(launch.resized(leading.numel()), reads, writes) for launch, (_, reads, writes) in pairs]
        other = object.__new__(Pieces)  # a copy would take as long as all the rest
        vars(other).update(vars(self), _layouts=layouts, _steps=steps)
        return other

    def _add(self, piece: Piece, call: Call, tensors: list[Tensor]) -> None:
        """`tensors` gains the piece's workspace."""
        operation, shape = piece.operation, piece.shape(call.shape, self._parts, call.given)
        scalars = [*(each.attr for each in operation.program.scalars), *[SEED] * operation.program.stochastic]
        reads = [
            *(f"the.{name}" for name in factor_names(operation)),
            *(piece.reads[name] for name in operation.inputs),
            *map(_of_scalar, scalars),
        ]
        given = [tensors[self._places[name]] for name in reads]
        for number, name in enumerate(operation.inputs, len(factor_names(operation))):
            given[number] = _to_broadcast(given[number], piece, name, shape, piece.reads[name] in self._workspace)
        fresh = [self._workspace[name] for name in piece.writes if name in self._workspace]
        for each in fresh:
            self._places[each.name] = len(tensors)
            tensors.append(torch.empty(each.shape(call.shape, call.given), dtype=DTYPES[each.fmt], device=self.device))
        writes = [self._places[name] for name in piece.writes]
        job = Job(operation, shape, given, [tensors[place] for place in writes], self.device, call.pairs)
        launch = linear_launch(job) if operation.products else ElementwiseLaunch(job)
        for each in fresh:
            if each.partial:
                axis = "of_row" if each.extent == ROW else "of_column"
                self._parts = self._parts._replace(**{axis: getattr(launch.parts, axis)})
            made = tensors[self._places[each.name]].resize_(each.shape(call.shape, call.given, self._parts))
            self._layouts.append(_layout(made))
        self._launches.append(launch)
        self._steps.append((launch, [self._places[name] for name in reads], writes))

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        before = _exchange_device(self._index)
        try:
            torch.cuda.set_device(self._index)  # only this gives a new thread its context
            made = list(starmap(self._empty, self._layouts))
            tensors, results = [*given, self._length, *made], made[: self._results]
            if self._amax:
                results[-1].zero_()
            for launch, reads, writes in self._steps:
                launch([tensors[place] for place in reads], [tensors[place] for place in writes])
        finally:
            if before != self._index:
                _maybe_exchange_device(before)
        return results


def _of_scalar(name: str) -> str:
    """A user may name one as we name a tensor."""
    return f"scalar.{name}"


def _layout(tensor: Tensor) -> Allocation:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _dense(shape: Shape, dtype: torch.dtype) -> Allocation:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype


def _sees_whole_rows(call: Call) -> bool:
    operation, columns = call.operation, (call.shape or (1,))[-1]
    if operation.products or (operation.quantizer and operation.quantizer.extent.rows > 1):
        return False
    return columns <= tiles.row_tile(columns, traffic(operation), operation.group, call.target).columns


def _to_broadcast(tensor: Tensor, piece: Piece, name: str, shape: Shape, is_workspace: bool) -> Tensor:
    """Workspace is dense, and is read in the piece's shape. An operand may have more axes of 1 than the piece."""
    if is_per_expert(piece.operation, tensor.shape):
        return tensor
    if not is_workspace:
        return tensor[(0,) * (tensor.dim() - max(len(shape), name in piece.operation.tables))]
    extent = piece.operation.extent_of(name)
    *batches, m, n = (1,) * (2 - len(shape)) + shape
    last = [1 if extent.rows == ALL else m, 1 if extent.columns == ALL else n][2 - min(len(shape), 2) :]
    return tensor.view(*batches if tensor.numel() > torch.Size(last).numel() else (), *last)
