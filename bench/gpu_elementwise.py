"""The PTX kernel on an NVIDIA GPU: bf16 gelu to fp8, beside a device copy. Needs the `cuda` extra.

python -m bench.gpu_elementwise
"""

import sys

import numpy as np

import wavesmith as ws
from bench.gpu_timing import seconds
from wavesmith.formats import BF16, E4M3FN
from wavesmith.gpu import cuda

COUNT = 16384 * 28672
GOAL = 0.90


def check(x: np.ndarray, codes: np.ndarray) -> None:
    exact = x.view(BF16.dtype).astype(np.float64)
    want = 0.5 * exact * (1 + np.tanh(np.sqrt(2 / np.pi) * (exact + 0.044715 * exact**3)))
    np.testing.assert_allclose(codes.view(E4M3FN.dtype).astype(np.float64), want, rtol=2**-4 + 2e-3, atol=3e-3)


def main() -> int:
    name = cuda.device_name()
    import cupy

    target = f"sm_{min(int(cupy.cuda.Device().compute_capability), 90)}"
    normal = cupy.random.default_rng(0).standard_normal(COUNT, dtype=cupy.float32)
    x = (normal.view(cupy.uint32) >> 16).astype(cupy.uint16)
    copy, codes = cupy.empty_like(x), cupy.empty(COUNT, cupy.uint8)
    work = {"device copy": lambda: copy.data.copy_from_device_async(x.data, x.nbytes)}
    for precision in ("standard", "fast", 2e-3):
        kernel = ws.compile("gelu(x)", target, out="fp8", formats={"x": "bf16"}, precision=precision)._code
        work[f"gelu, {precision}"] = lambda kernel=kernel: cuda.launch(kernel, [x], [codes])
        codes.fill(0xFF)
        work[f"gelu, {precision}"]()
        check(x[::1009].get(), codes[::1009].get())

    times = seconds(work, cupy.cuda.Device().synchronize)
    rates = {label: (x.nbytes + (x if "copy" in label else codes).nbytes) / time for label, time in times.items()}
    print(f"bf16 to fp8, 16384 x 28672, on the {name}")
    for label, rate in rates.items():
        print(f"{label:16} {times[label] * 1e3:6.3f} ms {rate / 1e12:5.2f} TB/s {rate / rates['device copy']:7.1%}")
    return int(rates["gelu, standard"] < GOAL * rates["device copy"])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ws.Error as error:
        sys.exit(f"error: {error}")
