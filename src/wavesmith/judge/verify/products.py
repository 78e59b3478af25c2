"""The factors that a GEMM is tried on, and their product in float64.

A sample's product is exact in any order, so the only freedom that a result has is its epilogue's. Every scale differs
from its neighbours along both axes, and no two multiply to 1: one that is dropped or shifted changes the product.
"""

from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.arrays import as_format
from wavesmith.formats import E2M1, F32, Format
from wavesmith.judge.verify.crossings import constants_of
from wavesmith.judge.verify.draws import cast, mixed
from wavesmith.language.operation import Operation
from wavesmith.language.product import Factor

EXPERTS = 5
_FACTOR_RANGE = 2.0**60  # products of such factors stay normal, which some matrix units need
_FP4 = np.array([0.5, 1, 1.5, 2, 3, 4, 6])
_POWERS, _FRACTIONS = np.array([1, 2, 4]) / 8, np.array([3, 4, 5, 6, 7]) / 16  # the scales: E8M0, and others


def ordinary_factors(
    operation: Operation, m: int, n: int, k: int, rng: np.random.Generator, one_signed: bool = False
) -> list[Any]:
    """As `run` takes them. Their product is of order 1; with `one_signed` it is greater, and each row has one sign."""
    given: list[Any] = []
    sizes = 1 / 4, 2.0 ** -min(2 + k.bit_length() // 2, 9)
    for factor, fmt, shape, size in zip(
        _factors(operation), operation.dtypes, _shapes(operation, m, n, k), sizes, strict=True
    ):
        if fmt is E2M1:
            codes = rng.choice([0, *_FP4, *-_FP4], shape)
        else:
            most = 7 if fmt.is_float or factor.scaling else int(fmt.max)  # 7 has as many bits as the narrowest format
            codes = rng.integers(-most - (not fmt.is_float), most + 1, shape, np.int8)
        if one_signed:
            codes = np.abs(np.maximum(codes, -127)) * (1 if given else (-1) ** np.arange(m)[:, None])
        if fmt.is_float and not factor.scaling:
            codes = codes * np.float32(size)
        given.append(_stored(factor, as_format("a factor", codes, fmt), 4 * size, rng))
    return given + [group_ends(m)] * operation.grouped


def hard_factors(operation: Operation, m: int, n: int, k: int, rng: np.random.Generator) -> list[Any]:
    """Each product has one term: a value of any size, times a small one. Neither is 0, whose sign a sum may lose."""
    (a_fmt, w_fmt), (a_shape, w_shape) = operation.dtypes, _shapes(operation, m, n, k)
    a = _any_size(a_fmt, a_shape, rng, constants_of(operation.program))
    w = rng.choice([1, 1, -1, 2, -3, 0.5, 1.25, -7], w_shape)
    first, second = _factors(operation)
    size = 2.0 ** rng.integers(-12, 13) if first.scaling else 1
    given = [_stored(first, cast(a, a_fmt), size, rng), _stored(second, cast(w, w_fmt), 1, rng)]
    return given + [group_ends(m)] * operation.grouped


def group_ends(m: int) -> np.ndarray:
    """Empty groups, a single row, and a long group that starts at an odd row. Some rows belong to none."""
    return np.minimum([0, m // 20 * 2, m // 20 * 2, m // 20 * 2 + 1, max(m - m // 16, 1)], m).astype(np.int32)


def _factors(operation: Operation) -> tuple[Factor, Factor]:
    assert operation.product
    return operation.product.factors


def _shapes(operation: Operation, m: int, n: int, k: int) -> list[tuple[int, ...]]:
    return [(m, k), (*[EXPERTS] * operation.grouped, n * len(operation.products), k)]


def _any_size(fmt: Format, shape: tuple[int, ...], rng: np.random.Generator, constants: Any) -> np.ndarray:
    if fmt is E2M1:
        return rng.choice([*_FP4, *-_FP4], shape)
    values = np.nan_to_num(mixed(fmt, shape, rng, constants).astype(np.float64), nan=1)
    least = max(fmt.smallest_normal, 1 / _FACTOR_RANGE) if fmt.is_float else 1
    return np.copysign(np.clip(np.abs(values), least, min(fmt.max, _FACTOR_RANGE)), values)


def _stored(factor: Factor, codes: np.ndarray, size: float, rng: np.random.Generator) -> Any:
    """[..., rows, K] as a quantiser would return it, with scales somewhat below `size`, and as it is to lie."""

    def laid(array: np.ndarray) -> np.ndarray:
        return array.swapaxes(-1, -2).copy() if factor.transposed else array

    if not factor.scaling:
        return laid(codes)
    is_power = factor.scaling.label == "e8m0"
    choices = _POWERS if is_power else _FRACTIONS
    lengths = (*codes.shape[:-2], *factor.scales_shape(*codes.shape[-2:]))
    picks = sum(np.ix_(*(rng.integers(1, len(choices), length).cumsum() for length in lengths)))
    scales = (choices[picks % len(choices)] * size).astype(
        ml_dtypes.float8_e8m0fnu if is_power else factor.scaling.fmt.dtype
    )
    if factor.fmt is E2M1:
        nibbles = np.zeros((*codes.shape[:-1], codes.shape[-1] + codes.shape[-1] % 2), np.uint8)
        nibbles[..., : codes.shape[-1]] = codes.view(np.uint8)
        codes = nibbles[..., 0::2] + 16 * nibbles[..., 1::2]
    return laid(codes), laid(scales)


def products_of(operation: Operation, given: list[Any]) -> dict[str, np.ndarray]:
    """Each part, in the accumulator's format. That of a grouped product stops at the last end."""
    a, w = (_values(factor, each) for factor, each in zip(_factors(operation), given, strict=False))
    k = min(a.shape[-1], w.shape[-1])  # an odd number of fp4 codes is padded
    a, w = a[..., :k], w[..., :k].swapaxes(-1, -2)
    if operation.grouped:
        ends = given[2]
        blocks = [a[start:end] @ own for start, end, own in zip([0, *ends], ends, w, strict=False)]
        product = np.concatenate([np.zeros((0, w.shape[-1])), *blocks])
    else:
        product = a @ w
    count = len(operation.products)
    parts = [product[..., 0::2], product[..., 1::2]] if operation.interleaved else np.split(product, count, -1)
    return {
        name: part.astype(operation.accumulator.dtype) for name, part in zip(operation.products, parts, strict=True)
    }


def _values(factor: Factor, given: Any) -> np.ndarray:
    """[..., rows, K]"""
    arrays = [each.swapaxes(-1, -2) if factor.transposed else each for each in (given if factor.scaling else [given])]
    values = (unpacked_fp4(arrays[0]) if factor.fmt is E2M1 else arrays[0]).astype(np.float64)
    if not factor.scaling:
        return values
    (down, along), (rows, k) = factor.scaling.extent, values.shape[-2:]
    return values * arrays[1].astype(F32.dtype).repeat(down, -2).repeat(along, -1)[..., :rows, :k]


def unpacked_fp4(codes: np.ndarray) -> np.ndarray:
    """From two in each byte, the even one low."""
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1)
    return nibbles.reshape(*codes.shape[:-1], 2 * codes.shape[-1]).view(E2M1.dtype)
