"""Sweep every one-input function over all 2^32 inputs, and write the accuracy table.

`--device cuda` emulates on an NVIDIA GPU, and also sweeps the PTX code on it. On a machine with no LLVM, give it the
folder that `--listings FOLDER --prepare` filled elsewhere.
"""

import argparse
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import wavesmith as ws
from wavesmith.language.functions import FUNCTIONS, public_functions
from wavesmith.verify import Report

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
AMD, NVIDIA = "gfx942", "sm_90"
PRECISIONS = ("fast", "standard", "accurate")
ONE_INPUT = [
    name for name in public_functions() if set(FUNCTIONS[name].parameters[1:]) <= FUNCTIONS[name].defaults.keys()
]


class Sweep(NamedTuple):
    function: str
    target: str
    precision: str


def run(sweep: Sweep, options: argparse.Namespace) -> Report:
    start, chosen = time.monotonic(), {}
    if sweep.target == AMD and options.listings:
        chosen["listing"] = options.listings / f"{sweep.function}-{sweep.precision}.json"
    if not options.prepare:
        chosen |= {"exhaustive": True, "device": options.device, "push": sweep.target == AMD}
    report = ws.compile(f"{sweep.function}(x)", sweep.target, precision=sweep.precision).verify(**chosen)
    print(*sweep, cell(report), f"{time.monotonic() - start:.0f} s", *[report] * (not report.ok), flush=True)
    return report


def cell(report: Report) -> str:
    if not report.ok:
        return f"**fails** at {report.worst.inputs['x']:.9g}"
    return f"{report.error_over_bound:.3f} at {report.worst.inputs['x']:.9g}" if report.error_over_bound else "exact"


def table(reports: Mapping[Sweep, Report], target: str) -> str:
    rows = [["Function", *(f"`{precision}`" for precision in PRECISIONS)], ["---"] * (1 + len(PRECISIONS))]
    rows += [[f"`{name}`", *(cell(reports[Sweep(name, target, each)]) for each in PRECISIONS)] for name in ONE_INPUT]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page(reports: Mapping[Sweep, Report]) -> str:
    text = f"""# Accuracy

Each cell is the worst error over all 2^32 inputs, f32 in and out, as a share of the function's
[bound](functions.md), and the input that gives it. A share of 1 is the most allowed: 6u·max(|ref|, 1) for an
activation, with u = 2^-24, and 8 ULP at `accurate`. `python -m bench.accuracy --device cuda` writes this page.

## {AMD}, emulated

AMD promises its transcendentals to 1 ULP, not to the bit. So every input runs with them correctly rounded, and again
with each kind 1 ULP off, in every combination of directions. To repeat one cell:

```sh
wavesmith verify "gelu(x)" --target {AMD} --precision standard --exhaustive --push
```

{table(reports, AMD)}"""
    if gpu := next((report.label for sweep, report in reports.items() if sweep.target == NVIDIA), None):
        text += f"\n## {NVIDIA}, on an {gpu}\n\nThe PTX code, run on the GPU itself.\n\n{table(reports, NVIDIA)}"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="sweep only these, and write nothing")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="sweeps that share the GPU, 8 GB each")
    parser.add_argument("--listings", type=Path, metavar="FOLDER")
    parser.add_argument("--prepare", action="store_true", help="only save the listings")
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args()
    if options.listings:
        options.listings.mkdir(parents=True, exist_ok=True)
    targets = [AMD, NVIDIA] if options.device == "cuda" and not options.prepare else [AMD]
    names = options.functions or ONE_INPUT
    sweeps = [Sweep(name, target, precision) for precision in PRECISIONS for target in targets for name in names]
    with ThreadPoolExecutor(options.at_once) as threads:
        reports = dict(zip(sweeps, threads.map(lambda sweep: run(sweep, options), sweeps), strict=True))
    if not (options.prepare or options.functions):
        options.page.write_text(page(reports))
    return not all(reports.values())


if __name__ == "__main__":
    sys.exit(main())
