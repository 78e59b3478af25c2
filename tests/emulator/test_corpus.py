"""Clang's code for the corpus gives the values that NumPy does."""

import numpy as np
import pytest
from chips import CHIPS, chip_id
from corpus import loader
from numpy.testing import assert_allclose, assert_array_equal

import wavesmith as ws
from wavesmith.formats import own_fp8
from wavesmith.judge.emulator.launch import launch
from wavesmith.targets import GFX942

GROUPS = 2
N = 256 * GROUPS


def saxpy(run, random, target):
    x, y = random.integers(-999, 999, (2, 300)).astype(np.float32)
    want = (1.5 * x.astype(float) + y).astype(np.float32)
    run(y, x, 1.5, 300)
    assert_array_equal(y, want)


def gated(run, random, target):
    x, out = 3 * random.standard_normal((N, 4), np.float32), np.zeros((N, 2, 4), np.float32)
    run(out, x)
    for got in out.transpose(1, 0, 2):
        gate = 1 / (1 + np.exp2(-x.astype(float)))
        assert_allclose(got, np.where(x > 1, np.sqrt(abs(x)) + gate, x * gate), rtol=1e-6)
        x = got


def divide(run, random, target):
    a, b = random.integers(0, 2**32, (2, N), np.uint32).view(np.float32)
    a[:6], b[:6] = [0, 1, np.inf, 1e-44, 3e38, 1e-40], [0, 0, 2, 3, 1e-40, 1e-42]
    quotient, wide = np.zeros(N, np.float32), np.zeros(N)
    run(quotient, wide, a, b)
    keeps_subnormals = loader.listing(target).kernels["divide"].descriptor["float_denorm_mode_32"]

    def flush(x):
        return x if keeps_subnormals else np.where(abs(x) < 2.0**-126, x * 0, x)

    with np.errstate(all="ignore"):
        a, b = flush(a), flush(b)
        assert_array_equal(quotient, flush(a / b))
        assert_array_equal(wide, a.astype(float) / b)


def integers(run, random, target):
    a, b = random.integers(-(2**31), 2**31, (2, N), np.int32)
    b = b >> random.integers(0, 24, N, np.int32) | 1
    out, salt = np.zeros((N, 6), np.uint64), 0xFEDCBA9876543211
    run(out, a, b, salt)
    for got, x, y in zip(out.tolist(), a.tolist(), b.tolist(), strict=True):
        u, v = x % 2**32, y % 2**32
        swapped = int.from_bytes(u.to_bytes(4, "little"), "big") ^ int(f"{v:032b}"[::-1], 2)
        counts = u.bit_count() + 64 * (32 - v.bit_length())
        want = [int(x / y), u % v, x * y + (salt >> x % 64), counts, swapped, salt * u % 2**64 // v]
        assert got == [value % 2**64 for value in want]


def halves(run, random, target):
    x, y = random.standard_normal((2, N, 2)).astype(np.float16)
    out, wide = np.zeros((N, 2), np.float16), np.zeros(N, np.float32)
    run(out, wide, x, y)
    assert_array_equal(out, np.maximum((x.astype(float) * y[:, ::-1] + x).astype(np.float16), y))
    assert_array_equal(wide, (x[:, 0].astype(float) * y[:, 1] + (x[:, 1] + y[:, 0])).astype(np.float32))


def bytes_(run, random, target):
    a, b = random.integers(-128, 128, N, np.int8), random.integers(0, 2**16, N, np.uint16)
    out, wide = np.zeros(N, np.uint8), np.zeros(N, np.int16)
    run(out, wide, a, b)
    assert_array_equal(out, np.clip(a.astype(int) * 3 + (b >> 8), 0, 255))
    assert_array_equal(wide, (a.astype(int) - b).astype(np.int16))


def dot(run, random, target):
    (a, b), out = random.integers(-9, 9, (2, N, 8)).astype(np.float16), np.zeros(N, np.float32)
    run(out, a, b)
    assert_array_equal(out, 2 * (a.astype(float) * b).sum(axis=1))


def fp8(run, random, target):
    x = np.ldexp(random.uniform(-1, 1, (N, 4)), random.integers(-12, 8, (N, 4))).astype(np.float32)
    codes, back = np.zeros((N, 4), np.uint8), np.zeros(N, np.float32)
    run(codes, back, x)
    want = x.astype(own_fp8(target)[0].dtype)
    assert_array_equal(codes, want.view(np.uint8))
    assert_array_equal(back, want[:, 1].astype(np.float32) + want[:, 3].astype(np.float32))


def collatz(run, random, target):
    n, steps, want = random.integers(1, 27, N, np.uint32), np.zeros(N, np.int32), np.zeros(N, int)
    n[64:128] = 1
    run(steps, n)
    while (n != 1).any():
        want += n != 1
        n = np.where(n == 1, 1, np.where(n & 1, 3 * n + 1, n // 2))
    assert_array_equal(steps, want)


def prefix(run, random, target):
    values, counts = random.integers(-99, 99, 20, np.int32), np.array([3, 0, 20, 7, 1, 7, 12, 9], np.int32)
    out = np.zeros(N, np.int32)
    run(out, values, counts)
    terms = values * (np.arange(N)[:, None] % 256 + np.arange(20))
    assert_array_equal(out, (terms * (np.arange(20) < counts.repeat(64)[:, None])).sum(axis=1))


def search(run, random, target):
    table, keys = np.sort(random.integers(-999, 999, 77, np.int32)), random.integers(-1100, 1100, N, np.int32)
    places = np.zeros(N, np.int32)
    run(places, table, keys, 77)
    assert_array_equal(places, np.searchsorted(table, keys))


def calls(run, random, target):
    x, out = random.integers(0, 500, N, np.int32), np.zeros(N, np.int32)
    x[:64] |= 1
    x[64:128] &= ~1
    run(out, x)
    primes = np.array([2, 3, 5, 7, 11, 13, 17, 19])
    assert_array_equal(out, np.where(x & 1, (x * x + primes[x & 7]) * x, ((x + 1) ** 2 + 1) * (x + 1) - 1))


def tally(run, random, target):
    x, out = random.choice(np.array([0, 5, 95, 96, 101, 200], np.uint8), (N, 8)), np.zeros(N, np.int32)
    run(out, x)
    assert_array_equal(out, ((x % 96 == x[:, :1] % 96) * np.arange(1, 9)).sum(axis=1))


def pick(run, random, target):
    x, places = random.integers(0, 999, (N, 16), np.int32), np.array([3, 0, 15, 7, 1, 7, 12, 9], np.int32)
    out, lanes = np.zeros(N, np.int32), np.arange(N)
    run(out, x, places)
    x[lanes, places.repeat(64)] = -1
    assert_array_equal(out, x[lanes, places.repeat(64) ^ 5] + x[:, 3])


def reduce(run, random, target):
    x, sums = random.integers(-99, 99, (GROUPS, 256)).astype(np.float32), np.zeros(GROUPS, np.float32)
    run(sums, x)
    assert_array_equal(sums, x.sum(axis=1))


def transpose(run, random, target):
    x, out = random.integers(-999, 999, (70, 45), np.int16), np.zeros((45, 70), np.int16)
    run(out, x, 70, 45, groups=(2, 3))
    assert_array_equal(out, x.T)


def reverse(run, random, target):
    x, out = random.integers(0, 2**31, (GROUPS, 1024), np.int32), np.zeros((GROUPS, 1024), np.int32)
    run(out, x)
    assert_array_equal(out, x[:, ::-1])


def histogram(run, random, target):
    x = random.integers(0, 40, N, np.uint8)
    bins, largest, total = np.zeros(256, np.uint32), np.array([-5], np.int32), np.zeros(1, np.float32)
    run(bins, largest, total, x)
    assert_array_equal(bins, np.bincount(x, minlength=256))
    assert (largest[0], total[0]) == (x.max(), x.reshape(GROUPS, -1)[:, :4].sum())


def lanes(run, random, target):
    x, out = random.integers(-999, 999, N, np.int32), np.zeros((N, 4), np.int32)
    run(out, x)
    waves = x.reshape(-1, target.wave)
    assert_array_equal(out[:, 0], x.reshape(-1, 16).cumsum(axis=1).reshape(-1))
    assert_array_equal(out[:, 1], x.reshape(-1, 32).sum(axis=1).repeat(32))
    assert_array_equal(out[:, 2], (waves & 1).sum(axis=1).repeat(target.wave))
    assert_array_equal(out[:, 3], (3 * waves[:, 5] + waves[:, 0] + 1).repeat(target.wave))


def matrix(dtype, size=16):
    def check(run, random, target):
        a, b = random.integers(-9, 10, (2, N // target.wave, size, 64)).astype(dtype)
        out = np.zeros((N // target.wave, size, size), np.int32 if dtype is np.int8 else np.float32)
        run(out, a, b)
        assert_array_equal(out, np.maximum(a.astype(float) @ b.astype(float).transpose(0, 2, 1), 0))

    return check


CHECKS = {
    check.__name__.rstrip("_"): check
    for check in (
        *(saxpy, gated, divide, integers, halves, bytes_, dot, fp8),
        *(collatz, prefix, search, calls, tally, pick, reduce, transpose, reverse, histogram, lanes),
    )
} | {
    "matrix_f16": matrix(np.float16),
    "matrix_f16_32": matrix(np.float16, 32),
    "matrix_f32": matrix(np.float32),
    "matrix_i8": matrix(np.int8),
}


@pytest.mark.parametrize("target", CHIPS, ids=chip_id)
def test_every_kernel_gives_right_values_and_no_race(target):
    listing = loader.listing(target)
    assert len(listing.kernels) >= 16
    for name in listing.kernels:

        def run(*arguments, groups=GROUPS, name=name):
            named = {f"argument {n}": value for n, value in enumerate(arguments)}
            assert launch(listing, named, groups, 256, kernel=name) == []

        CHECKS[name](run, np.random.default_rng(1), target)


def test_emulate_launches_on_copies_and_refuses_a_race():
    text, x, sums = loader.assembly(GFX942), np.ones(512, np.float32), np.zeros(2, np.float32)
    options = {"kernel": "reduce", "args": [sums, x], "groups": 2, "threads": 256}
    assert_array_equal(ws.emulate(text, "gfx942", **options)[0], [256, 256])
    assert not sums.any()
    with pytest.raises(ws.Error, match=r"line \d+: `ds_read.*no barrier between \(line \d+\)"):
        ws.emulate(text.replace("s_barrier", "s_nop 0"), "gfx942", **options)
