"""The main loop, on every chip. Products of small whole numbers are exact, so NumPy must agree to the bit."""

import re

import ml_dtypes
import numpy as np
import pytest
from chips import every_target
from emulator.strided import strided
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import wavesmith as ws
from wavesmith.compiler.kernels import launching
from wavesmith.judge.emulator.launch import launch
from wavesmith.judge.profiler.banks import Conflicts
from wavesmith.judge.verify.kernel_reference import emulate
from wavesmith.targets import find_target

RAGGED = [(1, 259, 72), (131, 77, 200), (65, 130, 41)]


def factors(m, n, k, batch=()):
    random = np.random.default_rng(0)
    return random.integers(-4, 5, (*batch, m, k)), random.integers(-4, 5, (*batch, n, k))


def assert_multiplies(kernel, m, n, k):
    a, w = factors(m, n, k)
    assert_array_equal(kernel.run(a, w), a @ w.T)


@every_target
def test_default_tile(target):
    kernel = ws.gemm("x", target, dtype="f16")
    assert ws.check(kernel.asm) == []
    assert kernel.hsaco.startswith(b"\x7fELF")
    assert_multiplies(kernel, 131, 64, 72)


@pytest.mark.parametrize(
    ("target", "wave", "dtype"),
    [
        *((target, None, dtype) for target in ("gfx803", "gfx908", "gfx90a", "gfx1100") for dtype in ("bf16", "i8")),
        *((t, None, dtype) for t in ("gfx942", "gfx950", "gfx1200", "gfx1250") for dtype in ("bf16", "i8", "bf8,fp8")),
        *((target, 64, dtype) for target in ("gfx1030", "gfx1100", "gfx1200") for dtype in ("f16", "i8")),
        ("gfx906", None, "i8"),
        ("gfx1151", None, "f16"),
    ],
)
def test_every_instruction(target, wave, dtype):
    depth = 64 if "16" in dtype else 128
    kernel = ws.gemm("x", target, dtype=dtype, wave=wave, tile=(32, 32, depth))
    assert ws.check(kernel.asm) == []
    assert_multiplies(kernel, 33, 35, 2 * depth + 19)


@pytest.mark.parametrize("shape", RAGGED)
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_ragged_shapes(target, shape):
    assert_multiplies(ws.gemm("x", target, dtype="f16"), *shape)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 40), st.integers(0, 70), st.sampled_from([0, 1, 7, 8, 31, 32, 33, 64, 65, 96, 97, 128, 160]))
def test_any_size(m, n, k):
    assert_multiplies(ws.gemm("x", "gfx942", tile=(16, 32, 32)), m, n, k)


@pytest.mark.parametrize(
    ("target", "tile", "waves"),
    [
        ("gfx942", "256x256x32", 8),
        ("gfx942", "16x128x64", None),
        ("gfx950", "256x128x64", 8),  # more LDS than an instruction's offset reaches
        ("gfx1200", "64x64x16", 2),
    ],
)
def test_other_tiles(target, tile, waves):
    kernel = ws.gemm("x", target, tile=tile, waves=waves)
    assert ws.check(kernel.asm) == []
    assert_multiplies(kernel, kernel.tile[0] + 1, kernel.tile[1], 3 * kernel.tile[2])


@pytest.mark.parametrize(
    ("target", "wave", "tile", "waves", "most"),
    [  # the most VGPRs that LLVM 22 gives a kernel with such a workgroup
        ("gfx908", None, "256x256x32", 8, 128),
        ("gfx942", None, "256x256x32", 16, 128),
        ("gfx1102", 64, "256x256x32", 16, 128),
    ],
)
def test_a_workgroups_waves_fit_their_simds(target, wave, tile, waves, most):
    kernel = ws.gemm("x", target, wave=wave, tile=tile, waves=waves)
    assert int(re.search(r"next_free_vgpr (\d+)", kernel.asm)[1]) <= most
    assert_multiplies(kernel, 17, 40, 70)


def test_a_workgroup_that_cannot_start_is_refused():
    with pytest.raises(ws.Error, match="128 VGPRs of each of 8 waves"):
        ws.gemm("x", "gfx906", tile="256x256x32", waves=8)


def test_batches_with_and_without_their_own_operands():
    kernel = ws.gemm("x * t + b + r", "gfx1200", rows="t", cols="b", tile=(16, 32, 16))
    a, w = factors(17, 33, 20, batch=(2, 3))
    t, b, r = np.arange(6 * 17).reshape(2, 3, 17), np.arange(3 * 33).reshape(3, 33), np.arange(17 * 33).reshape(17, 33)
    assert_array_equal(kernel.run(a, w, t=t, b=b, r=r), a @ w.swapaxes(2, 3) * t[..., None] + b[:, None] + r)
    assert_array_equal(kernel.run(a, w[0, 0], t=2, b=b[0], r=1), a @ w[0, 0].T * 2 + b[0] + 1)


def test_what_lies_past_an_edge_adds_nothing():
    """The padding of K is zero in both factors, so an infinity never meets it."""
    a, w = np.ones((2, 9)), np.ones((3, 9))
    a[0, 8] = w[2, 0] = np.inf
    assert_array_equal(ws.gemm("x", "gfx942", tile=(16, 32, 32)).run(a, w), [[np.inf] * 3, [9, 9, np.inf]])


def test_a_large_integer_sum_is_not_rounded():
    a, w = np.full((1, 1201), 127, np.int8), np.full((1, 1201), -127, np.int8)
    total, amax = ws.gemm("x", "gfx942", dtype="i8", out="i32", amax=True, tile=(16, 32, 128)).run(a, w)
    assert (total.item(), amax) == (-1201 * 127**2, np.float32(1201 * 127**2))


@pytest.mark.parametrize(
    ("target", "stride"),
    [
        ("gfx942", 50),
        ("gfx90a", 2**26 + 1),
        *((each, 2**31 + 3) for each in ("gfx803", "gfx942", "gfx950", "gfx1100", "gfx1250")),
    ],
)
def test_strides_and_offsets_past_4_gib(target, stride):
    """Every access between the rows is stray, and no two matrices have the same stride."""
    kernel = ws.gemm("x + r", target, tile=(16, 32, 32))
    a, w = factors(35, 33, 41, batch=(2,))
    r = np.arange(2 * 35 * 33).reshape(2, 35, 33)
    call = launching.prepare(kernel._built, (a, w), {"r": r})
    for extra, (name, rows) in enumerate({"A": 35, "W": 33, "out0": 35, "in.r": 35}.items()):
        array, own = call.arguments[name].reshape(2, rows, -1), stride + extra
        call.arguments[name] = strided(array, (36 * own * array.itemsize, own * array.itemsize))
        call.arguments[f"{name}.stride"], call.arguments[f"{name}.batch_stride"] = np.int64(own), np.int64(36 * own)
    emulate(kernel._listing, call.arguments, call.grid, kernel.threads)
    assert_array_equal(call.results[0], a @ w.swapaxes(1, 2) + r)


def test_a_transposed_view_gives_what_its_copy_gives():
    kernel = ws.gemm("x + r", "gfx942", dtype="bf16", tile=(16, 32, 32))
    a, w = (each.astype(ml_dtypes.bfloat16).T for each in factors(9, 9, 9))
    r = np.arange(81, dtype=np.float32).reshape(9, 9).T
    assert_array_equal(kernel.run(a, w, r=r), a.astype(float) @ w.astype(float).T + r)


def test_an_empty_dimension():
    kernel = ws.gemm("relu(x + bias)", "gfx942", cols="bias")
    assert_array_equal(kernel.run(np.zeros((3, 0)), np.zeros((2, 0)), bias=[-1, 2]), [[0, 2]] * 3)
    assert kernel.run(np.zeros((0, 5)), np.zeros((2, 5)), bias=[-1, 2]).shape == (0, 2)
    assert kernel.run(np.zeros((3, 5)), np.zeros((0, 5)), bias=[]).shape == (3, 0)


@pytest.mark.parametrize("depth", [32, 64])
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1200"])
def test_no_modelled_bank_conflicts(target, depth):
    kernel, conflicts = ws.gemm("x", target, tile=(32, 32, depth)), Conflicts(find_target(target))
    call = launching.prepare(kernel._built, factors(32, 32, 2 * depth), {})
    launch(kernel._listing, call.arguments, call.grid, kernel.threads, on_lds=conflicts)
    assert len(conflicts.cycles) == 2 + (target == "gfx950")  # reads, writes, and loads into LDS
    assert conflicts.cycles.total() == 0
