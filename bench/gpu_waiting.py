"""How long one MLP makes its user wait, each contender in a process of its own, from empty caches.

python -m bench.gpu_waiting [rising] [falling]

The batch sizes come in that order. The 16 include the first call.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch
import torch._dynamo  # every compiled model needs it, so no contender is charged for it
from torch import nn

import wavesmith.torch as wt
from bench.gpu_torch import show

WIDTH = 1024
SIZES = (1, 2, 5, 8, 16, 33, 64, 100, 128, 256, 500, 777, 1024, 2048, 4099, 8192)


def with_operator(model: nn.Sequential) -> nn.Module:
    fused = wt.Linear(WIDTH, 4 * WIDTH, "gelu_erf(x + bias)", device="cuda", dtype=torch.bfloat16)
    return nn.Sequential(fused, model[2])


def wait_for(name: str, wrap: Callable, sizes: Sequence[int], folder: str) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    model, start = model.to("cuda", torch.bfloat16), time.perf_counter()
    model = wrap(model)
    wrapping = time.perf_counter() - start

    @torch.no_grad()
    def call(rows: int) -> float:
        x = torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16)
        torch.cuda.synchronize()
        start = time.perf_counter()
        model(x)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    first, later = list(map(call, sizes)), median(call(rows + 3 * max(SIZES) // 7) for rows in SIZES)
    again = sum(map(call, sizes))
    times = {"wrapping, s": wrapping, "first call, s": first[0], "16 sizes, s": sum(first), "again, s": again}
    show(name, times | {"each new size, ms": later * 1e3})


def compare(sizes: Sequence[int]) -> None:
    for name, wrap in {"torch.compile": torch.compile, "wt.optimize": wt.optimize, "wt.Linear": with_operator}.items():
        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context("fork").Process(target=wait_for, args=(name, wrap, sizes, folder))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"error: {name} failed")


def main() -> None:
    orders = {"rising": SIZES, "falling": SIZES[::-1]}
    if not set(sys.argv[1:]) <= set(orders):
        sys.exit(f"error: the orders are {', '.join(orders)}")
    for order in sys.argv[1:] or orders:
        print(order, "sizes", flush=True)
        compare(orders[order])
    print(torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
