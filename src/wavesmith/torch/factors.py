"""The tensors that a linear takes ahead of its operands."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from wavesmith.language.product import Product


class Factors(NamedTuple):
    """K is the last axis of each, whatever its strides: a transposed operand arrives as a view."""

    a: Tensor  # [..., M, K]
    w: Tensor  # [N, K], with an axis of experts or any of batches ahead
    up: Tensor | None = None  # where a gate has two weights. w is then the gate's, and has the same shape and type
    a_scales: Tensor | None = None
    w_scales: Tensor | None = None
    up_scales: Tensor | None = None
    ends: Tensor | None = None

    @property
    def matrices(self) -> list[tuple[Tensor, Tensor | None]]:
        """a, and then each weight, with its scales."""
        pairs = (self.a, self.a_scales), (self.w, self.w_scales), (self.up, self.up_scales)
        return [(codes, scales) for codes, scales in pairs if codes is not None]


class Multiplying(Protocol):
    """An operation, or its definition."""

    @property
    def product(self) -> Product | None: ...

    @property
    def grouped(self) -> bool: ...


def factor_names(operation: Multiplying) -> tuple[str, ...]:
    """The fields of `Factors` that it has, which come first among its tensors."""
    product = operation.product
    if not product:
        return ()
    matrices = ("a", "w", *["up"] * product.apart)
    return (*matrices, *[f"{name}_scales" for name in matrices] * product.is_scaled, *["ends"] * operation.grouped)


def factors_of(operation: Multiplying, tensors: Sequence[Tensor]) -> Factors:
    return Factors(**dict(zip(factor_names(operation), tensors, strict=False)))


def is_per_expert(operation: Multiplying, shape: Sequence[int]) -> bool:
    """The result of a grouped product has two axes, so an operand with three is [E, 1, N], or broadcasts to that."""
    return operation.grouped and len(shape) == 3
