"""The backward pass: one more fused operator, made from the symbolic derivative. A pack passes gradients unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from wavesmith.formats import BF16, F32, F64, Format
from wavesmith.language.derivative import derivative
from wavesmith.language.graph import Node, Op, is_const, leaf, rebuild, walk
from wavesmith.torch.call import DTYPES, FORMAT_OF, Call
from wavesmith.torch.definition import Definition, load


def remember(ctx: Any, inputs: tuple[str, Sequence[Tensor]], output: Sequence[Tensor]) -> None:
    ctx.definition = definition = load(inputs[0])
    count = len(definition.values)
    constant = [each for n, each in enumerate(output) if n >= count or each.dtype not in FORMAT_OF]
    ctx.mark_non_differentiable(*constant)  # scales, amax and fp4 codes
    ctx.set_materialize_grads(False)
    # A linear's later results can stand in for its product, and codes need their scales.
    kept = [each if 0 < n < count and definition.products else None for n, each in enumerate(output[:count])]
    ctx.save_for_backward(*inputs[1], *kept, output[count] if definition.quantize else None)


def backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[None, list[Tensor | None]]:
    definition: Definition = ctx.definition
    count, needed = len(definition.values), ctx.needs_input_grad[1]
    *saved, scales = ctx.saved_tensors
    call, results = Call(definition, saved[:-count]), saved[-count:]
    incoming = {n: grad for n, grad in enumerate(grads[:count]) if grad is not None and grad.is_floating_point()}
    if not incoming:
        return None, [None] * len(needed)
    if definition.quantize and 0 in incoming:  # codes are value / scale, with the scale held constant
        each_scale = scales.float().repeat_interleave(call.group, -1)[..., : call.shape[-1]]
        incoming[0] = incoming[0].float() / each_scale

    operands, first = call.operands, len(needed) - len(definition.operands)
    wanted = {
        name: FORMAT_OF[tensor.dtype] if tuple(tensor.shape) == call.shape else None
        for (name, tensor), is_needed in zip(operands.items(), needed[first:], strict=True)
        if is_needed
    }
    if any(needed[:first]):
        wanted |= dict.fromkeys(definition.products, _multiplied_in(call))
    partials = _partials(call, incoming, results, wanted)
    gradients = [_summed(partials[name], tensor) if name in wanted else None for name, tensor in operands.items()]
    return None, [*(_matrix_gradients(call, partials, *needed[:first]) if first else ()), *gradients]


def _multiplied_in(call: Call) -> Format:
    fmt = FORMAT_OF[call.tensors[0].dtype]
    return fmt if fmt.bits >= 16 else BF16


def _partials(
    call: Call, incoming: Mapping[int, Tensor], results: Sequence[Tensor | None], wanted: Mapping[str, Format | None]
) -> dict[str, Tensor]:
    """Each element's share of the gradient of each name. A format of None means that it will be summed."""
    definition, arithmetic = call.definition, call.definition.arithmetic
    tensors = call.operands
    weights = {n: _input(f"gradient {n}", grad, tensors, arithmetic) for n, grad in incoming.items()}
    values = [_chain(definition, weights, name) for name in wanted]
    stand_ins = {
        value: _input(f"result {n}", result, tensors, arithmetic)
        for n, (value, result) in enumerate(zip(definition.values, results, strict=True))
        if result is not None and result.is_floating_point() and result.element_size() > 1
    }
    shortened = rebuild(values, lambda original, current: stand_ins.get(original, current))
    if not _names(shortened) & set(definition.products):
        values = list(shortened)

    # A sum reads the same values as another gradient where it can, as that of a bias does.
    stored = {value: fmt for value, fmt in zip(values, wanted.values(), strict=True) if fmt and fmt.bits >= 16}
    wide = F64 if arithmetic is F64 else F32
    outputs = [(value, fmt or stored.get(value, wide)) for value, fmt in zip(values, wanted.values(), strict=True)]
    ready = {(weights[n], fmt): grad for n, grad in incoming.items() for fmt in (FORMAT_OF[grad.dtype],)}
    missing = [output for output in dict.fromkeys(outputs) if output not in ready]
    if missing:
        ready |= zip(missing, _compute(call, missing, tensors), strict=True)
    return {name: ready[output] for name, output in zip(wanted, outputs, strict=True)}


def _input(name: str, tensor: Tensor, tensors: dict[str, Tensor], arithmetic: Format) -> Node:
    while name in tensors:  # in a second derivative
        name += "'"
    tensors[name] = tensor
    return leaf(Op.INPUT, name, arithmetic)


def _chain(definition: Definition, weights: Mapping[int, Node], name: str) -> Node:
    variable = leaf(Op.SCALAR if name in definition.scalars else Op.INPUT, name, definition.arithmetic)
    slopes = [(weight, derivative(definition.values[n], variable)) for n, weight in weights.items()]
    slopes = [(weight, slope) for weight, slope in slopes if not is_const(slope, 0)] or slopes
    return reduce(Node.__add__, (weight if is_const(slope, 1) else weight * slope for weight, slope in slopes))


def _names(values: Sequence[Node]) -> set[str]:
    return {each.attr for each in walk(values) if each.op in (Op.INPUT, Op.SCALAR)}


def _compute(call: Call, outputs: Sequence[tuple[Node, Format]], tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The product is multiplied again where the derivative needs it, since the forward pass never stored it."""
    forward = call.definition
    values, formats = zip(*outputs, strict=True)
    used = _names(values)
    multiplies = bool(used & set(forward.products))
    definition = Definition(
        f"the gradient of {forward.text}",
        values,
        tuple(fmt.name for fmt in formats),
        tuple(name for name in tensors if name in used and name not in forward.scalars),
        tuple(name for name in forward.scalars if name in used),
        precision=forward.precision,
    )
    operands = [tensors[name] for name in definition.operands]
    if not multiplies:
        return torch.ops.wavesmith.elementwise(definition.serialised, operands)
    definition = replace(definition, products=forward.products, interleaved=forward.interleaved)
    return torch.ops.wavesmith.linear(definition.serialised, [*call.tensors[:2], *operands])


def _summed(partial: Tensor, operand: Tensor) -> Tensor:
    added = partial.dim() - operand.dim()
    spread = [n for n in range(partial.dim()) if n < added or (operand.shape[n - added] == 1 and partial.shape[n] != 1)]
    if spread:
        partial = partial.sum(spread, dtype=torch.promote_types(partial.dtype, torch.float32))
    return partial.reshape(operand.shape).to(operand.device, operand.dtype)


def _matrix_gradients(call: Call, partials: Mapping[str, Tensor], of_a: bool, of_w: bool) -> list[Tensor | None]:
    if not (of_a or of_w):
        return [None, None]
    definition, (a, w), dtype = call.definition, call.tensors[:2], DTYPES[_multiplied_in(call)]
    parts = [partials[name] for name in definition.products]
    product = parts[0] if len(parts) == 1 else torch.stack(parts, -1 if definition.interleaved else -2)
    rows = a.shape[:-1].numel()
    product = product.reshape(rows, w.shape[0])
    return [
        (product @ w.to(dtype)).reshape(a.shape).to(a.dtype) if of_a else None,
        (product.T @ a.reshape(rows, w.shape[1]).to(dtype)).to(w.dtype) if of_w else None,
    ]
