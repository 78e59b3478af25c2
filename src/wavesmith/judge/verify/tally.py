"""Judge results and keep the score: how many, how many missed, and the worst. NumPy's and CuPy's arrays both work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wavesmith.formats import I32, Format
from wavesmith.judge.verify.acceptance import Acceptance, Accepted
from wavesmith.judge.verify.freedoms import is_approximate
from wavesmith.judge.verify.integers import accept_integers
from wavesmith.judge.verify.packs import Verdict, judge, keeps_one_ulp, packed
from wavesmith.judge.verify.report import Breach, Case, Report
from wavesmith.judge.verify.review import reviewed
from wavesmith.judge.verify.rounding import to_grid
from wavesmith.judge.verify.slopes import check_derivatives
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.functions.definition import Array
from wavesmith.language.graph import Op, walk
from wavesmith.language.precision import ACCURATE_ULPS, OUTPUT
from wavesmith.language.program import Program

Push = Mapping[str, int]  # the ULPs by which each transcendental is made to err

# Ratios are ranked in steps, so that the last bit of a machine's float64 functions does not choose the worst case.
_STEPS = 10**6


@dataclass(frozen=True)
class Tally:
    tested: int = 0
    misses: int = 0
    worst: Case | None = None
    unproved: int = 0

    def __add__(self, later: "Tally") -> "Tally":
        """Of two cases that are equally bad, the earlier stays."""
        cases = [case for case in (self.worst, later.worst) if case]
        worst = max(cases, key=lambda case: case.error_over_bound, default=None)
        return Tally(self.tested + later.tested, self.misses + later.misses, worst, self.unproved + later.unproved)


class Judge:
    """Call its methods with NumPy's warnings off."""

    def __init__(self, program: Program, scalars_in_range: bool = True) -> None:
        """`scalars_in_range` is whether the code's contract assumes so, where its precision lets it."""
        self.program = program
        self._acceptance = Acceptance(program, scalars_in_range)

    def accept(self, values: Mapping[str, Array]) -> list[Accepted]:
        """`values` hold the inputs and scalars as arrays of any type that converts to float64."""
        # The product quiets signalling NaNs, which C's pow and fmin treat differently from the others.
        wide = {
            name: value if isinstance(value, Accepted) else value.astype(np.float64, copy=False).reshape(-1) * 1.0
            for name, value in values.items()
        }
        if self.program.arithmetic is I32:
            return accept_integers(self.program, wide)
        return [reviewed(self._acceptance, number, each, wide) for number, each in enumerate(self._acceptance(wide))]

    def verdicts(self, accepted: Sequence[Accepted], results: Sequence[Array]) -> list[Verdict]:
        return [
            judge(self.program, output, each, got.astype(np.float64))
            for output, each, got in zip(self.program.outputs, accepted, results, strict=True)
        ]

    def tally(
        self, values: Mapping[str, Array], accepted: Sequence[Accepted], results: Sequence[Array], push: Push
    ) -> Tally:
        total = Tally()
        for output, verdict in enumerate(self.verdicts(accepted, results)):
            ratio = verdict.ratio
            at = worst_place(ratio)
            if ratio[at] == 0:  # nothing stands out, so show an ordinary element
                at = int(np.fmin(np.abs(np.abs(accepted[output].reference) - 1.5), np.inf).argmin())
            inputs = {name: value.reshape(-1)[at % value.size] for name, value in values.items()}
            worst = self.case(inputs, output, float(results[output][at]), push)
            total += Tally(ratio.size, int((ratio > 1).sum()), worst, count_unproved(verdict))
        return total

    def case(self, inputs: Mapping[str, Any], output: int, got: float, push: Push) -> Case:
        """One result judged again by itself. `inputs` hold NumPy scalars of their own formats."""
        program, arrays = self.program, {name: np.array([value]) for name, value in inputs.items()}
        accepted = self.accept(arrays)[output]
        limits, ratio, _ = judge(program, program.outputs[output], accepted, np.array([got]))
        reference = np.clip(accepted.reference, accepted.stored.low, accepted.stored.high)
        want = packed(program, program.outputs[output], np.where(np.isnan(reference), accepted.stored.low, reference))
        fmt = program.outputs[output].fmt
        low, high = to_grid(limits.low, fmt, np.ceil), to_grid(limits.high, fmt, np.floor)
        formats = {leaf.attr: leaf.fmt for leaf in (*program.inputs, *program.scalars)}
        return Case(
            {name: float(value[0]) for name, value in arrays.items()},
            {name: _hexadecimal(value, formats[name]) for name, value in arrays.items()},
            dict(push),
            output,
            got,
            float(want[0]),
            float(accepted.reference[0]),
            float(low[0]),
            float(high[0]),
            on_the_grid(float(ratio[0])),
        )

    def report(self, tally: Tally, target: str, label: str, findings: Sequence[Breach] = (), **more: Any) -> Report:
        program = self.program
        assert tally.worst is not None
        formats = tuple(output.fmt.name for output in program.outputs)
        facts = (program.text, target, label, str(program.precision), formats, describe_bound(program))
        findings = (*check_derivatives(program), *findings)
        return Report(
            *facts, tally.tested, tally.misses, tally.worst, findings=findings, unproved=tally.unproved, **more
        )


def count_unproved(verdict: Verdict) -> int:
    """A result that misses even a wide interval is a miss."""
    return 0 if verdict.unproved is False else int((verdict.unproved & (verdict.ratio <= 1)).sum())


def on_the_grid(ratio: float) -> float:
    """Rounded up, so that a miss stays a miss."""
    return float(np.ceil(ratio * _STEPS) / _STEPS)


def worst_place(ratio: Array) -> int:
    """The first of the worst."""
    top = on_the_grid(float(ratio.max()))
    return int((ratio > top - 1 / _STEPS).argmax() if top < 2**20 else ratio.argmax())


def _hexadecimal(value: np.ndarray, fmt: Format) -> str:
    return f"0x{int(value.view(fmt.unsigned)[0]):0{fmt.bits // 4}x}"


def describe_bound(program: Program) -> str:
    if program.precision == OUTPUT:
        return "the reference, saturated, then rounded down or up, wherever f32 arithmetic keeps 14 bits of it"
    order = walk(program.roots)
    names = dict.fromkeys(value.attr for value in order if is_approximate(value) and program.arithmetic.is_float)
    if program.precision.tolerance:
        parts = [f"{program.precision}·max(|ref|, 1)"] if names else []
    elif program.precision.is_accurate:
        others = [name for name in names if name != "divide"]
        parts = [f"{', '.join(others)}: {ACCURATE_ULPS} ULP where that applies"] if others else []
        if "divide" in names:
            parts.append(f"divide: {'correctly rounded' if program.precision.rounds_quotients else '2.5 ULP'}")
    else:
        parts = [f"{name}: {FUNCTIONS[name].bound.text}" for name in names]
        parts += [f"u = 2^-{program.arithmetic.mantissa_bits + 1}"] * bool(names)
    if any(keeps_one_ulp(program, output) for output in program.outputs):
        parts.append("1 ULP of the output")
    if program.arithmetic.is_float and any(value.op in (Op.ADD, Op.MUL) for value in order):
        parts.append("+ - * correctly rounded, fused or folded")
    parts.append("a pack to either neighbour" if program.stochastic else "a bit-exact pack")
    return "; ".join(parts)
