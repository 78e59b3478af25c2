"""The operators on DTensors. Each rank calls the operator on its shards, so gradients need no rules of their own.

Each dimension of the mesh cuts one axis of the result, or K, or nothing. Axes count from the end, as they broadcast.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from wavesmith.errors import Error
from wavesmith.language.axes import COLUMN_INDEX, LENGTH, ROW_INDEX, is_column_sum, is_row_fold
from wavesmith.language.graph import walk
from wavesmith.language.shapes import ALL, Shape
from wavesmith.language.tensors import Tensor as Result
from wavesmith.torch.call import Call
from wavesmith.torch.definition import load
from wavesmith.torch.rewriting import after_products, bare_products

_ROWS, _COLUMNS, _DEPTH = -2, -1, 0


def run(
    operator: Callable[[str, list[Tensor]], list[Tensor]], definition: str, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """`operator` takes any definition, with plain tensors."""
    call = Call(load(definition), tensors)
    mesh = _mesh_of(call)
    cuts: list[int | None] = []
    for number in range(mesh.ndim):
        cuts.append(_best_cut(call, mesh, number, cuts))
    if _DEPTH in cuts and definition != (bare := bare_products(call.definition, call.operation.accumulator).serialised):
        first = len(call.definition.factors)  # the epilogue waits for the sum of the ranks' products
        return run(
            operator, after_products(call.named).serialised, [*run(operator, bare, tensors[:first]), *tensors[first:]]
        )

    dims = [_dims(call, cut) for cut in cuts]
    shards = [_shard(each, mesh, cuts, [own[place] for own in dims]) for place, each in enumerate(tensors)]
    if call.definition.stochastic:  # replicas must round alike, whatever each rank's generator drew
        shards[-1] = _greatest(shards[-1], mesh, [True] * mesh.ndim)
    made, joined = operator(definition, shards), []
    if call.definition.amax:  # as integers, sizes keep their order and NaN is the greatest
        bits = _greatest(made[-1].abs().view(torch.int32), mesh, [cut is not None for cut in cuts])
        made, joined = made[:-1], [DTensor.from_local(bits.view(torch.float32), mesh)]
    results = zip(made, call.operation.results, call.results, strict=False)
    return [*(_join(each, result, shape, mesh, cuts) for each, result, (shape, _) in results), *joined]


def _mesh_of(call: Call) -> Any:
    names = (*call.definition.factors, *call.definition.operands)
    meshes = [each.device_mesh for each in call.tensors if isinstance(each, DTensor)]
    if any(each != meshes[0] for each in meshes):
        raise Error("the DTensors of one call must share a device mesh; redistribute them to one")
    replicates = DTensor._op_dispatcher._allow_implicit_replication  # noqa: SLF001
    for name, each in zip(names, call.tensors, strict=True):
        if not (isinstance(each, DTensor) or replicates or each.numel() == 1):
            raise Error(f"{name} is a plain tensor among DTensors; say how it is placed, with DTensor.from_local")
    return meshes[0]


def _best_cut(call: Call, mesh: Any, number: int, earlier: Sequence[int | None]) -> int | None:
    """The one that leaves the most bytes where they are, on this dimension of the mesh."""
    if call.definition.stochastic or call.definition.scaled or call.definition.grouped:
        return None

    def staying(cut: int) -> int:
        pairs = zip(call.tensors, _dims(call, cut), strict=True)
        return sum(
            t.numel() * t.element_size()
            for t, dim in pairs
            if isinstance(t, DTensor) and dim is not None and t.placements[number] == Shard(dim)
        )

    best, most = None, 0
    for cut in range(-len(call.shape), bool(call.definition.products)):
        parts = math.prod(mesh.size(n) for n, each in enumerate([*earlier, cut]) if each == cut)
        if (kept := staying(cut)) > most and _can_cut(call, cut, parts):
            best, most = cut, kept
    return best


def _can_cut(call: Call, cut: int, parts: int) -> bool:
    """Whether each part of the results follows from the same part of the operands."""
    operation, values = call.operation, walk(call.definition.values)
    if cut == _DEPTH:
        return True
    if any(_result_dim(each, cut) is None for each in operation.outputs):
        return False
    units = [each.extent[cut] for each in operation.results if cut >= _ROWS and each.extent[cut] != ALL]
    if cut == _COLUMNS:
        rope, has_halves = operation.rope, len(operation.products) > 1 and not call.definition.apart
        if (
            any(is_row_fold(each) or each in (COLUMN_INDEX, LENGTH) for each in values)
            or operation.scales_whole_rows
            or (rope and rope.columns is not None)
            or (has_halves and not operation.interleaved)
        ):
            return False
        units += [rope.head if rope else 1, 2 if has_halves else 1]  # uneven shards of w would part a gate from its up
    elif any(
        (is_column_sum(each) and (cut == _ROWS or each.attr.like)) or (each is ROW_INDEX and cut == _ROWS)
        for each in values
    ):
        return False
    unit = math.lcm(*units)
    return unit == 1 or call.shape[cut] % (unit * parts) == 0


def _dims(call: Call, cut: int | None) -> list[int | None]:
    """Of each tensor, the dimension that is cut, if it has one."""
    definition = call.definition
    if cut is None:
        return [None] * len(call.tensors)
    of_a, of_w = {_ROWS: (-2, None), _COLUMNS: (None, -2), _DEPTH: (-1, -1)}.get(cut, (cut, cut))
    axes = [of_a if name == "a" else of_w for name in definition.factors]
    axes += [
        None if cut == _DEPTH or (cut == _COLUMNS and name in definition.tables) else cut
        for name in definition.operands
    ]
    return [
        each.dim() + axis if axis and each.dim() >= -axis and each.shape[axis] != 1 else None
        for each, axis in zip(call.tensors, axes, strict=True)
    ]


def _result_dim(result: Result, cut: int) -> int | None:
    """A vector lacks the axes that it does not vary along."""
    lacking = [axis for axis in (_ROWS, _COLUMNS) if result.is_vector and result.extent[axis] == ALL]
    return None if cut in lacking else cut + sum(axis > cut for axis in lacking)


def _shard(tensor: Tensor, mesh: Any, cuts: Sequence[int | None], dims: Sequence[int | None]) -> Tensor:
    """A tensor that every part reads whole gets a share of its gradient from each."""
    is_learnt = tensor.requires_grad and torch.is_grad_enabled()
    if not isinstance(tensor, DTensor):
        if not (is_learnt or any(dim is not None for dim in dims)):
            return tensor
        tensor = DTensor.from_local(tensor, mesh)
    placements = tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
    if is_learnt or tensor.placements != placements:
        tensor = tensor.redistribute(mesh, placements)
    pairs = zip(cuts, placements, strict=True)
    return tensor.to_local(
        grad_placements=[Partial() if cut is not None and own.is_replicate() else own for cut, own in pairs]
    )


def _join(shard: Tensor, result: Result, shape: Shape, mesh: Any, cuts: Sequence[int | None]) -> Tensor:
    placements = [
        Replicate() if cut is None else Partial() if cut == _DEPTH else Shard(_result_dim(result, cut)) for cut in cuts
    ]
    strides = make_contiguous_strides_for(shape, row_major=not result.by_columns)
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=strides)


def _greatest(number: Tensor, mesh: Any, differs: Sequence[bool]) -> Tensor:
    return DTensor.from_local(number, mesh, [Partial("max") if does else Replicate() for does in differs]).full_tensor()
