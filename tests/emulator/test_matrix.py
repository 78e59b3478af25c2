"""Matrix forms that clang's corpus and Triton don't reach, against worked examples and tables in the ISA guides."""

import numpy as np
import pytest
from emulator.running import run
from numpy.testing import assert_array_equal

LANE = np.arange(64)
A, B = np.float32(LANE + 1), np.float32(100 * LANE + 7)


def floats(registers, first, count):
    return np.array([registers[first + n].view(np.float32) for n in range(count)])


@pytest.mark.parametrize(
    ("modifiers", "a_lanes", "b_lanes"),
    [("", LANE, LANE), ("cbsz:1 abid:1", LANE % 32 + 32, LANE), ("blgp:3", LANE, (LANE + 16) % 64)],
)
def test_two_outer_products_with_broadcasts(modifiers, a_lanes, b_lanes):
    got = floats(run(f"v_mfma_f32_32x32x1_2b_f32 v[32:63], v0, v1, 1.0 {modifiers}", "gfx942", A, B), 32, 32)
    register, lane = np.indices(got.shape)
    block, row = register // 16, 8 * (register % 16 // 4) + 4 * (lane // 32) + register % 4
    assert_array_equal(got, A[a_lanes][32 * block + row] * B[b_lanes][32 * block + lane % 32] + 1)


def test_sixteen_small_blocks_ignore_exec():
    got = floats(run("v_mfma_f32_4x4x1_16b_f32 v[4:7], v0, v1, 0", "gfx942", A, B, exec=1), 4, 4)
    row, lane = np.indices(got.shape)
    assert_array_equal(got, A[lane // 4 * 4 + row] * B[lane])


def test_f64_rows_go_across_lane_groups():
    words = [half for x in (A, B) for half in x.astype(float).view(np.uint32).reshape(-1, 2).T]
    out = run("v_mfma_f64_16x16x4_f64 v[8:15], v[0:1], v[2:3], 0", "gfx942", *words)
    got = np.array([np.stack([out[8 + 2 * n], out[9 + 2 * n]], axis=1).view(float)[:, 0] for n in range(4)])
    assert_array_equal(got.reshape(16, 16), A.reshape(4, 16).T @ B.reshape(4, 16))


@pytest.mark.parametrize(("target", "want"), [("gfx90a", 0), ("gfx942", 4 * 2.0**-24)])
def test_subnormal_halves(target, want):
    out = run("v_mfma_f32_16x16x16f16 v[4:7], v[0:1], v[2:3], 0", target, 1, 0, 0x3C00, 0)
    assert set(out[4].view(np.float32)) == {want}


@pytest.mark.parametrize(
    ("target", "text", "rows"),
    [
        ("gfx1100", "v[16:19], v[0:7], v[8:15]", lambda register, group: 4 * register + group),
        ("gfx1200", "v[16:19], v[0:1], v[8:9]", lambda register, group: register + 8 * (group % 2) + 4 * (group // 2)),
    ],
)
def test_wave64_rows(target, text, rows):
    """Only k = 0 is filled: A's column holds each row's number, and B's row is all ones."""
    holds = (LANE < 16) | (target == "gfx1100")
    a, b = np.float16(LANE % 16 * holds).view(np.uint16), holds * 0x3C00
    got = floats(run(f"v_wmma_f32_16x16x16_f16 {text}, 0", target, a, *[0] * 7, b, *[0] * 7, wave=64), 16, 4)
    register, lane = np.indices(got.shape)
    assert_array_equal(got, rows(register, lane // 16))


def test_integer_sums_wrap_unless_clamped():
    text = "v_wmma_i32_16x16x16_iu8 v[8:15], v[0:1], v[0:1], v[8:15] neg_lo:[1,0,0]"
    registers = [0xFF, 0, *[0] * 6, *[-(2**31)] * 8]  # each lane holds -1 as A, and 255 as B
    assert set(run(text, "gfx1200", *registers)[8]) == {2**31 - 510}
    assert set(run(f"{text} clamp", "gfx1200", *registers)[8]) == {2**31}
