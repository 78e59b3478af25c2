"""What the PTX computes: packs against ml_dtypes, and primitives against NumPy."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ptx.kernels import kernel

from wavesmith.compiler.ptx import compile_ptx
from wavesmith.formats import BF16, E2M1, F16, F32, F64, FORMATS, I32
from wavesmith.language.graph import Op, compare, node, select
from wavesmith.language.program import Output, make_program
from wavesmith.targets import SM_80, SM_90

STORED = [fmt for fmt in FORMATS.values() if fmt is not E2M1]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same(got, want):
    """Equal bits, but for which NaN."""
    assert got.dtype == want.dtype
    assert_array_equal(got.astype("f8"), want.astype("f8"))
    assert_array_equal(*(np.signbit(each.astype("f8"))[want == want] for each in (got, want)))


def samples(fmt, count=3001):
    """Every code of a byte; otherwise random bits, ordinary numbers and the special values."""
    if fmt.bits == 8:
        return np.resize(np.arange(256, dtype=np.uint8), count).view(fmt.dtype)
    random = np.random.default_rng(fmt.bits)
    special = [0, -0.0, 1, -1, fmt.max, fmt.min, *([np.inf, -np.inf, np.nan, fmt.decode(1)] if fmt.is_float else [])]
    bits = np.frombuffer(random.bytes(count * fmt.bits // 8), fmt.dtype)
    return np.concatenate([np.array(special).astype(fmt.dtype), random.normal(0, 99, count).astype(fmt.dtype), bits])


def ties(fmt):
    """Points halfway between neighbours of a narrow format, in f64."""
    codes = np.arange(2**fmt.bits, step=1 if fmt.bits == 8 else 37).astype(fmt.unsigned)
    return codes.view(fmt.dtype).astype("f8") / 2 + (codes + 1).view(fmt.dtype).astype("f8") / 2


def packed(exact, fmt):
    """The pack's rule. ml_dtypes goes through f32, so f64 is first rounded here to the format's own step."""
    if not fmt.is_float:
        return np.clip(np.nan_to_num(np.rint(exact)), fmt.min, fmt.max).astype(fmt.dtype)
    if fmt.bits < 32:
        step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, 1 - fmt.bias) - fmt.mantissa_bits)
        rounded = np.rint(exact / step) * step
        exact = np.where(np.isfinite(exact), np.clip(rounded, fmt.min, fmt.max), np.nan) if fmt.is_fp8 else rounded
    return exact.astype(fmt.dtype)


@pytest.mark.parametrize("target", [SM_80, SM_90], ids=str)
@pytest.mark.parametrize("compute", [F32, F16, F64, I32], ids=str)
def test_packs_are_bit_exact(execute, target, compute):
    halfway = np.concatenate([ties(fmt) for fmt in STORED if fmt.bits < 32]).astype(compute.dtype)
    neighbours = [(halfway.view(compute.unsigned) + step - 1).view(compute.dtype) for step in range(3)]
    x = np.concatenate([samples(compute, 500), *neighbours])
    for fmt in STORED:
        (got,) = execute(kernel("x", target, compute=compute, out=fmt), {"x": x})
        assert_same(got, packed(x.astype("f8"), fmt))


@pytest.mark.parametrize("target", [SM_80, SM_90], ids=str)
@pytest.mark.parametrize("compute", [F32, F16, F64, I32], ids=str)
def test_inputs_and_scalars_arrive_in_every_format(execute, target, compute):
    for fmt in (fmt for fmt in STORED if compute.is_float or not fmt.is_float):
        x = samples(fmt)
        compiled = kernel("x, s", target, compute=compute, scalars="s", formats={"x": fmt, "s": fmt})
        got, scalar = execute(compiled, {"x": x, "s": x[201, ...]})
        assert_same(got, packed(x.astype("f8"), compute))
        assert_same(scalar, np.full_like(got, got[201]))


@pytest.mark.parametrize("count", [0, 1, 3, 8191, 8192, 8193])
@pytest.mark.parametrize("out", ["e4m3fn,f64", "u8", "f16,i8"])
def test_every_length_is_covered(execute, count, out):
    x = (np.arange(count) % 13).astype(np.uint8)
    for got in execute(kernel("x + 1, x + 1", formats={"x": "u8"}, out=out), {"x": x}):
        assert_array_equal(got.astype("f8"), x + 1)


@pytest.mark.parametrize(("ends", "want"), [("upper", [127, -44]), ("lower", [44, -128]), ("none", [44, -44])])
def test_integer_saturation_at_chosen_ends(execute, ends, want):
    (got,) = execute(kernel("x", out="i8", saturate=ends), {"x": np.float32([300, -300])})
    assert got.tolist() == want


PRIMITIVES = {
    "add": (lambda x, y: x + y, np.add),
    "mul": (lambda x, y: abs(x) * -y, lambda x, y: abs(x) * -y),
    "minimum": (lambda x, y: abs(node(Op.MINIMUM, x, y)), lambda x, y: abs(np.minimum(x, y))),
    "maximum": (lambda x, y: abs(node(Op.MAXIMUM, x, y)), lambda x, y: abs(np.maximum(x, y))),
    **{
        name: (lambda x, y, name=name: select(compare(name, x, y), x, 7), lambda x, y, f=f: np.where(f(x, y), x, 7))
        for name, f in {"lt": np.less, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal}.items()
    },
}
FLOAT_PRIMITIVES = {
    "copysign": (lambda x, y: node(Op.COPYSIGN, x, node(Op.MAX, y, -1)), lambda x, y: np.copysign(x, np.fmax(y, -1))),
    "round": (lambda x, y: node(Op.ROUND, x), lambda x, y: np.rint(x)),
    "clamp01": (lambda x, y: abs(node(Op.CLAMP01, x)), lambda x, y: abs(np.clip(np.nan_to_num(x), 0, 1))),
    "med3": (lambda x, y: node(Op.MED3, 9, node(Op.MAX, x, -99), -3), lambda x, y: np.clip(np.fmax(x, -99), -3, 9)),
}
WIDE_PRIMITIVES = {
    "mantissa": (lambda x, y: node(Op.MANTISSA, x), lambda x, y: np.frexp(x)[0]),
    "ldexp": (
        lambda x, y: node(Op.LDEXP, x, node(Op.EXPONENT, y, fmt=I32) * 2),
        lambda x, y: np.ldexp(x, np.frexp(y)[1] * 2),
    ),
}


def run_primitive(execute, fmt, build, x, y):
    program = make_program("x + y", SM_90, compute=fmt)
    program = replace(program, outputs=(Output(build(*program.inputs), fmt),))
    return execute(compile_ptx(program, SM_90), {"x": x, "y": y})[0]


@pytest.mark.parametrize("fmt", [F32, F16, F64, I32], ids=str)
def test_exact_primitives_match_numpy(execute, fmt):
    x = samples(fmt, 1500)
    x = np.where(x == x, x, np.nan).astype(fmt.dtype)  # quiet NaNs only
    x, y = np.concatenate([x, x, x]), np.concatenate([x, x[::-1], np.roll(x, 1)])
    rows = PRIMITIVES | (FLOAT_PRIMITIVES if fmt.is_float else {}) | (WIDE_PRIMITIVES if fmt in (F32, F64) else {})
    for build, reference in rows.values():
        assert_same(run_primitive(execute, fmt, build, x, y), reference(x, y))


def test_log2_keeps_one_ulp_near_one(execute):
    x = np.concatenate([np.linspace(0.25, 4, 20001), 1 + np.arange(-99, 99) * 2.0**-24, np.logspace(-37, 38)])
    x = x.astype(np.float32)
    got, want = run_primitive(execute, F32, lambda x, y: node(Op.LOG2, x), x, x), np.log2(x.astype("f8"))
    assert np.all(np.abs(got - want) <= np.spacing(np.abs(want).astype(np.float32)))
    special = np.float32([0, -1, math.inf, math.nan])
    assert_same(run_primitive(execute, F32, lambda x, y: node(Op.LOG2, x), special, special), np.log2(special))


@pytest.mark.parametrize("fmt", [BF16, *(fmt for fmt in STORED if fmt.is_fp8)], ids=str)
def test_stochastic_rounding_is_unbiased_and_repeats(execute, fmt):
    compiled, step = kernel("x", out=fmt, rounding="stochastic"), 2.0**-fmt.mantissa_bits
    values = {"x": np.full(65536, 2 - 0.75 * step, np.float32)}  # rounding up carries into the exponent
    first, again, other = (execute(compiled, values, seed)[0].astype("f8") for seed in (7, 7, 8))
    assert set(first) == {2 - step, 2}
    assert abs(first.mean() - values["x"][0]) < 0.007 * step
    assert_array_equal(first, again)
    for independent in (other, np.roll(first, 1), np.roll(other, 1), np.roll(first, 1024)):
        assert abs(np.corrcoef(first, independent)[0, 1]) < 0.02
    assert_array_equal(execute(compiled, {"x": values["x"][:999]}, 7)[0].astype("f8"), first[:999])
