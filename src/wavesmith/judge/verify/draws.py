"""Values of one format that are worth trying, whatever the program. Call with NumPy's warnings off."""

import math
from collections.abc import Sequence

import numpy as np

from wavesmith.formats import Format
from wavesmith.judge.verify.rounding import spacing

# Where formulas for activations overflow, cancel or change branch.
LANDMARKS = (0, 0.5, 1, 2, 3, 6, 10.5, 12, 12.96, 17, 50, 87.3365, 88.7228, 89, 104, 126, 128, 32768, 1e13, 2e38, 1e-8)

Shape = int | tuple[int, ...]


def cast(numbers: object, fmt: Format) -> np.ndarray:
    wide = np.asarray(numbers, np.float64)
    if not fmt.is_float:
        wide = np.clip(np.rint(np.nan_to_num(wide)), fmt.min, fmt.max)
    return wide.astype(fmt.dtype)


def extremes(fmt: Format) -> np.ndarray:
    """±0, the ends of the subnormals and of the normals, ±inf, and NaNs, signalling ones among them."""
    sign, normal = 1 << (fmt.bits - 1), 1 << fmt.mantissa_bits
    top = fmt.encode(fmt.max)
    codes = [0, 1, normal - 1, normal, fmt.encode(1), top, top + 1, top + 2, top + 1 + normal // 2, sign - 1]
    return np.array([code % sign | half for code in codes for half in (0, sign)], fmt.unsigned).view(fmt.dtype)


def with_neighbours(numbers: object, fmt: Format) -> np.ndarray:
    """Each with either sign, and the next value on both sides."""
    wide = np.asarray(numbers, np.float64)
    codes = cast(np.concatenate([wide, -wide]), fmt).view(fmt.unsigned)
    codes = np.sort(np.concatenate([codes, codes + 1, codes - 1]))  # np.unique hashes integers, which is slower
    return np.concatenate([codes[:1], codes[1:][codes[1:] != codes[:-1]]]).view(fmt.dtype)


def ties(fmt: Format, count: int, rng: np.random.Generator) -> np.ndarray:
    """Magnitudes midway between two values of `fmt`: all those of a tiny format, and the last before overflow."""
    if not fmt.is_float:
        return np.array([*np.arange(0.5, 260 if fmt.bits == 8 else 8), 511, 32767.5, 65536, 2**23 - 0.5, 2**24, 2**31])
    top, normal = fmt.encode(fmt.max), 1 << fmt.mantissa_bits
    if fmt.bits <= 8:
        codes = np.arange(top + 1)
    else:
        edges = [0, 1, 2, normal - 1, normal, 2 * normal - 1, fmt.encode(2) - 1, top - 1, top]
        whole_numbers = rng.integers(fmt.encode(256), min(top, fmt.encode(2**31)), 64)  # ties for an i32 input
        codes = np.concatenate([edges, whole_numbers, rng.integers(0, top, count)])
    below = codes.astype(fmt.unsigned).view(fmt.dtype).astype(np.float64)
    return below + spacing(below, fmt) / 2


def exponents(fmt: Format) -> range:
    """Of the powers of two that the format holds."""
    return range(1 - fmt.bias - fmt.mantissa_bits if fmt.is_float else 0, math.frexp(fmt.max)[1])


def every_exponent(fmt: Format, repeats: int, rng: np.random.Generator) -> np.ndarray:
    powers = 2.0 ** np.array(exponents(fmt))
    repeats = repeats if fmt.bits < 64 else 1
    magnitudes = np.concatenate([powers, np.repeat(powers, repeats) * rng.uniform(1, 2, repeats * len(powers))])
    return cast(np.concatenate([magnitudes, -magnitudes]), fmt)


def ladder(fmt: Format, rungs: int) -> np.ndarray:
    """About `rungs` rising magnitudes from the least to the greatest, in float64. They lie closest near 1."""
    known = exponents(fmt)
    places = np.sinh(np.linspace(np.arcsinh(known.start / 4), np.arcsinh(known.stop / 4), rungs)) * 4
    return np.unique(cast(np.minimum(2.0**places, fmt.max), fmt).astype(np.float64))


def ordinary(fmt: Format, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    scales = (0.1, 1, 1, 3, 3, 10, 60) if fmt.is_float else (3, 30, 100, 3000)
    return cast(np.clip(rng.standard_normal(shape) * rng.choice(scales, shape), -fmt.max, fmt.max), fmt)


def random_bits(fmt: Format, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 2**fmt.bits, shape, fmt.unsigned).view(fmt.dtype)


def mixed(fmt: Format, shape: Shape, rng: np.random.Generator, constants: Sequence[float] = ()) -> np.ndarray:
    """Two in five ordinary, two of any size, and one special. Between inputs, these kinds meet in every way."""
    special = np.concatenate([extremes(fmt), cast([0, 1, -1] * 8, fmt), with_neighbours(constants[:32], fmt)])
    sizes = ladder(fmt, 256)
    any_size = cast(rng.choice(np.concatenate([sizes, -sizes]), 2048) * rng.uniform(0.5, 1, 2048), fmt)
    return rng.choice(np.concatenate([ordinary(fmt, 2048, rng), any_size, rng.choice(special, 1024)]), shape)
