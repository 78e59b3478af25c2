"""Residual add, RMSNorm and per-token fp8 in one kernel: ours beside Triton's best, in modelled cycles.

python -m bench.norm_peers [--target CHIP] [--columns N] [--all]        (needs Triton, and no GPU)

Each kernel's first workgroup runs in the emulator and must give right values. The profiler then times that route with
as many waves as a SIMD holds. The figure is the cycles of a compute unit for each row.

Ours is one kernel for every length. Triton's is compiled for each: with no mask where the length allows, aligned
pointers, buffer addressing, a fast reciprocal, fp8 by inline assembly where that is better, and the best number of
waves and of rows for a workgroup.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

import wavesmith as ws
from bench.triton_source import compile_triton
from wavesmith.compiler.kernels.launching import prepare
from wavesmith.formats import find_format
from wavesmith.judge.emulator.launch import launch
from wavesmith.judge.listing import assemble
from wavesmith.targets import Feature, Target, find_target

CHIPS = ("gfx942", "gfx950")
COLUMNS = (1024, 2048, 4096, 7168, 8192, 16384)
ROWS = 16384  # of the launch
EXPRESSION = "h = x + res; rms_norm(h, 1e-6) * g, h"
BF16 = ml_dtypes.bfloat16
SIMDS = 4
PACK = tl.constexpr("v_cvt_pk_fp8_f32 $0, $1, $2\ns_nop 0\nv_cvt_pk_fp8_f32 $0, $3, $4 op_sel:[0,0,1]")


@triton.jit
def add_norm(
    codes, sums, scales, x, res, g, stride, N: tl.constexpr, R: tl.constexpr, MOST: tl.constexpr, ASM: tl.constexpr
):
    """R rows at once, which share their loads of g."""
    tl.assume(stride > 0)
    block: tl.constexpr = triton.next_power_of_2(N)
    rows, columns = tl.program_id(0) * R + tl.arange(0, R), tl.arange(0, block)[None, :]
    places, inside = rows[:, None] * stride + columns, columns < N
    weights = tl.load(g + columns, inside, 0.0).to(tl.float32)
    h = tl.load(x + places, inside, 0.0).to(tl.float32) + tl.load(res + places, inside, 0.0).to(tl.float32)
    tl.store(sums + places, h.to(tl.bfloat16), inside)
    y = h * tl.rsqrt(tl.sum(h * h, 1) * (1 / N) + 1e-6)[:, None] * weights
    scale = tl.maximum(tl.max(tl.abs(y), 1) * (1 / MOST), 2.0**-126)
    tl.store(scales + rows, scale)
    y *= libdevice.fast_dividef(1.0, scale)[:, None]
    if ASM:  # with no clamp
        even, odd = tl.split(tl.reshape(y, (R, block // 4, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        packed = tl.inline_asm_elementwise(PACK, "=&v,v,v,v,v", [first, second, third, fourth], tl.int32, True, 1)
        words = tl.arange(0, block // 4)[None, :]
        targets = codes.to(tl.pointer_type(tl.int32)) + rows[:, None] * (stride // 4) + words
        tl.store(targets, packed, words < N // 4)
    else:
        tl.store(codes + places, y.to(codes.dtype.element_ty), inside)


class Figures(NamedTuple):
    cycles: float  # of a compute unit, for each row
    label: str
    vgprs: int
    occupancy: int


def inputs(rows: int, n: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shapes = {"x": (rows, n), "res": (rows, n), "g": (n,)}
    return {name: random.standard_normal(shape).astype(BF16) for name, shape in shapes.items()}


def check(label: str, given: dict[str, np.ndarray], codes: np.ndarray, sums: np.ndarray, scales: np.ndarray) -> None:
    h = given["x"].astype(float) + given["res"].astype(float)
    y = h / np.sqrt((h * h).mean(1, keepdims=True) + 1e-6) * given["g"].astype(float)
    np.testing.assert_allclose(sums.astype(float), h, rtol=2**-8, err_msg=label)
    np.testing.assert_allclose(codes.astype(float) * scales.reshape(-1, 1), y, rtol=0.07, atol=1e-3, err_msg=label)


def measure(label: str, asm: str, target: Target, rows: int, threads: int, arguments: dict, lds: int = 0) -> Figures:
    """The first workgroup takes `rows` rows."""
    profile = ws.profile(asm, target.name, threads=threads, groups=1, args=arguments, lds=lds or None)
    groups = profile.waves * SIMDS * target.wave / threads
    return Figures(profile.cycles / (groups * rows), label, profile.resources.vgprs, profile.waves)


def ours(target: Target, n: int) -> Figures:
    formats = dict.fromkeys(("x", "res", "g"), "bf16")
    kernel = ws.elementwise(EXPRESSION, target.name, cols="g", quantize="token", out="fp8,bf16", formats=formats)
    rows = ROWS // kernel.grid(ROWS, n)[0]
    call = prepare(kernel._built, (), given := inputs(rows, n))
    call.arguments["M"] = np.int32(ROWS)
    launch(kernel._listing, call.arguments, 1, kernel.threads)
    check("wavesmith", given, *call.results)
    return measure("wavesmith", kernel.asm, target, rows, kernel.threads, call.arguments)


def peers(target: Target, n: int) -> Iterator[Figures]:
    fmt = find_format("fp8", target)
    types = ["*fp8e4b8" if "fnuz" in fmt.name else "*fp8e4nv", "*bf16", "*fp32", "*bf16", "*bf16", "*bf16", "i32"]
    by_itself = target.has(Feature.FP8_FNUZ)  # elsewhere Triton 3.6 converts to fp8 in software, at twice the cycles
    for rows, waves, by_hand in itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16), (True, False)[: 1 + by_itself]):
        if not 32 <= rows * triton.next_power_of_2(n) // (waves * target.wave) <= 128:  # elements in a lane
            continue
        constants = {"N": n, "R": rows, "MOST": fmt.max, "ASM": by_hand}
        compiled = compile_triton(add_norm, target, types, constants, num_warps=waves)
        asm, lds, threads = compiled.asm["amdgcn"], compiled.metadata.shared, waves * target.wave
        results = np.zeros((rows, n), fmt.dtype), np.zeros((rows, n), BF16), np.zeros(rows, np.float32)
        given, label = inputs(rows, n), f"Triton, {rows} x {n} in {waves} waves" + ", inline asm" * by_hand
        arguments = dict(zip(add_norm.arg_names, (*results, *given.values(), n), strict=False))
        arguments |= {"global_scratch": None, "profile_scratch": None}
        launch(assemble(asm, target), arguments, 1, threads, lds=lds)
        check(label, given, *results)
        yield measure(label, asm, target, rows, threads, arguments, lds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", action="append", choices=CHIPS)
    parser.add_argument("--columns", action="append", type=int)
    parser.add_argument("--all", action="store_true", help="show each of Triton's settings, not only the best")
    options = parser.parse_args()
    print(f"Modelled, not run on a GPU. bf16 {EXPRESSION} to fp8 and bf16; Triton {triton.__version__}.")
    missed = []
    for target, n in itertools.product(map(find_target, options.target or CHIPS), options.columns or COLUMNS):
        own, others = ours(target, n), sorted(peers(target, n))
        print(f"\n{f'{target}, {n:,} columns':46}cycles a row   ratio  VGPRs  waves a SIMD")
        for each in (own, *(others if options.all else others[:1])):
            ratio = each.cycles / others[0].cycles
            print(f"  {each.label:44}{each.cycles:12,.0f}{ratio:8.2f}{each.vgprs:7}{each.occupancy:14}", flush=True)
        missed += [f"{target} at {n:,}"] * (own.cycles >= others[0].cycles)
    print("\nNot fewer: " + "; ".join(missed) if missed else "\nOurs takes fewer at every length.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
