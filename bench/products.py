"""Random GEMM requests against NumPy, on ragged shapes with exact buffers. All runs are emulated.

python -m bench.products [--count N] [--seed N] [--target CHIP]

A request mixes formats, scales, transposed operands, groups, a split of K, a tile and an epilogue. Its kernel must have
no finding, statically or in a run that tracks what is in flight, and must give right values. A request that the chip
cannot do must be refused with a way out.
"""

import argparse
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

import wavesmith as ws
from wavesmith.compiler.kernels.launching import prepare
from wavesmith.judge.checker.watching import RunWatcher
from wavesmith.judge.emulator.launch import launch
from wavesmith.judge.verify.kernel_reference import wrong_results
from wavesmith.judge.verify.kernel_samples import sample
from wavesmith.targets import AMD_TARGETS, Feature, find_target

CHIPS = [each.name for each in AMD_TARGETS]
EPILOGUES: list[tuple[str, dict[str, Any]]] = [
    ("x", {}),
    ("x * t + b + r", {"rows": "t", "cols": "b", "out": "bf16"}),
    ("gate * up + b", {"cols": "b", "amax": True}),
    ("gate - up, up", {"gate_layout": "interleaved"}),
    ("x + b", {"cols": "b", "quantize": "mx", "out": "fp4"}),
    ("x * t", {"rows": "t", "quantize": "group", "out": "fp8"}),
    ("x + row()", {"quantize": "token", "out": "i8", "scale_layout": "columns"}),
    ("h = x + r; h, row_sum(h * h), logsumexp(x)", {"out": "bf16,f32,f32"}),
    ("rms_norm(x, 1e-6) * g", {"cols": "g", "quantize": "group", "out": "fp8", "scale_layout": "columns"}),
    ("x, col_sum(x * t), 2 * b", {"rows": "t", "cols": "b"}),
    ("y = rms_norm(x, 1e-6) * g; grad(y, x, dy), grad(y, g, dy)", {"cols": "g"}),
    ("x - col_sum(x) / 8, row_max(x)", {}),
    ("rope(x, cos, sin, head=16)", {}),
]
_WAY_OUT = re.compile(r"; (use|quantise) |fits$")


@dataclass(frozen=True)
class Request:
    expression: str
    target: str
    options: dict[str, Any]
    size: tuple[int, int, int]
    batched: str  # the factors that have two batches

    def __str__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        batches = f", batches of {' and '.join(self.batched)}" * bool(self.batched)
        return f"ws.gemm({self.expression!r}, {self.target!r}{options}) at {self.size}{batches}"


def requests(seed: int, chips: Sequence[str], is_small: bool = False) -> Iterator[Request]:
    """`is_small` keeps to kernels that are quick to build."""
    rng = random.Random(seed)
    while True:
        target, (expression, epilogue) = rng.choice(chips), rng.choice(EPILOGUES)
        options = _factors(rng, target) | epilogue
        options |= {"transposed": rng.choice([None, None, "a", "w", "a,w"])} if options.get("scaled") != "mx" else {}
        options |= {"grouped": rng.random() < 0.35, "split_k": rng.choice([None, None, None, 2, 3, 4, 9, 23])}
        options |= _tile(rng, options, is_small)
        if find_target(target).has(Feature.WAVE32) and target != "gfx1250" and rng.random() < 0.2:
            options["wave"] = 64
        m, n = (rng.choice([rng.randint(1, 20), rng.randint(1, 80 if is_small else 300), 48]) for _ in range(2))
        n += -n % 16 * ("rope" in expression)
        k = rng.choice([rng.randint(0, 40), rng.randint(40, 700), rng.randint(200, 700), 128 * rng.randint(1, 6)])
        batched = "" if options["grouped"] else rng.choice(["", "", "a", "w", "aw"])
        yield Request(expression, target, {name: each for name, each in options.items() if each}, (m, n, k), batched)


def _factors(rng: random.Random, target: str) -> dict[str, Any]:
    """Nearly always what the chip can multiply."""
    chip, is_reckless = find_target(target), rng.random() < 0.05
    kinds = [("f16", None), ("bf16", None), ("i8", None)]
    if chip.has(Feature.MFMA) or chip.has(Feature.WMMA) or is_reckless:
        kinds += [("i8", "group")]
    if chip.has(Feature.CVT_FP8) or is_reckless:
        kinds += [("bf8,fp8", None), ("fp8", "group"), ("fp8,bf8", "group,block"), ("fp8", "block")]
    if chip.has(Feature.CVT_SCALE_PK) or is_reckless:
        kinds += [("fp4", "mx"), ("fp8", "mx"), ("bf8,fp4", "mx"), ("fp4,fp8", "mx")]
    return dict(zip(("dtype", "scaled"), rng.choice(kinds), strict=True))


def _tile(rng: random.Random, options: dict[str, Any], is_small: bool) -> dict[str, Any]:
    if not is_small and rng.random() < 0.3:
        return {"shape": rng.choice([(16, 4096, 4096), (4096, 4096, 4096)])} if rng.random() < 0.3 else {}
    row_bytes = 128 if options["scaled"] else rng.choice([64, 128])
    depth = row_bytes * 2 if options["dtype"] == "fp4" else row_bytes // (2 if "16" in options["dtype"] else 1)
    rows, columns = (rng.choice(sides if is_small else [*sides, 64, 128]) for sides in ([16, 32], [32, 64]))
    return {"tile": (rows, 128 if options.get("quantize") == "group" else columns, depth)}


def faults(request: Request) -> list[str] | None:
    """None if the request is rightly refused."""
    try:
        kernel = ws.gemm(request.expression, request.target, **request.options)
    except ws.Error as refusal:
        return None if _WAY_OUT.search(str(refusal)) else [f"refused with no way out: {refusal}"]
    chain, listing = kernel._built, kernel._listing
    factors, values = sample(chain.operation, *request.size)
    factors[:2] = [_twice(each) if name in request.batched else each for name, each in zip("aw", factors, strict=False)]
    if request.batched:  # or a row vector of [2, 1] would be read as one value for each batch
        values = {name: each[None] if each.ndim else each for name, each in values.items()}
    call, found = prepare(chain, factors, values), list(map(str, ws.check(kernel.asm, wave=listing.target.wave)))
    try:
        for built, grid in zip(chain.launches, call.grids, strict=True):
            watcher = RunWatcher(listing, listing.kernels[built.name])
            races = launch(listing, call.arguments, grid, built.threads, kernel=built.name, watcher=watcher)
            found += [*(race.message for race in races), *map(str, watcher.found.values())]
    except ws.Error as stray:
        return [*found, str(stray)]
    return found + wrong_results(chain.operation, factors, values, call.results)


def _twice(factor: Any) -> Any:
    """Two batches that differ."""
    return tuple(map(_twice, factor)) if isinstance(factor, tuple) else np.stack([factor, factor[::-1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", action="append", help="by default, every family's")
    options, counts = parser.parse_args(), Counter[str]()
    for request in islice(requests(options.seed, options.target or CHIPS), options.count):
        found = faults(request)
        counts["refused" if found is None else "wrong" if found else "right"] += 1
        if found:
            print(request, *found[:3], sep="\n  ", flush=True)
    print("emulated:", ", ".join(f"{counts[name]} {name}" for name in ("right", "refused", "wrong")))
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
