"""The tensors that a linear takes ahead of its operands."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from wavesmith.language.operation import Operation


class Factors(NamedTuple):
    """K is the last axis of each, whatever its strides: a transposed operand arrives as a view."""

    a: Tensor  # [..., M, K]
    w: Tensor  # [N, K], with an axis of experts or any of batches ahead
    up: Tensor | None = None  # where a gate has two weights. w is then the gate's, and has the same shape
    a_scales: Tensor | None = None
    w_scales: Tensor | None = None
    ends: Tensor | None = None


def factor_names(operation: Operation) -> tuple[str, ...]:
    """The fields of `Factors` that it has, which come first among its tensors."""
    product = operation.product
    if not product:
        return ()
    return (
        "a",
        "w",
        *["up"] * product.apart,
        *["a_scales", "w_scales"] * product.is_scaled,
        *["ends"] * operation.grouped,
    )


def factors_of(operation: Operation, tensors: Sequence[Tensor]) -> Factors:
    return Factors(**dict(zip(factor_names(operation), tensors, strict=False)))
