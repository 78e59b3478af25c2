"""What a user may ask of `verify` beyond its samples: a sweep, a plot, and a saved listing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from wavesmith import files, pictures
from wavesmith.errors import Error, checked_flag, excerpt, unknown
from wavesmith.judge.verify import plot, saved
from wavesmith.judge.verify.curves import ErrorCurve, sample_curve
from wavesmith.judge.verify.exhaustive import Code, Sweep, check_sweepable, combine
from wavesmith.judge.verify.report import Report
from wavesmith.judge.verify.stochastic import Run
from wavesmith.judge.verify.tally import Judge, Push
from wavesmith.language.program import Program

if TYPE_CHECKING:
    from wavesmith.judge.verify.workers import Progress

MAX_JOBS = 256


@dataclass
class Options:
    """The keywords of `f.verify`."""

    exhaustive: bool = False  # every value of the one input
    push: bool = False  # in a sweep, also each transcendental 1 ULP off, either way
    device: str | None = None  # "cuda" emulates a sweep on an NVIDIA GPU; "hip" runs the code on an AMD one
    scheduler: str | None = None  # a Dask scheduler's address
    jobs: int | None = None  # processes; by default, one for each core
    listing: Any = None  # a file: LLVM's listing is read from it if it exists, and else saved there
    plot: Any = None  # a .png, .svg or .pdf file
    progress: "Progress" = field(default=lambda done, total: None)

    def __post_init__(self) -> None:
        self.exhaustive, self.push = checked_flag("exhaustive", self.exhaustive), checked_flag("push", self.push)
        if self.listing is not None:
            self.listing = files.checked_path("listing", self.listing)
            files.reserve(self.listing, saved.ROLE)
        if self.plot is not None:
            self.plot = files.checked_path("plot", self.plot)
            pictures.reserve(self.plot)
        if self.jobs is not None and not (isinstance(self.jobs, Integral) and 1 <= self.jobs <= MAX_JOBS):
            raise Error(f"jobs is a number of processes from 1 to {MAX_JOBS}, not {excerpt(self.jobs)}")
        if not isinstance(self.scheduler, str | None):
            raise Error(f"scheduler is an address such as 'tcp://host:8786', not {excerpt(self.scheduler)}")
        if not callable(self.progress):
            raise Error(f"progress is a function of (done, total), not {excerpt(self.progress)}")
        for name in ("scheduler", "jobs"):
            if getattr(self, name) is not None and not self.exhaustive:
                raise Error(f"{name} shares out the work of a sweep; add --exhaustive, or drop it")


def read_options(program: Program, given: Mapping[str, Any]) -> Options:
    names = [each.name for each in fields(Options)]
    for name in given:
        if name not in names:
            raise unknown("option of verify", name, names)
    options = Options(**given)
    if options.exhaustive:
        check_sweepable(program)
    return options


def finish(program: Program, report: Report, run: Run, code: Code, pushes: list[Push], options: Options) -> Report:
    """The sweep and the plot."""
    curve: ErrorCurve | None = None
    if options.exhaustive:
        from wavesmith.judge.verify.workers import run_sweep

        sweep = Sweep(program, code, ({}, *pushes), options.device == "cuda", bool(options.plot))
        with np.errstate(all="ignore"):
            tally, curve = combine(sweep, run_sweep(sweep, options.jobs, options.scheduler, options.progress))
        assert tally.worst is not None
        if tally.misses or not report.misses:  # else a sample failed under a push that the sweep left out
            score = {"tested": tally.tested, "misses": tally.misses, "worst": tally.worst, "unproved": tally.unproved}
            report = replace(report, exhaustive=True, pushed=bool(pushes), **score)  # type: ignore[arg-type]
    if options.plot:
        curve = curve or sample_curve(Judge(program), run)
        plot.draw(report, curve, options.plot)
    return report
