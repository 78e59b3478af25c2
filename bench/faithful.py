"""What `precision="output"` saves, beside clang and `fast`: modelled cycles for 8 elements, setup included.

python -m bench.faithful
"""

import time
from statistics import median

import wavesmith as ws
from bench import clang
from bench.cases import Case
from bench.matrix import markdown_table
from wavesmith.judge.listing import assemble
from wavesmith.judge.verify.cost import count_cycles, count_slots
from wavesmith.targets import Feature, find_target

TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1200")
ROWS = (
    *((expression, "fp8") for expression in ("gelu(x)", "silu(x)", "silu(x) * y", "tanh(x)", "sigmoid(x)")),
    ("gelu(x * alpha + y)", "fp8"),
    ("gelu(x)", "bf16"),
    ("silu(x) * y", "bf16"),
)


def measure(target: str, seconds: list[float]) -> str:
    """A table. The time of each compilation is added to `seconds`."""
    converts = find_target(target).has(Feature.CVT_FP8)  # else clang has no pack to compare with
    cases = [Case(target, expression, out=out) for expression, out in ROWS if converts or out != "fp8"]
    rows = []
    for case, forms in clang.compile_cases(cases).items():
        start = time.process_time()
        ours = ws.compile(case.expression, **case.options("output"))
        seconds.append(time.process_time() - start)
        if not (report := ours.verify()).ok:
            raise SystemExit(str(report))
        fast = ws.compile(case.expression, **case.options("fast"))
        theirs = min((assemble(form.body, find_target(target)) for form in forms), key=count_cycles)
        cycles, slots = count_cycles(theirs), f"{ours.slots} / {count_slots(theirs.instructions)}"
        rows.append([f"`{case.label}`", ours.cycles, fast.cycles, cycles, f"{cycles / ours.cycles:.2f}", slots])
    return markdown_table([target, "`output`", "`fast`", "clang", "clang over `output`", "Slots, ours / clang"], rows)


def main() -> None:
    print("Modelled cycles for 8 elements, setup included. Each row at `output` verifies (emulated).\n")
    seconds: list[float] = []
    for target in TARGETS:
        print(measure(target, seconds), flush=True)
    print(f"Seconds of CPU to compile: {median(seconds):.1f} (median), {max(seconds):.1f} at most.")


if __name__ == "__main__":
    main()
