"""Rounding, against exact rational arithmetic, mpmath and ml_dtypes."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from emulator.running import run
from numpy.testing import assert_array_equal
from references import every_value

from wavesmith.formats import BF16, E2M1, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, F64
from wavesmith.fragment import Register
from wavesmith.judge.emulator import floats
from wavesmith.judge.emulator.machine import Machine
from wavesmith.judge.emulator.program import Program
from wavesmith.judge.listing import assemble
from wavesmith.targets import GFX942

NARROW = (F16, BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E2M1)


def nearest(exact, fmt):
    if exact == 0:
        return 0.0
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent = max(exponent - (size < Fraction(2) ** exponent), 1 - fmt.bias)
    step = Fraction(2) ** (exponent - fmt.mantissa_bits)
    rounded = round(size / step) * step
    return (math.inf if rounded > fmt.max else float(rounded)) * (1 if exact > 0 else -1)


def hard_fmas(fmt, count=3000):
    """Products on or beside a rounding boundary of c, at every scale; cancellations; and random bits."""
    random, digits = np.random.default_rng(fmt.bits), fmt.mantissa_bits
    lowest = 1 - fmt.bias - digits
    scale = np.where(np.arange(count) % 3, random.integers(lowest, fmt.bias + 1, count), 1 - fmt.bias)
    c = np.ldexp(random.uniform(-2, 2, count), scale - random.integers(0, 3, count))
    half_step = np.maximum(scale - digits, lowest) - 1
    nudge = np.ldexp(1.0, -random.integers(digits // 2, digits + 1, count))
    a = np.ldexp(1 + nudge, half_step // 2)
    b = np.ldexp(1 + nudge * random.choice([-1, 1], count), half_step - half_step // 2) * random.choice([1, 3], count)
    x, y, z = random.integers(0, 2**fmt.bits, (3, count), fmt.unsigned).view(fmt.dtype)
    sparse = 1 + np.ldexp(1.0, -random.integers(1, digits + 1, (2, count)))  # their product is often itself a tie
    with np.errstate(all="ignore"):
        rows = [(a, b, c), (x, y, z), (x, y, -(x * y)), (*sparse, np.ldexp(c, -scale - random.integers(0, 900, count)))]
        table = np.concatenate([np.array(row, float) for row in rows], axis=1).astype(fmt.dtype)
    return table[:, np.isfinite(table).all(axis=0)]


@pytest.mark.parametrize("fmt", [F16, F32, F64])
def test_fma_rounds_once(fmt):
    operands = hard_fmas(fmt)
    if fmt is F64:
        words = [half for x in operands for half in x.copy().view(np.uint32).reshape(-1, 2).T]
        out = run("v_fma_f64 v[8:9], v[0:1], v[2:3], v[4:5]", "gfx942", *words)
        got = np.stack([out[8], out[9]], axis=1).view(np.float64)[:, 0]
    else:
        out = run(f"v_fma_{fmt} v9, v0, v1, v2", "gfx942", *(x.copy().view(fmt.unsigned) for x in operands))
        got = out[9].astype(fmt.unsigned).view(fmt.dtype)
    want = [nearest(Fraction(a) * Fraction(b) + Fraction(c), fmt) for a, b, c in operands.T.astype(float).tolist()]
    assert_array_equal(got, want)
    if fmt is F32:  # the cases are hard enough to tell
        with np.errstate(over="ignore"):
            assert ((operands[0].astype(float) * operands[1] + operands[2]).astype(np.float32) != got).any()


def test_f64_fma_of_special_values():
    a, b, c, want = np.array(
        [
            (1e300, 1e300, -np.inf, -np.inf),
            (1e300, 1e300, 1, np.inf),
            (np.inf, 0, 1, np.nan),
            (-0.0, 1, -0.0, -0.0),
            (0, 1e300, 1e-320, 1e-320),
            (-1e-300, 1e-300, 0, -0.0),
            (2, 3, -6, 0),
        ]
    ).T
    with np.errstate(all="ignore"):
        assert list(map(repr, floats.fma_f64(a, b, c))) == list(map(repr, want))


def boundaries(fmt):
    """Every value of the format, every tie, their float32 neighbours, and the specials."""
    with np.errstate(all="ignore"):
        values = every_value(fmt).astype(float)
        values = np.unique(values[np.isfinite(values)])
        values = np.concatenate([[2 * values[0] - values[1]], values, [2 * values[-1] - values[-2]]])
        x = np.concatenate([values, (values[1:] + values[:-1]) / 2, [-0.0, 1e-45, 3e38, np.inf]]).astype(np.float32)
        return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


@pytest.mark.parametrize("fmt", NARROW)
def test_narrowing_matches_ml_dtypes_at_every_tie(fmt):
    x = boundaries(fmt)
    with np.errstate(all="ignore"):
        got, want = floats.narrow(x, fmt).astype(fmt.unsigned), x.astype(fmt.dtype)
    assert_array_equal(got, want.view(fmt.unsigned))


@pytest.mark.parametrize("fmt", NARROW[:-1])
def test_narrowing_keeps_every_nan(fmt):
    x = np.array([0x7F800001, 0x7FC00000, 0xFFFFFFFF, 0xFF800001], np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        assert np.isnan(floats.widen(floats.narrow(x, fmt, saturate=True), fmt, np)).all()


@pytest.mark.parametrize("value", [1.03125, 1.96875, -(2.0**-9) * 2.25, 2.0**-6 * 0.96875, 2.0**-11])
def test_stochastic_rounding_is_unbiased_and_carries(value):
    random = np.arange(256, dtype=np.uint32) << 24
    codes = run("v_cvt_sr_fp8_f32 v9, v0, v1 op_sel:[0,0,0,1]", "gfx950", value, random)[9] >> 16
    got = codes.astype(np.uint8).view(E4M3FN.dtype).astype(float)
    assert got.mean() == value
    assert len(set(got)) == 2


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("exp", lambda x: 2**x),
        ("log", lambda x: mpmath.log(x, 2)),
        ("rcp", lambda x: 1 / x),
        ("rsq", lambda x: 1 / mpmath.sqrt(x)),
        ("sqrt", mpmath.sqrt),
        ("sin", lambda x: mpmath.sinpi(2 * x)),
        ("tanh", mpmath.tanh),
    ],
)
def test_transcendentals_are_correctly_rounded(name, exact):
    x = np.random.default_rng(0).uniform(0.01, 7.9, 100).astype(np.float32)
    with mpmath.workprec(100):
        want = [float(exact(mpmath.mpf(value))) for value in x.tolist()]
    assert_array_equal(run(f"v_{name}_f32 v9, v0", "gfx1250", x)[9].view(np.float32), np.float32(want))


def pushed(opcode, x, push):
    machine = Machine(GFX942, len(x) // 64, push=push)
    machine.write(Register("v", 0), x.view(np.uint32))
    Program(assemble(f"{opcode} v0, v0", GFX942)).run(machine)
    return machine.read(Register("v", 0)).view(np.float32)


def test_a_push_moves_one_step_and_leaves_limits_alone():
    x = np.concatenate([[0, np.inf, 1], np.random.default_rng(0).uniform(0.01, 9, 125)]).astype(np.float32)
    plain = pushed("v_log_f32", x, 0)
    for push in (-1, 1):
        moved = pushed("v_log_f32", x, {"log": push})
        assert_array_equal(moved[:3], [-np.inf, np.inf, 0])
        assert_array_equal(moved[3:], np.nextafter(plain[3:], np.float32(push * np.inf)))
    assert_array_equal(pushed("v_log_f32", x, {"exp": 1}), plain)
    assert set(pushed("v_log_f32", x, "random").view(np.int32) - plain.view(np.int32)) == {-1, 0, 1}


def test_a_pushed_reciprocal_brackets_the_exact_one():
    x = np.random.default_rng(0).uniform(-9, 9, 128).astype(np.float32)
    below, above = (pushed("v_rcp_f32", x, push) for push in (-1, 1))
    assert ((below < 1 / x.astype(float)) & (1 / x.astype(float) < above)).all()
    assert_array_equal(np.nextafter(below, np.float32(np.inf)), above)
