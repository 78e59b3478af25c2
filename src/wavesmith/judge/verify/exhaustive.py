"""Judge a one-input program on every input. The parts of a sweep can run in any order, on any machine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np

from wavesmith.errors import Error
from wavesmith.formats import Format
from wavesmith.judge.verify.curves import ErrorCurve, make_curve, measure, range_count
from wavesmith.judge.verify.gpu import exact_cupy
from wavesmith.judge.verify.tally import Judge, Push, Tally, count_unproved, on_the_grid, worst_place
from wavesmith.language.functions.definition import Array
from wavesmith.language.graph import walk
from wavesmith.language.program import Program


class Code(Protocol):
    def __call__(self, codes: Array, push: Push, xp: ModuleType) -> Sequence[Array]:
        """The bits of each result, given the bits of consecutive inputs."""


class Sizes(NamedTuple):
    """Powers of two, in elements."""

    part: int  # sent to a worker, and a step of the progress bar
    run: int  # run at once: enough to hide the cost of decoding an instruction
    judged: int  # judged at once


ON_CPU = Sizes(2**22, 2**18, 2**14)  # the judge's float64 arrays stay in cache
ON_GPU = Sizes(2**25, 2**25, 2**25)


@dataclass(frozen=True)
class Sweep:
    program: Program
    code: Code
    pushes: tuple[Push, ...] = ({},)
    on_gpu: bool = False
    plotted: bool = False

    def __getstate__(self) -> dict[str, object]:
        """Operands go first, so that pickle does not recurse down a deep graph."""
        roots = [*self.program.roots, *filter(None, chain(*self.program.derivatives))]
        return {"_order": walk(roots)} | self.__dict__

    @property
    def sizes(self) -> Sizes:
        return ON_GPU if self.on_gpu else ON_CPU

    def parts(self) -> list[range]:
        count = 2 ** self.program.inputs[0].fmt.bits
        return [range(start, min(start + self.sizes.part, count)) for start in range(0, count, self.sizes.part)]


class Outcome(NamedTuple):
    tally: Tally
    rows: np.ndarray | None  # of an error curve


def check_sweepable(program: Program) -> None:
    names = [leaf.attr for leaf in (*program.inputs, *program.scalars)]
    if len(names) > 1:
        raise Error(
            f"an exhaustive sweep takes an expression of one input and no scalar, but this has {', '.join(names)}; "
            f"write numbers in place of {', '.join(names[1:])}"
        )
    if (fmt := program.inputs[0].fmt).bits > 32:
        raise Error(f"{fmt} has 2^{fmt.bits} values, too many to try; give {names[0]} a format of up to 32 bits")


def sweep_part(sweep: Sweep, part: range) -> Outcome:
    xp = exact_cupy() if sweep.on_gpu else np
    program, judge = sweep.program, Judge(sweep.program)
    (leaf,) = program.inputs
    per_range = 2**leaf.fmt.bits // range_count(leaf.fmt)
    rows = np.zeros((3, len(part) // per_range)) if sweep.plotted else None
    tested, misses, unproved = 0, 0, 0
    worst = (-1.0, 0, 0, 0, 0.0)  # the ratio, then minus the input, push and result: the first of equals is greatest
    with np.errstate(all="ignore"):
        for start in part[:: sweep.sizes.run]:
            codes = xp.arange(min(sweep.sizes.run, part.stop - start), dtype=np.uint32) + np.uint32(start)
            codes = codes.astype(leaf.fmt.unsigned, copy=False)
            runs = [sweep.code(codes, push, xp) for push in sweep.pushes]
            for offset in range(0, len(codes), sweep.sizes.judged):
                piece = slice(offset, offset + sweep.sizes.judged)
                accepted = judge.accept({leaf.attr: _numbers(codes[piece], leaf.fmt, xp)})
                for turn, results in enumerate(runs):
                    got = [_numbers(bits[piece], o.fmt, xp) for bits, o in zip(results, program.outputs, strict=True)]
                    for number, verdict in enumerate(judge.verdicts(accepted, got)):
                        top = on_the_grid(float(verdict.ratio.max()))
                        tested += verdict.ratio.size
                        misses += int((verdict.ratio > 1).sum()) if top > 1 else 0
                        unproved += count_unproved(verdict)
                        if top >= worst[0]:
                            at = worst_place(verdict.ratio)
                            worst = max(worst, (top, -(start + offset + at), -turn, -number, float(got[number][at])))
                        if rows is not None:
                            fmt, size = program.outputs[number].fmt, min(per_range, verdict.ratio.size)
                            found = measure(fmt, accepted[number], verdict, got[number], size)
                            these = rows[:, (start + offset - part.start) // per_range :][:, : found.shape[1]]
                            np.maximum(these, found if xp is np else found.get(), out=these)
        _, code, turn, number, result = worst
        value = np.array(-code, leaf.fmt.unsigned).view(leaf.fmt.dtype)[()]
        case = judge.case({leaf.attr: value}, -number, result, sweep.pushes[-turn])
        return Outcome(Tally(tested, misses, case, unproved), rows)


def combine(sweep: Sweep, outcomes: Iterable[Outcome]) -> tuple[Tally, ErrorCurve | None]:
    """`outcomes` are in the order of the parts."""
    tallies, rows = zip(*outcomes, strict=True)
    curve = make_curve(sweep.program.inputs[0].fmt, np.hstack(rows)) if sweep.plotted else None
    return sum(tallies, Tally()), curve


def _numbers(bits: Array, fmt: Format, xp: ModuleType) -> Array:
    return _table(fmt, xp).take(bits) if fmt.bits <= 16 else bits.view(fmt.dtype).astype(np.float64)


@cache
def _table(fmt: Format, xp: ModuleType) -> Array:
    """CuPy has no bf16 or 8-bit floats."""
    return xp.asarray(np.arange(2**fmt.bits).astype(fmt.unsigned).view(fmt.dtype).astype(np.float64))
