"""How the checker's time and memory grow with a kernel's length: `python -m bench.checker [LINES...]`.

Each shape stresses another part. Every run is `wavesmith check` in a process of its own, the assembler included.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def matrix_loops(n):
    """A software-pipelined GEMM: loads, LDS traffic and MFMAs with many results in flight."""
    a = 4 * (n % 60)
    yield f"loop{n}:"
    for step in range(8):
        yield f"buffer_load_dwordx4 v[{8 + 4 * step}:{11 + 4 * step}], v0, s[4:7], 0 offen offset:{n % 4096}"
        yield f"ds_read_b64 v[{40 + 2 * step}:{41 + 2 * step}], v0 offset:{8 * (n % 8000)}"
    for step in range(8):
        yield f"s_waitcnt vmcnt({7 - step}) lgkmcnt({7 - step})"
        for _ in range(3):
            a = (a + 4) % 256
            sums = f"a[{a}:{a + 3}]"
            factors = f"v[{8 + 4 * step}:{9 + 4 * step}], v[{40 + 2 * step}:{41 + 2 * step}]"
            yield f"v_mfma_f32_16x16x16_f16 {sums}, {factors}, {sums}"
    yield from ("s_sub_u32 s8, s8, 1", "s_cmp_eq_u32 s8, 0", f"s_cbranch_scc0 loop{n}")


def branches(n):
    """Short blocks, on a few conditions that are asked again and again, with loads in flight across them."""
    yield from (f"s_cmp_eq_u32 s{8 + n % 7}, 0", f"s_cbranch_scc1 skip{n}")
    yield from (f"global_load_b32 v{8 + n % 200}, v0, s[4:5] offset:{n % 2048}", f"v_exp_f32 v{210 + n % 40}, {n}.5")
    yield f"skip{n}:"
    if n % 150 == 149:
        yield "s_waitcnt vmcnt(0)"


def arithmetic(n):
    """No two instructions alike."""
    yield f"v_fmaak_f32 v{8 + n % 200}, v{8 + n * 7 % 200}, v1, {n + 100:#x}"
    yield f"s_add_u32 s{8 + n % 90}, s{8 + n * 3 % 90}, {n + 100:#x}"


def faults(n):
    """A finding on every other line."""
    yield from (f"v_exp_f32 v{8 + n % 200}, {n}.5", f"v_add_f32 v1, v{8 + n % 200}, v1")


SHAPES = ((matrix_loops, "gfx942"), (branches, "gfx1100"), (arithmetic, "gfx1200"), (faults, "gfx950"))


def kernel(shape, target, lines):
    rows = ["k:", *(f"v_mov_b32 v{n}, 0" for n in range(1, 256)), *(f"s_mov_b32 s{n}, 0" for n in range(100))]
    has_agprs = target.startswith("gfx9")
    rows += [f"v_accvgpr_write_b32 a{n}, 0" for n in range(256 * has_agprs)]
    n = 0
    while len(rows) < lines:
        rows += shape(n)
        n += 1
    rows += ["s_endpgm", ".rodata", ".p2align 6", ".amdhsa_kernel k", ".amdhsa_group_segment_fixed_size 65536"]
    rows += [f".amdhsa_next_free_vgpr {512 if has_agprs else 256}", ".amdhsa_next_free_sgpr 100"]
    return "\n".join([*rows, *[".amdhsa_accum_offset 256"] * has_agprs, ".end_amdhsa_kernel"])


def measure(command, path, *flags):
    """CPU seconds, peak MiB, and the report, which is empty if the command gave none."""
    report = path.with_suffix(".txt")
    report.write_text("")
    process = subprocess.Popen([sys.executable, "-m", "wavesmith", command, path, *flags, "-o", report])
    _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, report.read_text()


def main():
    print(f"{'shape':<14}{'target':<9}{'lines':>8}{'CPU s':>8}{'MiB':>6}  result")
    with TemporaryDirectory() as folder:
        for shape, target in SHAPES:
            for lines in map(int, sys.argv[1:] or (25_000, 50_000, 100_000)):
                path = Path(folder, "kernel.s")
                path.write_text(kernel(shape, target, lines))
                seconds, memory, report = measure("check", path, "--target", target)
                result = report.splitlines()[-1]
                print(f"{shape.__name__:<14}{target:<9}{lines:>8}{seconds:>8.1f}{memory:>6.0f}  {result}", flush=True)


if __name__ == "__main__":
    main()
