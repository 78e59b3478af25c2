"""The profiler's time and memory on long kernels of several shapes: `python -m bench.profiler [SHAPE...]`.

Every run is `wavesmith profile` in a process of its own, the assembler included, with as many waves as a SIMD holds.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.checker import branches, kernel, matrix_loops, measure

LINES = 20_000


def mixed(n):
    yield f"global_load_b32 v{8 + n % 100}, v0, s[4:5] offset:{n % 2048}"
    yield f"v_fmaak_f32 v{110 + n % 100}, v{110 + n * 7 % 100}, v1, {n + 100:#x}"
    yield from (f"ds_load_b32 v{210 + n % 40}, v0 offset:{4 * n}", f"s_waitcnt vmcnt({n % 16})")


def one_loop(n):
    yield from ["top:"] * (n == 0)
    yield from mixed(n)
    yield from ["s_cbranch_scc0 top"] * (n == 4900)


def small_loops(n):
    yield from (f"top{n}:", f"global_load_b32 v{8 + n % 200}, v0, s[4:5]", "s_waitcnt vmcnt(1)")
    yield f"s_cbranch_scc0 top{n}"


def counted_loops(n):
    yield from ("s_mov_b32 s8, 1000000000", f"top{n}:", *mixed(n))
    yield from ("s_sub_u32 s8, s8, 1", "s_cmp_eq_u32 s8, 0", f"s_cbranch_scc0 top{n}")


def nested(n):
    """Thousands deep, each with its exit in the middle."""
    depth = 3300
    if n == 0:
        for level in range(depth):
            yield from (f"top{level}:", "global_load_b32 v8, v0, s[4:5]")
        for level in reversed(range(depth)):
            yield from (f"s_cbranch_scc1 out{level}", "v_exp_f32 v1, v1", f"s_branch top{level}", f"out{level}:")
    yield "s_nop 0"


def calls(n):
    """A long function, called from thousands of loops."""
    if n == 0:
        yield from ("s_branch main", "callee:", *(row for at in range(2400) for row in mixed(at)))
        yield from ("s_setpc_b64 s[30:31]", "main:")
    yield from (f"top{n}:", "s_call_b64 s[30:31], callee", f"s_cbranch_scc0 top{n}")


def launched(n):
    """It runs in the emulator too, on 1,024 threads, and no two accesses have the same addresses."""
    yield from (f"v_mul_u32_u24 v1, {n + 1}, v0", "v_and_b32 v1, 0xfffc, v1", f"ds_load_b32 v{8 + n % 200}, v1")
    yield from ("s_waitcnt lgkmcnt(4)", f"v_fmaak_f32 v2, v2, v3, {n + 100:#x}")


SHAPES = dict.fromkeys((mixed, one_loop, small_loops, counted_loops, nested, calls, branches), ("gfx1100", 16))
SHAPES |= {launched: ("gfx1100", 16), matrix_loops: ("gfx942", 8)}


def main():
    print(f"{'shape':<15}{'target':<9}{'waves':>6}{'lines':>8}{'CPU s':>8}{'MiB':>6}")
    with TemporaryDirectory() as folder:
        path = Path(folder, "kernel.s")
        for shape, (target, waves) in SHAPES.items():
            if shape.__name__ in (sys.argv[1:] or [shape.__name__]):
                path.write_text(kernel(shape, target, LINES))
                flags = ["--target", target, "--waves", str(waves), *["--threads", "1024"] * (shape is launched)]
                seconds, memory, report = measure("profile", path, *flags)
                row = f"{shape.__name__:<15}{target:<9}{waves:>6}{LINES:>8}{seconds:>8.1f}{memory:>6.0f}"
                print(row, "" if report else "FAILED", flush=True)


if __name__ == "__main__":
    main()
