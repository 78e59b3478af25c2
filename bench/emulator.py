"""How quick the emulator is, in CPU time, each case beside NumPy doing the same maths. Every result is checked.

Run: python -m bench.emulator [TARGET...]
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import wavesmith as ws
from wavesmith.targets import AMD_TARGETS

VALUES = 4_000_000


def timed(work: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


def fragment_row(target: str) -> str:
    x = np.random.default_rng(0).standard_normal(VALUES, np.float32)
    compiled = ws.compile("gelu(x)", target)
    compiled.run(x=x[:1])  # assembles it
    got, seconds = timed(partial(compiled.run, x=x))
    want, plain = timed(partial(gelu, x.astype(float)))
    np.testing.assert_allclose(got, want, atol=1e-5)
    return f"gelu {seconds / VALUES * 1e9:3.0f} ns a value ({seconds / plain:.1f}× NumPy's float64)"


def gemm_row(target: str, size: int) -> str:
    a, w = np.random.default_rng(0).integers(-4, 5, (2, size, size)).astype(np.float16)
    kernel = ws.gemm("x", target=target, dtype="f16", out="f32")
    kernel.run(a[:1], w[:1])  # assembles it
    got, seconds = timed(partial(kernel.run, a, w))
    want, plain = timed(partial(np.matmul, a.astype(float), w.astype(float).T))
    np.testing.assert_array_equal(got, want)
    return f"GEMM {size}³ {seconds:5.2f} s ({seconds / plain:4.0f}× BLAS)"


def main() -> None:
    for target in sys.argv[1:] or [target.name for target in AMD_TARGETS]:
        print(f"{target:8}", fragment_row(target), gemm_row(target, 256), gemm_row(target, 1024), sep="  ", flush=True)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{megabytes:.0f} MB at the process's peak")


if __name__ == "__main__":
    main()
