"""The main loop under random plans, on every chip and for every kind of product. All runs are emulated.

python -m bench.loops [--count 200] [--seed 0] [--target CHIP]

Each kernel runs on one ragged tile. It must give NumPy's values, with no bank conflict and no finding, whether static
or in a run that tracks what is in flight.
"""

import argparse
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import wavesmith as ws
from wavesmith.compiler.kernels.builder import OutOfRegisters
from wavesmith.compiler.kernels.chain import Chain, Step
from wavesmith.compiler.kernels.gemm import build_plan, plans
from wavesmith.compiler.kernels.launching import prepare
from wavesmith.compiler.kernels.tiling import BUFFERS, Plan
from wavesmith.judge.checker import check_listing
from wavesmith.judge.checker.emulated import check_run
from wavesmith.judge.emulator.launch import launch
from wavesmith.judge.profiler.banks import Conflicts
from wavesmith.judge.verify.kernel_reference import wrong_results
from wavesmith.judge.verify.kernel_samples import sample
from wavesmith.language.operation import Operation
from wavesmith.targets import AMD_TARGETS

CHIPS = [*(each.name for each in AMD_TARGETS), *["gfx942", "gfx950", "gfx950", "gfx950", "gfx1200"]]
PRODUCTS = [
    *({"dtype": dtype} for dtype in ("f16", "bf16", "i8", "bf8,fp8")),
    *({"dtype": dtype, "scaled": "mx"} for dtype in ("fp4", "fp8", "bf8,fp4", "fp4,fp8")),
    *({"dtype": dtype, "scaled": scaled} for dtype in ("fp8", "i8") for scaled in ("group", "group,block", "block")),
]
LAYOUTS = [("x", "halves"), ("x", "halves"), ("gate - up", "halves"), ("gate - up", "interleaved")]


def kernel_of(operation: Operation, plan: Plan) -> ws.Kernel:
    return ws.Kernel(Chain(operation, (Step(build_plan(operation, operation.streamed, "loop", plan)),)))


def faults(kernel: ws.Kernel, size: tuple[int, int, int]) -> list[str]:
    operation, listing = kernel._built.operation, kernel._listing
    factors, values = sample(operation, *size)
    call, conflicts = prepare(kernel._built, factors, values), Conflicts(operation.target)
    found = list(map(str, check_run(listing, call.arguments, call.grid, kernel.threads, None, 0, check_listing)))
    if found:
        return found
    launch(listing, call.arguments, call.grid, kernel.threads, on_lds=conflicts)
    start = kernel.asm.splitlines().index(".Lloop:")  # before it, the parts of a piece that K cuts may conflict
    lines = (each.line for each in listing.instructions if conflicts.by_address[each.address])
    found += [f"a bank conflict at line {line}" for line in lines if line > start]
    return found + wrong_results(operation, factors, values, call.results)


def cases(draw: random.Random, chips: list[str], most_results: int = 256 * 256) -> Iterator[tuple[str, ws.Kernel]]:
    while True:
        chip, (expression, layout) = draw.choice(chips), draw.choice(LAYOUTS)
        options: dict[str, Any] = {
            "gate_layout": layout,
            "wave": draw.choice([None, None, 64]),
            **draw.choice(PRODUCTS),
        }
        try:
            operation = ws.gemm(expression, chip, **options)._built.operation
        except ws.Error:  # the chip has no such product
            continue
        offered = [plan for plan in plans(operation) if plan.tiling.rows * plan.tiling.columns <= most_results]
        plan = replace(draw.choice(offered), buffers=draw.choice([None, *BUFFERS]))
        plan = replace(plan, aligned_scales=plan.tiling.waves > 2)
        with suppress(OutOfRegisters):
            tiling = plan.tiling
            shape = f"{tiling.tile} in {tiling.waves} waves, {plan.stages} stages, {plan.ahead} ahead, {plan.buffers}"
            yield f"{chip} {expression} {options} {shape}", kernel_of(operation, plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", action="append")
    options, failed = parser.parse_args(), 0
    draw = random.Random(options.seed)
    for label, kernel in islice(cases(draw, options.target or CHIPS), options.count):
        rows, columns, depth = kernel.tile
        size = draw.randint(rows // 2, rows), draw.randint(columns // 2, columns), draw.randint(0, 7 * depth)
        if found := faults(kernel, size):
            failed += 1
            print(f"{label} at {size}: {found[0]}", flush=True)
    print(f"emulated: {options.count - failed} of {options.count} kernels are right")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
