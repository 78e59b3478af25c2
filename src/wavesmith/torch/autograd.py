"""The operators under autograd, in both modes, and under torch.func's transforms."""

# ruff: noqa: SLF001 (PyTorch has no public names for these)

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, peek_interpreter_stack
from torch.autograd import forward_ad

from wavesmith.errors import Error
from wavesmith.formats import F64
from wavesmith.language.axes import is_column_sum
from wavesmith.language.graph import walk
from wavesmith.language.shapes import ELEMENT
from wavesmith.torch.call import FORMAT_OF, Call
from wavesmith.torch.definition import Definition, load
from wavesmith.torch.derived import Keeping, keeping
from wavesmith.torch.gradients import Kept, gradients, has_gradient, tangents
from wavesmith.torch.rewriting import extents_of

_NOTHING = Keeping()


def recorded(operator: Any, definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Call an operator, under autograd if need be. register_autograd takes several times as long over tensor lists."""
    if _is_transformed():
        return list(_Transformed.apply(operator, definition, *tensors))
    if _is_differentiated(tensors):
        return list(_Recorded.apply(operator, definition, *tensors))
    return list(_unrecorded(operator, definition, *tensors))


def dispatched(operator: Any, definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same for a call from a graph. torch.func cannot take up a Function from inside the dispatcher."""
    if not _is_differentiated(tensors):
        return list(_unrecorded(operator, definition, *tensors))
    if _is_transformed():
        raise Error("torch.func cannot differentiate this operator in a compiled or exported graph; call it eagerly")
    return list(_Recorded.apply(operator, definition, *tensors))


def _is_transformed() -> bool:
    transform = peek_interpreter_stack()
    return transform is not None and transform.key() != TransformType.Functionalize


def _is_differentiated(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return True
    return _in_forward_mode() and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def _in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _unrecorded(operator: Any, definition: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    with torch._C._AutoDispatchBelowAutograd():
        return tuple(operator(definition, tensors))


def _keeping(definition: Definition, tensors: Sequence[Tensor], needed: Sequence[bool]) -> Keeping:
    """A result stands in for inputs only if it is as precise as any of them."""
    if definition.program.is_pointwise:
        return _NOTHING
    first = len(definition.factors)
    names = [name for name, is_needed in zip(definition.operands, needed[first:], strict=True) if is_needed]
    wanted = (*(definition.products if any(needed[:first]) else ()), *names)
    kept = keeping(definition, wanted)
    if kept.stand_ins:
        call = Call(definition, tensors)
        formats = [FORMAT_OF.get(call.operands[name].dtype, F64) for name in kept.replaced]
        made = [call.operation.outputs[n].fmt for n in kept.stand_ins]
        if not all(
            fmt.bits >= 16 and fmt.is_float and all(own is fmt or own.bits < fmt.bits for own in formats)
            for fmt in made
        ):
            return keeping(definition, wanted, ())
    return kept


def _save(
    ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor], kept: Keeping = _NOTHING, *statistics: Tensor
) -> None:
    _, serialised, *tensors = inputs
    ctx.definition = definition = load(serialised)
    count, ctx.statistics = len(definition.values), kept.statistics
    ctx.mark_non_differentiable(*(each for n, each in enumerate(output) if n >= count or not has_gradient(each.dtype)))
    ctx.set_materialize_grads(False)
    # A linear's later matrices can stand in for its product, and codes need their scales.
    later = [n for n, each in enumerate(extents_of(definition)) if n and each == ELEMENT and not statistics]
    results = [output[n] if n in (later if definition.products else kept.stand_ins) else None for n in range(count)]
    scales = output[count] if definition.quantize else None
    if _in_forward_mode():
        ctx.save_for_forward(*tensors, scales)
    for name in kept.replaced:  # only its shape and type are still wanted
        place = definition.inputs.index(name)
        tensors[place] = tensors[place].new_empty(()).expand(tensors[place].shape)
    ctx.save_for_backward(*tensors, *results, scales, *statistics)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        operator, serialised, *tensors = inputs
        definition = load(serialised)
        kept = _keeping(definition, tensors, ctx.needs_input_grad[2:])
        made, count = _unrecorded(operator, kept.definition or serialised, *tensors), len(definition.values)
        end = count + len(kept.statistics)
        output = (*made[:count], *made[end:])
        _save(ctx, inputs, output, kept, *made[count:end])
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, saved, count = ctx.needs_input_grad[2:], ctx.saved_tensors, len(ctx.definition.values)
        call, rest = Call(ctx.definition, saved[: len(needed)]), saved[len(needed) :]
        kept = Kept(rest[:count], rest[count], dict(zip(ctx.statistics, rest[count + 1 :], strict=True)))
        is_last = not (torch.is_grad_enabled() or _in_forward_mode() or _is_transformed())
        return None, None, *gradients(call, kept, needed, grads, recorded, is_last)

    @staticmethod
    def jvp(ctx: Any, _operator: None, _definition: None, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        """PyTorch turns forward mode off here, which would drop the tangents of an outer transform."""
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors[: len(given)]]
            return tuple(tangents(Call(ctx.definition, primals), ctx.saved_tensors[-1], given, recorded))


class _Transformed(_Recorded):
    """The form that torch.func asks for. PyTorch takes longer to call it."""

    forward = staticmethod(_unrecorded)  # type: ignore[assignment]
    setup_context = staticmethod(_save)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], operator: Any, serialised: str, *tensors: Tensor) -> tuple[Any, Any]:
        """One call if the batch can be a further leading dimension, and else one for each member."""
        definition, axes = load(serialised), axes[2:]
        pairs = list(zip(tensors, axes, strict=True))
        rank = _member_rank(definition, tensors, axes)
        if rank is not None and not (definition.amax or definition.stochastic):
            stacked = [each if axis is None else _leading(each, axis, rank) for each, axis in pairs]
            results = recorded(operator, serialised, stacked)
        else:
            members = [[t if axis is None else t.select(axis, n) for t, axis in pairs] for n in range(info.batch_size)]
            each_result = zip(*(recorded(operator, serialised, member) for member in members), strict=True)
            results = [torch.stack(parts) for parts in each_result]
        return tuple(results), (0,) * len(results)


def _member_rank(definition: Definition, tensors: Sequence[Tensor], axes: Sequence[int | None]) -> int | None:
    """How many axes each member's elements have, or None if the batch cannot be one more ahead of them."""
    first = len(definition.factors)
    if definition.grouped or any(axis is not None for axis in axes[first + len(definition.inputs) :]):
        return None
    ranks = [each.dim() - (axis is not None) for each, axis in zip(tensors, axes, strict=True)]
    rank = max(ranks)
    if first:
        mapped = {name for name, axis in zip(definition.factors, axes, strict=False) if axis is not None}
        has_batches = ranks[1] > 2 or "w" in mapped
        is_uneven = definition.apart and ("w" in mapped) != ("up" in mapped)
        if not mapped or is_uneven or {name.removesuffix("_scales") for name in mapped} - mapped:
            return None
        if ranks[0] < 2 and (has_batches or definition.scaled):  # the batch would be taken for a's rows
            return None
        rank = max(ranks[:2]) if has_batches else ranks[0]
    if not definition.program.is_pointwise or definition.quantize == "block":  # a vector's batch is not its rows
        return rank if rank > 1 and not _sums_batches(definition) else None
    return rank or None


def _sums_batches(definition: Definition) -> bool:
    return any(is_column_sum(each) and each.attr.like for each in walk(definition.values))


def _leading(tensor: Tensor, axis: int, rank: int) -> Tensor:
    """With `axis` ahead of `rank` dimensions."""
    return tensor.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]
