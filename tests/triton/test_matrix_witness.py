"""Triton's AMD code gives right values in the emulator: a witness of the matrix layouts that we did not write."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from wavesmith.judge.emulator.launch import launch
from wavesmith.judge.listing import assemble
from wavesmith.targets import find_target

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
compile_triton = pytest.importorskip("bench.triton_source").compile_triton

TILE = 64
DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "i8": np.int8,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
}


@triton.jit
def gemm(c, a, b, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), other=0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def scaled_gemm(c, a, b, a_scales, b_scales, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """e4m3 times e2m1, which shows the order of k within each lane."""
    across = tl.arange(0, TILE)
    left = tl.load(a + across[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :])
    right = tl.load(b + across[None, :] * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[:, None])
    blocks = across[:, None] * (DEPTH // 32) + tl.arange(0, DEPTH // 32)[None, :]
    total = tl.dot_scaled(left, tl.load(a_scales + blocks), "e4m3", right, tl.load(b_scales + blocks), "e2m1")
    tl.store(c + across[:, None] * TILE + across[None, :], total)


@triton.jit
def softmax(y, x, n, TILE: tl.constexpr):
    places = tl.arange(0, TILE)
    row = tl.load(x + tl.program_id(0) * n + places, places < n, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + tl.program_id(0) * n + places, powers / tl.sum(powers), places < n)


def run(function, chip, arguments, types, constants, groups, **options):
    """Compile, launch, and give the opcodes."""
    target = find_target(chip)
    compiled = compile_triton(function, target, types, constants, **options)
    listing = assemble(compiled.asm["amdgcn"], target)
    threads, scratch = compiled.metadata.num_warps * target.wave, {"global_scratch": None, "profile_scratch": None}
    assert launch(listing, arguments | scratch, groups, threads, lds=compiled.metadata.shared) == []
    return {instruction.opcode for instruction in listing.instructions}


@pytest.mark.parametrize(
    ("chip", "element", "size", "opcode"),
    [
        ("gfx90a", "fp16", 32, "v_mfma_f32_32x32x8f16"),
        ("gfx90a", "bf16", 16, "v_mfma_f32_16x16x16bf16_1k"),
        ("gfx942", "fp16", 32, "v_mfma_f32_32x32x8_f16"),
        ("gfx942", "bf16", 16, "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", "fp32", 32, "v_mfma_f32_32x32x2_f32"),
        ("gfx942", "i8", 32, "v_mfma_i32_32x32x16_i8"),
        ("gfx942", "fp8e4b8", 16, "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx950", "fp16", 32, "v_mfma_f32_32x32x16_f16"),
        ("gfx950", "bf16", 16, "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", "i8", 16, "v_mfma_i32_16x16x64_i8"),
        ("gfx950", "fp8e4nv", 32, "v_mfma_f32_32x32x64_f8f6f4"),
        ("gfx1100", "fp16", 16, "v_wmma_f32_16x16x16_f16"),
        ("gfx1100", "bf16", 16, "v_wmma_f32_16x16x16_bf16"),
        ("gfx1100", "i8", 16, "v_wmma_i32_16x16x16_iu8"),
        ("gfx1200", "fp16", 16, "v_wmma_f32_16x16x16_f16"),
        ("gfx1200", "i8", 16, "v_wmma_i32_16x16x16_iu8"),
        ("gfx1200", "fp8e4nv", 16, "v_wmma_f32_16x16x16_fp8_fp8"),
        ("gfx1250", "fp16", 0, "s_set_vgpr_msb"),  # Triton 3.6 has WMMA there only with block scales
    ],
)
def test_gemm(chip, element, size, opcode):
    m, n, k = 80, 112, 208
    random = np.random.default_rng(0)
    a, b = (random.integers(-8, 9, shape).astype(DTYPES[element]) for shape in ((m, k), (k, n)))
    c = np.zeros((m, n), np.int32 if element == "i8" else np.float32)
    types = ["*i32" if element == "i8" else "*fp32", f"*{element}", f"*{element}", "i32", "i32", "i32"]
    arguments = {"c": c, "a": a, "b": b, "m": m, "n": n, "k": k}
    opcodes = run(gemm, chip, arguments, types, {"TILE": TILE, "DEPTH": 64}, (2, 2), matrix_instr_nonkdim=size)
    assert_array_equal(c, a.astype(float) @ b.astype(float))
    assert opcode in opcodes


@pytest.mark.parametrize(
    ("chip", "size", "opcode"),
    [
        ("gfx950", 16, "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", 32, "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("gfx1250", 16, "v_wmma_scale_f32_16x16x128_f8f6f4"),
    ],
)
def test_gemm_of_two_formats_with_block_scales(chip, size, opcode):
    depth, random = 128, np.random.default_rng(0)
    a = random.integers(-8, 9, (TILE, depth)).astype(ml_dtypes.float8_e4m3fn)
    codes = random.integers(0, 16, (TILE, depth), np.uint8)
    scales, c = random.integers(125, 130, (2, TILE, depth // 32), np.uint8), np.zeros((TILE, TILE), np.float32)
    arguments = {"c": c, "a": a, "b": codes[:, ::2] | codes[:, 1::2] << 4, "a_scales": scales[0], "b_scales": scales[1]}
    types = ["*fp32", "*fp8e4nv", "*u8", "*u8", "*u8"]
    opcodes = run(scaled_gemm, chip, arguments, types, {"TILE": TILE, "DEPTH": depth}, 1, matrix_instr_nonkdim=size)
    left, right = np.exp2(scales - 127.0).repeat(32, axis=2)
    assert_array_equal(c, (a.astype(float) * left) @ (codes.view(ml_dtypes.float4_e2m1fn).astype(float) * right).T)
    assert opcode in opcodes


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1100", "gfx1200"])
def test_softmax(chip):
    x = np.random.default_rng(0).standard_normal((3, 1008)).astype(ml_dtypes.bfloat16)
    y = np.zeros(x.shape, np.float16)
    run(softmax, chip, {"y": y, "x": x, "n": x.shape[1]}, ["*fp16", "*bf16", "i32"], {"TILE": 1024}, len(x))
    powers = np.exp(x.astype(float))
    assert_allclose(y, powers / powers.sum(axis=1, keepdims=True), rtol=2**-10, atol=2**-24)
