"""Gradients and tangents: the derived operators on their tensors. A pack passes them unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavesmith.formats import BF16, F16, F32, Format
from wavesmith.language.graph import Node
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, Extent, Shape
from wavesmith.torch.blocks import LONGEST_ROW, in_blocks, linear_gradients
from wavesmith.torch.call import FORMAT_OF, Call
from wavesmith.torch.definition import Definition
from wavesmith.torch.derived import Request, derive, derive_forwards
from wavesmith.torch.expert_products import expert_sums
from wavesmith.torch.experts import masked
from wavesmith.torch.factor_gradients import factor_gradients, product_tangents
from wavesmith.torch.narrow import checked_cast, rounded
from wavesmith.torch.rewriting import extents_of, fresh_name, with_product_of

_SHAPE = "the shape"


class Kept(NamedTuple):
    """What a forward pass left, beside its own tensors."""

    results: Sequence[Tensor | None]  # those that may stand in for what they were made of
    scales: Tensor | None
    statistics: Mapping[Node, Tensor]  # of rows. They are constants, so they serve no second derivative


def gradients(
    call: Call, kept: Kept, needed: Sequence[bool], grads: Sequence[Tensor | None], run: Any, is_last: bool
) -> list[Tensor | None]:
    """`run` calls an operator. `is_last` promises that these gradients will not be differentiated."""
    definition, extents = call.definition, extents_of(call.definition)
    given = enumerate(grads[: len(extents)])
    incoming = {n: _wide(grad) for n, grad in given if grad is not None and grad.is_floating_point()}
    if not incoming:
        return [None] * len(needed)
    is_pointwise = definition.program.is_pointwise
    shape = next(iter(incoming.values())).shape if is_pointwise else call.shape
    formats = tuple((n, FORMAT_OF[grad.dtype]) for n, grad in incoming.items())
    if kept.scales is not None and 0 in incoming:  # codes are value / scale, with the scale held constant
        incoming[0] = incoming[0] / _each_scale(call, kept.scales)

    operands, first = call.operands, len(needed) - len(definition.operands)
    flat = () if is_pointwise or definition.grouped else tuple(n for n in definition.inputs if _is_flat(call, n))
    wanted = {
        name: FORMAT_OF[each.dtype] if (each.shape == shape or name in flat) and each.element_size() > 1 else None
        for (name, each), is_needed in zip(operands.items(), needed[first:], strict=True)
        if is_needed
    }
    if any(needed[:first]):
        is_scaled = call.tensors[0].dtype is torch.float16 and any(fmt is not F16 for _, fmt in formats)
        wanted |= dict.fromkeys(definition.products, F32 if is_scaled else _multiplied_in(call))
    stand_ins = {n: y for n, y in enumerate(kept.results) if y is not None and can_stand_in(y)}
    statistics = kept.statistics if is_last else {}
    request = Request(formats, tuple(wanted.items()), tuple(stand_ins), tuple(statistics), flat)

    tensors = dict(operands)
    tensors |= {
        fresh_name("gradient", n, definition): _with_axes(each, extents[n], shape) for n, each in incoming.items()
    }
    tensors |= {fresh_name("result", n, definition): result for n, result in stand_ins.items()}
    tensors |= {fresh_name("reduction", n, definition): each[..., None] for n, each in enumerate(statistics.values())}
    partials: dict[str, Tensor] = {}
    matrices = _in_blocks(call, request, tensors, needed[:first], partials, run) if is_last else None
    if rest := tuple(each for each in request.wanted if each[0] not in partials):
        gradient, places = derive(definition, request._replace(wanted=rest))
        available = [tensors[fresh_name("gradient", n, definition)] for n in incoming]
        if gradient:
            made = zip(_evaluate(gradient, call, tensors, run, is_last), extents_of(gradient), strict=True)
            available += [
                each if each.dim() == 1 and own == COLUMN else _with_axes(each, own, shape) for each, own in made
            ]
        partials |= {name: available[place] for (name, _), place in zip(rest, places, strict=True)}
    summed = [
        _summed(call, partials[name], tensor, run) if name in wanted else None for name, tensor in operands.items()
    ]
    return [*(matrices or (factor_gradients(call, partials, needed[:first], run) if first else ())), *summed]


def _in_blocks(
    call: Call,
    request: Request,
    tensors: Mapping[str, Tensor],
    needed: Sequence[bool],
    partials: dict[str, Tensor],
    run: Any,
) -> list[Tensor | None] | None:
    """The gradients of a and w, if they can be had a block at a time. `partials` gains those that come with them."""
    definition = call.definition
    if len(definition.products) != 1 or set(extents_of(definition)) != {ROW} or not any(needed):
        return None
    (a, w), (product,) = call.tensors[:2], definition.products
    if w.dim() > 2:
        return None
    if a.dtype is not w.dtype or a.element_size() < 2 or 0 in call.shape or w.shape[0] > LONGEST_ROW:
        return None
    formats = dict(request.wanted)
    names = [product, *(name for name in request.flat if name in formats)]
    gradient, places = derive(definition, request._replace(wanted=tuple((name, formats[name]) for name in names)))
    found = gradient and in_blocks(_of_product(gradient, definition))
    if not (gradient and found):
        return None
    before, block = found
    given = [a, w, *(tensors[name] for name in gradient.inputs)]
    scalars = [tensors[name] for name in gradient.scalars]
    known = run(torch.ops.wavesmith.linear.default, before.serialised, [*given, *scalars]) if before else []
    of_a, of_w, *others = linear_gradients(
        block.serialised, [*given, *(e[..., None] for e in known), *scalars], *needed
    )
    results = [of_a, *others]  # the first only holds the product's place
    partials |= {name: results[place - len(request.incoming)] for name, place in zip(names, places, strict=True)}
    return [each if is_needed else None for each, is_needed in zip((of_a, of_w), needed, strict=True)]


@lru_cache(maxsize=256)
def _of_product(gradient: Definition, forward: Definition) -> Definition:
    """A linear, even if it does not read the product."""
    return with_product_of(forward, gradient)


def tangents(call: Call, scales: Tensor | None, given: Sequence[Tensor | None], run: Any) -> list[Tensor | None]:
    """Forward mode: from the tangents of the call's tensors to those of its results."""
    definition, first = call.definition, len(given) - len(call.definition.operands)
    moving = {name: each for name, each in zip(call.operands, given[first:], strict=True) if each is not None}
    if first:
        moving |= product_tangents(call, given[:first], run)
    tangent = derive_forwards(definition, tuple(moving))
    tensors = call.operands | {fresh_name("tangent", n, definition): each for n, each in enumerate(moving.values())}
    pairs = list(zip(_evaluate(tangent, call, tensors, run), extents_of(definition), call.results, strict=False))
    found = [each.to(call.device).expand(call.shape if own == ELEMENT else shape) for each, own, (shape, _) in pairs]
    if scales is not None:
        found[0] = found[0] / _each_scale(call, scales)
    typed = zip(found, (dtype for _, dtype in call.results), strict=False)
    results = [rounded(each.contiguous(), dtype) if has_gradient(dtype) else None for each, dtype in typed]
    return [*results, *[None] * (len(call.results) - len(results))]


def has_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype in FORMAT_OF


def can_stand_in(result: Tensor) -> bool:
    return result.is_floating_point() and result.element_size() > 1


def _is_flat(call: Call, name: str) -> bool:
    """Whether an input is one row, which all others share. Its gradient is then summed as it is made."""
    definition, own = call.definition, call.given[name]
    is_row = own[-1:] == call.shape[-1:] and len(own) in (1, 2) and own[:-1] in ((), (1,))
    is_shared = name in definition.cols or (len(own) == 1 and len(call.shape) > 1)
    return is_row and is_shared and name not in (*definition.rows, *definition.tables)


def _with_axes(vector: Tensor, extent: Extent, shape: Shape) -> Tensor:
    """So that it broadcasts to `shape`."""
    vector = vector[..., None] if extent.columns == ALL else vector
    return vector[..., None, :] if extent.rows == ALL and len(shape) > 1 else vector


def _evaluate(
    derived: Definition, call: Call, tensors: Mapping[str, Tensor], run: Any, is_last: bool = False
) -> list[Tensor]:
    if call.definition.grouped:  # only a linear knows of experts, and of the rows that have none
        is_alike = derived.program.is_pointwise and all(tensors[name].dim() < 3 for name in derived.inputs)
        derived = derived if is_alike and is_last else _of_product(derived, call.definition)
    operator = torch.ops.wavesmith.linear if derived.products else torch.ops.wavesmith.elementwise
    matrices = call.tensors[: len(derived.factors)]
    # A sum counts every element, even where nothing that is read has them all.
    inputs = [tensors[name] for name in derived.inputs if name not in derived.tables]
    if derived.extents and not matrices and not any(each.shape == call.shape for each in inputs):
        nothing = torch.empty((), dtype=torch.float32, device=call.device)
        derived, tensors = _with_shape(derived), {**tensors, _SHAPE: nothing.expand(call.shape)}
    return run(operator.default, derived.serialised, [*matrices, *(tensors[name] for name in derived.operands)])


@lru_cache(maxsize=1024)
def _with_shape(derived: Definition) -> Definition:
    return derived if _SHAPE in derived.inputs else replace(derived, inputs=(*derived.inputs, _SHAPE))


def _wide(gradient: Tensor) -> Tensor:
    return checked_cast(gradient, torch.float32) if gradient.element_size() == 1 else gradient


def _each_scale(call: Call, scales: Tensor) -> Tensor:
    return call.spread(masked(scales.float(), call.factors.ends if call.definition.grouped else None, 1))


def _multiplied_in(call: Call) -> Format:
    if call.definition.scaled:
        return F32
    fmt = FORMAT_OF[call.tensors[0].dtype]
    return fmt if fmt.bits >= 16 else BF16


def _summed(call: Call, partial: Tensor, operand: Tensor, run: Any) -> Tensor:
    ends = call.factors.ends if call.definition.grouped else None
    if ends is not None and partial.dim() == 2:
        partial = expert_sums(partial, None, ends, run) if operand.dim() == 3 else masked(partial, ends)
    if (partial.shape, partial.dtype, partial.device) == (operand.shape, operand.dtype, operand.device):
        return partial
    added = partial.dim() - operand.dim()
    spread = [n for n, size in enumerate(partial.shape) if size != 1 and (n < added or operand.shape[n - added] == 1)]
    if spread:
        partial = partial.sum(spread, dtype=torch.promote_types(partial.dtype, torch.float32))
    return rounded(partial.reshape(operand.shape), operand.dtype).to(operand.device)
