"""Between a linear's factors and its bare products: gradients one way, and tangents the other.

`run` calls one of the library's operators under autograd.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from wavesmith.errors import Error
from wavesmith.formats import E2M1, F32, Format
from wavesmith.language.product import Factor
from wavesmith.language.shapes import Shape
from wavesmith.torch.call import Call
from wavesmith.torch.definition import Definition
from wavesmith.torch.expert_products import expert_sums, grouped_product
from wavesmith.torch.experts import masked
from wavesmith.torch.narrow import rounded, scaled_f16_product
from wavesmith.torch.rewriting import bare_products
from wavesmith.torch.scales import decoded, spread_scales, summed_like_scales

_MATRICES = ("a", "w", "up")


def factor_gradients(
    call: Call, partials: Mapping[str, Tensor], needed: Sequence[bool], run: Any
) -> list[Tensor | None]:
    """`partials` has the gradient of each product."""
    definition, factors = call.definition, call.factors
    wanted = {name for name, is_needed in zip(definition.factors, needed, strict=True) if is_needed}
    if not wanted:
        return [None] * len(needed)
    parts = [partials[name] for name in definition.products]
    if len(parts) > 1 and not definition.apart:
        parts = [torch.stack(parts, -1 if definition.interleaved else -2).flatten(-2)]
    a, *weights = _values(call, wanted)
    if factors.ends is not None and (a.dtype, parts[0].dtype) == (torch.float16, torch.float32):
        a, *parts = (masked(each, factors.ends) for each in (a, *parts))  # the product's scale reads every row

    found: dict[str, Tensor] = {}
    if wanted & {"a", "a_scales"}:
        shares = (_of_a(part, w, a.shape, factors.ends, run) for part, w in zip(parts, weights, strict=True))
        found["a"] = reduce(torch.add, shares)
    for name, part, w in zip(_MATRICES[1:], parts, weights, strict=False):
        if wanted & {name, f"{name}_scales"}:
            found[name] = _of_w(part, a, w.shape, factors.ends, run)
    if definition.scaled:
        found = _through_scales(call, found, wanted)
    pairs = zip(definition.factors, call.tensors, strict=False)
    return [rounded(found[name], tensor.dtype) if name in wanted else None for name, tensor in pairs]


def _of_a(part: Tensor, w: Tensor, shape: Shape, ends: Tensor | None, run: Any) -> Tensor:
    if ends is not None:
        return _multiplied(part, w, lambda left, right: grouped_product(left, right.mT, ends, run))
    part = _as_matrix(part) if w.dim() == 2 else part
    return _multiplied(*_folded(part, w, shape[:-2])).reshape(shape)


def _of_w(part: Tensor, a: Tensor, shape: Shape, ends: Tensor | None, run: Any) -> Tensor:
    if ends is not None:
        return _multiplied(part, a, partial(expert_sums, ends=ends, run=run))
    part = _as_matrix(part) if len(shape) == 2 else part
    a = _as_matrix(a) if len(shape) == 2 or a.dim() == 1 else a
    return _multiplied(*_folded(part.mT, a, shape[:-2])).reshape(shape)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])  # Size.numel would fix a symbolic size


def _folded(left: Tensor, right: Tensor, own: Shape) -> tuple[Tensor, Tensor]:
    """So that their product has only its `own` batches. The others join the axis that it sums, in f32."""
    count = left.dim() - 2
    own = (1,) * (count - len(own)) + tuple(own)
    summed = [n for n in range(count) if own[n] == 1 and left.shape[n] != 1]
    if not summed:
        return left, right
    kept, right = [n for n in range(count) if n not in summed], right[(None,) * (left.dim() - right.dim())]
    left, right = left.permute(*kept, count, *summed, count + 1), right.permute(*kept, *summed, count, count + 1)
    return left.flatten(len(kept) + 1), right.flatten(len(kept), -2)


def _multiplied(gradient: Tensor, matrix: Tensor, multiply: Callable[..., Tensor] = torch.matmul) -> Tensor:
    if matrix.dtype is torch.float16 and gradient.dtype is torch.float32:
        return scaled_f16_product(gradient, matrix, multiply)
    return multiply(gradient, matrix.to(gradient.dtype))


def _scaled_matrices(call: Call) -> list[tuple[str, Factor, Tensor, Tensor]]:
    product = call.operation.product
    assert product
    found = zip(_MATRICES, (*product.factors, product.w), call.factors.matrices, strict=False)
    return [(name, factor, codes, scales) for name, factor, (codes, scales) in found if scales is not None]


def _values(call: Call, moving: set[str]) -> list[Tensor]:
    """Of a and each weight. It refuses to move what has no derivative."""
    if not call.definition.scaled:
        return [codes for codes, _ in call.factors.matrices]
    values = []
    for name, factor, codes, scales in _scaled_matrices(call):
        assert factor.scaling
        if name in moving and factor.fmt is E2M1:
            raise Error(f"{name} holds fp4 codes, which have no gradient; detach it")
        if f"{name}_scales" in moving and factor.scaling.fmt is not F32:
            raise Error(f"{name}'s {factor.scaling.name!r} scales have no gradient; detach them, or use 'group' scales")
        values.append(decoded(factor, codes, call.depth) * spread_scales(factor, scales, codes, call.depth))
    return values


def _through_scales(call: Call, of_values: Mapping[str, Tensor], wanted: set[str]) -> dict[str, Tensor]:
    found, ends = {}, call.factors.ends
    for name, factor, codes, scales in _scaled_matrices(call):
        own_ends = ends if name == "a" else None
        if name in wanted:
            found[name] = masked(of_values[name] * spread_scales(factor, scales, codes, call.depth), own_ends)
        if f"{name}_scales" in wanted:
            terms = masked(of_values[name] * decoded(factor, codes, call.depth), own_ends)
            found[f"{name}_scales"] = summed_like_scales(factor, terms, scales)
    return found


def product_tangents(call: Call, given: Sequence[Tensor | None], run: Any) -> dict[str, Tensor]:
    """From those of the factors."""
    definition, ends = call.definition, call.factors.ends
    moving = {name: each for name, each in zip(definition.factors, given, strict=True) if each is not None}
    moving.pop("ends", None)
    if not moving:
        return {}
    a, *weights = _values(call, set(moving))
    if definition.scaled:
        moving = _of_scaled_values(call, moving)
    products = [[moving["a"], *weights]] if "a" in moving else []
    if moving.keys() - {"a"}:
        pairs = zip(_MATRICES[1:], weights, strict=False)
        products.append([a, *(moving[name] if name in moving else torch.zeros_like(w) for name, w in pairs)])
    bare = _of_values(definition, call.operation.accumulator)
    last = [] if ends is None else [ends]
    terms = [run(torch.ops.wavesmith.linear.default, bare, [*each, *last]) for each in products]
    return {name: reduce(torch.add, parts) for name, *parts in zip(definition.products, *terms, strict=True)}


def _of_scaled_values(call: Call, moving: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = {}
    for name, factor, codes, scales in _scaled_matrices(call):
        terms = [
            decoded(factor, left, call.depth) * spread_scales(factor, right, codes, call.depth)
            for left, right in ((moving.get(name), scales), (codes, moving.get(f"{name}_scales")))
            if left is not None and right is not None
        ]
        if terms:
            found[name] = reduce(torch.add, terms)
    return found


@lru_cache(maxsize=256)
def _of_values(linear: Definition, accumulator: Format) -> str:
    return replace(bare_products(linear, accumulator), scaled=None, dtype=None).serialised
