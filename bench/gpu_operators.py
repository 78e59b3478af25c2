"""wt.linear on the layers of Llama-3-8B and GPT-2, as time over that of the fastest peer in the same run.

python -m bench.gpu_operators [layers] [gelu] [to_fp8] [fp8] [fp8_fast] [fp8_blocks] [gate_backward] [experts]

Each contender is a CUDA graph that cycles through more weights than the cache holds. Every result is checked first.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import groupby
from statistics import geometric_mean

import torch

from bench import gpu_products as products
from bench.gpu_timing import in_turns
from bench.gpu_torch import SHAPES, captured, on_device
from bench.gpu_workers import measured

ROWS = (1, 16, 33, 64, 128, 256, 512, 2048, 8192)
OUTPUT, UP, DOWN = (4096, 4096), (14336, 4096), (4096, 14336)  # N and K
GPT2_OUTPUT, GPT2_UP, GPT2_DOWN = (768, 768), (3072, 768), (768, 3072)
ROUNDS, SAMPLE_SECONDS = 7, 0.01
FAITHFUL_FP8 = 0.03  # by norm. Rounding to nearest gives 0.026


def _at_every_m(make: Callable, *layers: tuple[int, int]) -> list[tuple]:
    return [(make, m, *layer) for layer in layers for m in ROWS]


SECTIONS = {
    "layers": _at_every_m(products.residual, OUTPUT, DOWN, GPT2_OUTPUT, GPT2_DOWN) + _at_every_m(products.gate, UP),
    "gelu": _at_every_m(products.gelu_to_bf16, UP, GPT2_UP),
    "to_fp8": [(products.gelu_to_fp8, *shape) for shape in SHAPES],
    "fp8": _at_every_m(products.fp8_by_rows, OUTPUT, UP, DOWN),
    "fp8_fast": _at_every_m(products.fp8_by_rows_fast, OUTPUT, UP, DOWN),
    "fp8_blocks": _at_every_m(products.fp8_by_blocks, OUTPUT, UP, DOWN),
    "gate_backward": [(products.gate_backward, 4096, *UP)],
    "experts": [(products.experts, m, 768, 2048) for m in (512, 8192, 32768)],
}


def error(result: torch.Tensor | tuple, want: torch.Tensor) -> float:
    got = torch.stack(result) if isinstance(result, tuple) else result
    return float((got.float() - want).norm() / want.norm())


def graph_of(call: Callable, weights: list) -> Callable:
    return captured([partial(call, w) for w in weights])


def prepare(make: Callable, *shape: int) -> Callable[[], tuple[dict, dict]]:
    """Measuring gives each contender's seconds and error. A bare product is a peer in time alone."""
    torch.manual_seed(0)
    product = make(*shape)
    work, want = product.ours | product.peers, product.reference(product.weights[0])
    errors = {name: error(call(product.weights[0]), want) for name, call in work.items() if name != "bare"}
    of_peers = [errors[name] for name in product.peers if name in errors]
    allowed = 1.05 * min(of_peers) if of_peers else FAITHFUL_FP8
    assert all(errors[name] <= allowed for name in product.ours), (make.__name__, shape, errors)
    shown = {name: errors[name] for name in product.ours} | ({"peer": min(of_peers)} if of_peers else {})
    del want
    torch.cuda.empty_cache()  # the other processes need it

    def measure() -> tuple[dict, dict]:
        graphs = {name: graph_of(call, product.weights) for name, call in work.items()}
        times = in_turns(graphs, on_device, ROUNDS, SAMPLE_SECONDS)
        ours = {name: times[name] / len(product.weights) for name in product.ours}
        return ours | {"peer": min(times[name] for name in product.peers) / len(product.weights)}, shown

    return measure


def report(section: str, results: list[tuple[dict, dict]]) -> None:
    print(section)
    rows = list(zip(SECTIONS[section], results, strict=True))
    for name in [each for each in results[0][0] if each != "peer"]:
        for (make, n, k), group in groupby(rows, lambda row: (row[0][0], *row[0][2:])):
            cells = (f"{case[1]}: {t[name] / t['peer']:.2f} ({t[name] * 1e6:.1f})" for case, (t, _) in group)
            print(f"  {name}, {make.__name__} {n} x {k}  ", " | ".join(cells))
        ratios = [times[name] / times["peer"] for times, _ in results]
        print(f"  {name}: mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")
    means = {name: geometric_mean(errors[name] for _, errors in results) for name in results[0][1]}
    print("  error against f32:", ", ".join(f"{name} {each:.3e}" for name, each in means.items()), flush=True)


def main() -> None:
    sections = sys.argv[1:] or list(SECTIONS)
    if not set(sections) <= set(SECTIONS):
        sys.exit(f"error: the sections are {', '.join(SECTIONS)}")
    results = iter(measured([partial(prepare, *case) for section in sections for case in SECTIONS[section]], 3))
    print(torch.cuda.get_device_name(), f"torch {version('torch')}. Cells are M: ratio (microseconds)", sep=", ")
    for section in sections:
        report(section, [next(results) for _ in SECTIONS[section]])


if __name__ == "__main__":
    main()
