"""Triton's f16 GEMM for an AMD chip, in each of its settings. It needs no GPU.

It gets every advantage that we could find: no mask along K, sizes and pointers declared multiples of 16, and buffer
addressing. Our kernel takes any size.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl

from bench.gemm_costs import Contender
from bench.triton_source import compile_triton
from wavesmith.judge.listing import assemble
from wavesmith.targets import Target

VERSION = triton.__version__
# Rows, columns and waves.
_SHAPES = ((64, 64, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (256, 128, 8), (128, 256, 8), (256, 256, 16))
_DEPTHS, _STAGES = (16, 32, 64), (1, 2, 3)
_K = 1024


@triton.jit
def gemm(
    out, a, w, m, n, k, a_stride, w_stride, out_stride, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr
):
    tl.assume(a_stride > 0)
    tl.assume(w_stride > 0)
    tl.assume(out_stride > 0)
    tl.assume(k >= DEPTH)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    inner = tl.arange(0, DEPTH)
    left = a + (rows % m)[:, None] * a_stride + inner[None, :]
    right = w + (cols % n)[None, :] * w_stride + inner[:, None]
    x = tl.zeros((ROWS, COLS), tl.float32)
    for _ in range(k // DEPTH):
        x = tl.dot(tl.load(left), tl.load(right), x)
        left += DEPTH
        right += DEPTH
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + rows[:, None] * out_stride + cols[None, :], x.to(tl.float16), inside)


def settings(target: Target) -> Iterator[Contender]:
    for (rows, columns, waves), depth, stages in itertools.product(_SHAPES, _DEPTHS, _STAGES):
        tile = {"ROWS": rows, "COLS": columns, "DEPTH": depth}
        compiled = compile_triton(gemm, target, ["*fp16"] * 3 + ["i32"] * 6, tile, num_warps=waves, num_stages=stages)
        if compiled.metadata.shared <= target.lds_bytes:
            label = f"Triton {rows}x{columns}x{depth}, {waves} waves, {stages} stage{'s' * (stages > 1)}"
            yield _contender(label, compiled, target, rows, columns, waves)


def _contender(
    label: str, compiled: triton.compiler.CompiledKernel, target: Target, m: int, n: int, waves: int
) -> Contender:
    random = np.random.default_rng(0)
    a, w = (random.integers(-3, 4, (rows, _K)).astype(np.float16) for rows in (m, n))
    expected = (a.astype(np.float32) @ w.astype(np.float32).T).astype(np.float16)
    scratch = [None, None]
    return Contender(
        label,
        assemble(compiled.asm["amdgcn"], target),
        (m, n, _K),
        waves * target.wave,
        [np.zeros_like(expected), a, w, m, n, _K, _K, _K, n, *scratch],
        lambda arrays: np.array_equal(arrays[0], expected),
        lds=compiled.metadata.shared,
    )
