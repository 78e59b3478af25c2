"""How long one MLP makes its user wait, each contender in a process of its own, from empty caches.

python -m bench.gpu_waiting
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
import torch._dynamo  # every compiled model needs it, so no contender is charged for it
from torch import nn

import wavesmith.torch as wt
from bench.gpu_torch import show

WIDTH, MOST_ROWS = 1024, 8192


def with_operator(model: nn.Sequential) -> nn.Module:
    fused = wt.Linear(WIDTH, 4 * WIDTH, "gelu_erf(x + bias)", device="cuda", dtype=torch.bfloat16)
    return nn.Sequential(fused, model[2])


def wait_for(name: str, wrap: Callable, folder: str) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    model = wrap(model.to("cuda", torch.bfloat16))

    @torch.no_grad()
    def call(rows: int) -> float:
        x = torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16)
        torch.cuda.synchronize()
        start = time.perf_counter()
        model(x)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    sizes = [call(MOST_ROWS - MOST_ROWS // 16 * number + number) for number in range(16)]
    later = median(call(MOST_ROWS + 100 + number) for number in range(16))
    show(name, {"first call, s": sizes[0], "16 sizes, s": sum(sizes), "each new size, ms": later * 1e3})


def main() -> None:
    for name, wrap in {"torch.compile": torch.compile, "wt.optimize": wt.optimize, "wt.Linear": with_operator}.items():
        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context("fork").Process(target=wait_for, args=(name, wrap, folder))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"error: {name} failed")
    print(torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
