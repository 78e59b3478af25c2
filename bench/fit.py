"""What a tolerance saves over `fast`: modelled cycles for 8 elements, the emulated error, and the time to fit.

python -m bench.fit [--target NAME]
"""

import argparse
import time
from statistics import geometric_mean, median

import wavesmith as ws

TOLERANCES = (1e-2, 2e-3, 1e-4)
BUILT_IN = ("gelu(x)", "gelu_erf(x)", "silu(x)", "mish(x)", "sigmoid(x)", "tanh(x)", "softplus(x)", "dgelu(x)")
WRITTEN_OUT = (
    "x * sigmoid(1.702 * x)",
    "x * tanh(log(1 + exp(x)))",
    "x * tanh(exp(x))",
    "x * sigmoid(x + 1)",
    "x * tanh(x)",
    "x / sqrt(1 + x * x)",
    "tanh(x) * 0.5 + 0.5",
    "30 * tanh(x / 30)",
    "1 / (1 + exp(-1.5 * x))",
    "1 - exp(-exp(x))",
    "sigmoid(2 * x + 1)",
)


def fit(expression: str, target: str, tolerance: float, **options: str) -> tuple[int, float]:
    """Cycles, and the seconds of CPU that compiling took."""
    start = time.process_time()
    compiled = ws.compile(expression, target, precision=tolerance, **options)
    seconds = time.process_time() - start
    report = compiled.verify()
    if not report.ok:
        raise SystemExit(str(report))
    return compiled.cycles, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="gfx942")
    target = parser.parse_args().target
    print(f"Modelled cycles for 8 elements on {target}, setup included. Every fit verifies (emulated).\n")
    print(f"| | `fast` | {' | '.join(f'{each:g}' for each in TOLERANCES)} | `fast` over {TOLERANCES[0]:g} |")
    print(f"|---|{'--:|' * (len(TOLERANCES) + 2)}")
    ratios, times = {}, []
    for expression in BUILT_IN + WRITTEN_OUT:
        fast = ws.compile(expression, target, precision="fast").cycles
        cycles, seconds = zip(*(fit(expression, target, tolerance) for tolerance in TOLERANCES), strict=True)
        times += seconds
        ratios[expression] = fast / cycles[0]
        print(f"| `{expression}` | {fast} | {' | '.join(map(str, cycles))} | {ratios[expression]:.2f} |")
    own = [ratios[expression] for expression in WRITTEN_OUT]
    print(f"\nWith no recipe of their own: {geometric_mean(own):.2f} (geometric mean), {min(own):.2f} at the least.")
    fast = ws.compile("gelu(x)", target, out="fp8", precision="fast").cycles
    print(f"gelu to fp8 at 2e-3: {fit('gelu(x)', target, 2e-3, out='fp8')[0]} cycles, and {fast} at `fast`.")
    print(f"Seconds of CPU for a fit: {median(times):.1f} (median), {max(times):.1f} at the most.")


if __name__ == "__main__":
    main()
