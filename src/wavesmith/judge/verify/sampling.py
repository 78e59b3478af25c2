"""Try code on the samples, whatever runs it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from wavesmith.judge.verify.packs import packed
from wavesmith.judge.verify.report import Report, Special
from wavesmith.judge.verify.samples import DEFAULT, Effort, Values, make_samples, ordinary_values
from wavesmith.judge.verify.settings import PER_SETTING
from wavesmith.judge.verify.stochastic import Run, check_rounding
from wavesmith.judge.verify.tally import Judge, Push, Tally
from wavesmith.language.graph import Op, walk
from wavesmith.language.program import Program


def verify_device(
    program: Program, run: Run, label: str, *, target: str = "", width: int = 8, effort: Effort = DEFAULT
) -> Report:
    """Judge code on a real GPU, which `label` names.

    `run(values, seed)` takes an array for each input and a 0-d array for each scalar, and returns the outputs.
    """
    judge = Judge(program)
    with np.errstate(all="ignore"):
        tally = try_samples(judge, lambda setting: [({}, partial(_setting_by_setting, program, run))], width, effort)
        findings = tuple(check_rounding(judge, run, width)) if program.stochastic else ()
        checked = ("stochastic rounding",) * program.stochastic
        specials = list_specials(judge, run)
        return judge.report(tally, target or label, label, checked=checked, findings=findings, specials=specials)


def _setting_by_setting(program: Program, run: Run, values: Values, seed: int) -> Sequence[np.ndarray]:
    """A launch has one value for each scalar."""
    scalars = [leaf.attr for leaf in program.scalars]
    if not scalars or not values[scalars[0]].ndim:
        return run(values, seed)
    rows = {name: each.reshape(-1, PER_SETTING) for name, each in values.items()}
    results = (
        run({name: each[row, 0, ...] if name in scalars else each[row] for name, each in rows.items()}, seed)
        for row in range(len(rows[scalars[0]]))
    )
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def try_samples(judge: Judge, runs: Callable[[int], list[tuple[Push, Run]]], width: int, effort: Effort) -> Tally:
    """`runs` gives the ways to run each numbered set of samples."""
    tally = Tally()
    for setting, values in enumerate(make_samples(judge.program, width, effort)):
        accepted = judge.accept(values)
        for push, run in runs(setting):
            tally += judge.tally(values, accepted, run(values, setting), push)
    return tally


def list_specials(judge: Judge, run: Run) -> tuple[Special, ...]:
    """What NaN and ±inf in each input give, with 1 in the others, at a precision that does not say."""
    program = judge.program
    calls = any(value.op is Op.CALL for value in walk(program.roots))
    if program.precision.keeps_specials or not calls:
        return ()
    trials = [
        (leaf.attr, value)
        for leaf in program.inputs[:4]
        if leaf.fmt.is_float
        for value in ((np.nan, np.inf, -np.inf) if leaf.fmt.has_inf else (np.nan,))
    ]
    if not trials:
        return ()
    values = ordinary_values(program, len(trials))
    for leaf in program.inputs:
        values[leaf.attr] = np.array([value if name == leaf.attr else 1.0 for name, value in trials], leaf.fmt.dtype)
    return tuple(
        Special(name, value, number, float(got[at]), float(want[at % len(want)]))
        for number, (output, accepted, got) in enumerate(
            zip(program.outputs, judge.accept(values), run(values, 0), strict=True)
        )
        for want in [packed(program, output, accepted.reference)]
        for at, (name, value) in enumerate(trials)
    )
