"""Sweep every one-input function over all 2^32 inputs, and write the accuracy table.

`--device cuda` emulates on an NVIDIA GPU, and also sweeps the PTX code on it. On a machine with no LLVM, give it the
folder that `--listings FOLDER --prepare` filled elsewhere. The functions in FAITHFUL still need LLVM, for their fits.
"""

import argparse
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import wavesmith as ws
from bench.matrix import markdown_table
from wavesmith.gpu import cuda
from wavesmith.judge.verify import Report
from wavesmith.judge.verify.fragments import verify_subject
from wavesmith.judge.verify.samples import Effort
from wavesmith.judge.verify.saved import find_listing
from wavesmith.judge.verify.subject import Subject, marked
from wavesmith.language.functions import FUNCTIONS, public_functions

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
AMD, NVIDIA = "gfx942", "sm_90"
PRECISIONS = ("fast", "standard", "accurate")
DENSE = Effort(random=2**18, per_exponent=2**7, whole_16_bit_rounds=0)
FAILS = "**fails**"
FAITHFUL = [*((name, "fp8") for name in ("gelu", "silu", "tanh", "sigmoid")), ("gelu", "bf16"), ("tanh", "bf16")]
NOT_FINITE = 2**24  # of the inputs
ONE_INPUT = [
    name for name in public_functions() if set(FUNCTIONS[name].parameters[1:]) <= FUNCTIONS[name].defaults.keys()
]


class Sweep(NamedTuple):
    function: str
    target: str
    precision: str
    out: str = "f32"


def run(sweep: Sweep, options: argparse.Namespace) -> str:
    """A cell of the table."""
    start, chosen = time.monotonic(), {}
    compiled = ws.compile(f"{sweep.function}(x)", sweep.target, precision=sweep.precision, out=sweep.out)
    if sweep.target == AMD and options.listings:
        chosen["listing"] = options.listings / f"{sweep.function}-{sweep.precision}-{sweep.out}.json"
    if options.prepare:
        return cell(compiled.verify(**chosen))
    report = compiled.verify(exhaustive=True, device=options.device, **chosen)
    text = cell(report)
    if sweep.precision == "output" and report.ok:
        text = "faithful" if report.unproved <= NOT_FINITE else f"{FAILS}: {report.unproved:,} are unproved"
    if fragment := compiled._fragment:
        subject = Subject(fragment, find_listing(marked(fragment.asm), fragment.target, chosen.get("listing")))
        if subject.pushes():
            pushed = verify_subject(compiled._program, subject, DENSE)
            text += f" ({pushed.error_over_bound:.2f})" if pushed.ok else f" ({cell(pushed)})"
    print(*sweep, f"{time.monotonic() - start:.0f}s", text, flush=True)
    return text


def cell(report: Report) -> str:
    place = f"at {report.worst.inputs['x']:.9g}"
    if not report.ok:
        return f"{FAILS} {place}"
    return f"{report.error_over_bound:.3f} {place}" if report.error_over_bound else "exact"


def table(cells: Mapping[Sweep, str], target: str) -> str:
    rows = [[f"`{name}`", *(cells[Sweep(name, target, each)] for each in PRECISIONS)] for name in ONE_INPUT]
    exact = [row for row in rows if set(row[1:]) == {"exact"}]
    heading = ["Function", *(f"`{precision}`" for precision in PRECISIONS)]
    inexact = markdown_table(heading, (row for row in rows if row not in exact))
    return f"{inexact}\nExact at each precision: {', '.join(row[0] for row in exact)}.\n"


def page(cells: Mapping[Sweep, str], gpu: str) -> str:
    text = f"""# Accuracy

Each cell is the worst error over all 2^32 inputs, f32 in and out, as a share of the function's
[bound](functions.md), and the input that gives it. A share of 1 is the most allowed: 6u·max(|ref|, 1) for an
activation, with u = 2^-24, and 8 ULP at `accurate`. `python -m bench.accuracy --device cuda` writes this page.

Where `exp`, `exp2` and `sqrt` reach 1, the hardware has flushed a subnormal, which their bounds allow for exactly.
The cells of `sin` and `cos` leave out the angles at which their [bound](functions.md#sin-and-cos) proves nothing.

## {AMD}, emulated

The sweep rounds each transcendental correctly, but AMD promises them only to 1 ULP. The share in brackets is the worst
of about a million sampled inputs with each kind 1 ULP off, in either direction. This repeats one cell, and with
`--push` it tries those errors on every input too:

```sh as-f16
wavesmith verify "gelu(x)" --target {AMD} --precision standard --exhaustive
```

{table(cells, AMD)}"""
    if gpu:
        text += f"\n## {NVIDIA}, on an {gpu}\n\nThe PTX code, run on the GPU itself.\n\n{table(cells, NVIDIA)}"
    targets = [AMD, NVIDIA] if gpu else [AMD]
    rows = (
        [f"`{name}`", out, *(cells[Sweep(name, each, "output", out)] for each in targets)] for name, out in FAITHFUL
    )
    return f"""{text}
## At `output`

Whether the packed result is the reference rounded down or up, on every finite input.

{markdown_table(["Function", "Output", *targets], rows)}"""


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
    sweeps += [Sweep(name, target, "output", out) for target in targets for name, out in FAITHFUL if name in names]
    with ThreadPoolExecutor(options.at_once) as threads:
        cells = dict(zip(sweeps, threads.map(lambda sweep: run(sweep, options), sweeps), strict=True))
    if not (options.prepare or options.functions):
        options.page.write_text(page(cells, cuda.device_name() if NVIDIA in targets else ""))
    return any(FAILS in text for text in cells.values())


if __name__ == "__main__":
    sys.exit(main())
