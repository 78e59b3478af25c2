"""A grouped linear's expression as operators that know nothing of experts.

Each row is given its expert's column vectors. A column sum is taken between operators, and is then one more of those.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from wavesmith.language.axes import by_role, dependents, find_extents, is_column_sum
from wavesmith.language.graph import Node, Op, compare, leaf, select, walk
from wavesmith.language.shapes import ALL, ELEMENT, Extent
from wavesmith.torch.call import Call
from wavesmith.torch.definition import Definition
from wavesmith.torch.experts import for_each_row, has_expert
from wavesmith.torch.factors import is_per_expert
from wavesmith.torch.rewriting import after_products, extents_of, fresh_name, substituted

Run: TypeAlias = Callable[[str, Sequence[Tensor]], list[Tensor]]
Sum: TypeAlias = Callable[[Tensor, None, Tensor], Tensor]

_SHAPE, _HAS_EXPERT = "the whole shape", "has an expert"


class _Stages(NamedTuple):
    terms: list[tuple[Definition, list[str]]]  # of column sums, innermost first, with the names that the sums get
    of_rows: Definition | None
    of_experts: Definition | None  # on [E, 1, N]


def ungrouped(call: Call, products: Sequence[Tensor], run: Run, sum_columns: Sum) -> list[Tensor]:
    """The call's results, from its bare products."""
    (rows, columns), ends, results = call.shape, call.factors.ends, call.allocate()
    assert ends is not None
    if not len(ends):
        return [_cleared(each, None) for each in results]
    named = call.named
    stages = _stages(named, tuple(name for name, own in call.given.items() if is_per_expert(named, own)))
    is_computed = has_expert(ends, rows)
    tensors = {**call.operands, **dict(zip(named.products, products, strict=True)), _HAS_EXPERT: is_computed}

    def on_rows(stage: Definition) -> list[Tensor]:
        given = tensors | {_SHAPE: products[0]}
        operands = (given[name] for name in stage.operands)
        return run(stage.serialised, [for_each_row(t, ends, rows) if t.dim() == 3 else t for t in operands])

    for stage, names in stages.terms:
        for name, terms in zip(names, on_rows(stage), strict=True):
            tensors[name] = sum_columns(terms if terms.dim() == 2 else terms[:, None], None, ends)
    of_rows, of_experts = iter(on_rows(stages.of_rows) if stages.of_rows else ()), iter(())
    if stages.of_experts:
        tensors[_SHAPE] = products[0].new_zeros(()).expand(len(ends), 1, columns)
        of_experts = iter(run(stages.of_experts.serialised, [tensors[name] for name in stages.of_experts.operands]))
    found = []
    for result, tensor in zip(results, call.operation.results, strict=True):
        if tensor.extent.rows != ALL:
            found.append(_cleared(next(of_rows), is_computed))
        else:
            found.append(next(of_experts if tensor.is_vector else of_rows).view(result.shape))
    return found


def _cleared(result: Tensor, is_kept: Tensor | None) -> Tensor:
    stored = result.view(torch.uint8) if result.element_size() == 1 else result
    if is_kept is None:
        stored.zero_()
    else:
        stored.masked_fill_(~is_kept if result.dim() == 2 else ~is_kept[:, 0], 0)
    return result


@lru_cache(maxsize=256)
def _stages(linear: Definition, per_expert: tuple[str, ...]) -> _Stages:
    whole, values, terms = after_products(linear), linear.values, list[tuple[Definition, list[str]]]()
    rows, cols = [*linear.rows, _HAS_EXPERT], [name for name in linear.cols if name not in per_expert]

    def stage(outputs: Sequence[tuple[Node, Extent, str | None]], **changes: object) -> Definition:
        own, extents, out = zip(*outputs, strict=True)
        inputs = (_SHAPE, *(each.attr for each in walk(own) if each.op is Op.INPUT))
        made = replace(whole, values=own, out=out, inputs=inputs, extents=extents * (set(extents) != {ELEMENT}))
        roles = {"rows": tuple(filter(inputs.__contains__, rows)), "cols": tuple(filter(inputs.__contains__, cols))}
        return replace(made, **roles, **changes)  # type: ignore[arg-type]

    bare = {"quantize": None, "amax": False, "rounding": "nearest"}
    while sums := _innermost_sums(values):
        extents = find_extents(sums, by_role(rows, cols))
        shares = [(each.args[0], extents[each]._replace(rows=1), each.fmt.name) for each in sums]
        names = [fresh_name(f"level {len(terms)} sum", n, linear) for n in range(len(sums))]
        terms.append((stage(shares, **bare, magnified=True), names))
        rows += [name for name, each in zip(names, sums, strict=True) if extents[each].columns == ALL]
        leaves = {each: leaf(Op.INPUT, name, each.fmt) for name, each in zip(names, sums, strict=True)}
        values = substituted(values, leaves)
    if linear.amax:
        is_computed = compare("gt", leaf(Op.INPUT, _HAS_EXPERT, linear.arithmetic), 0)
        values = (select(is_computed, values[0], 0), *values[1:])
    outputs = list(zip(values, extents_of(linear), linear.out, strict=True))
    of_rows = [(value, own, out) for value, own, out in outputs if own.rows != ALL]
    of_experts = [(value, own._replace(rows=1), out) for value, own, out in outputs if own.rows == ALL]
    return _Stages(terms, stage(of_rows) if of_rows else None, stage(of_experts, **bare) if of_experts else None)


def _innermost_sums(values: Sequence[Node]) -> list[Node]:
    summing = dependents(values, is_column_sum)
    return [each for each in walk(values) if is_column_sum(each) and each.args[0] not in summing]
