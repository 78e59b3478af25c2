"""The worst error in each narrow range of the first input: what a plot shows."""

from typing import NamedTuple

import numpy as np

from wavesmith.formats import Format
from wavesmith.judge.verify.acceptance import Accepted
from wavesmith.judge.verify.packs import Verdict
from wavesmith.judge.verify.samples import ordinary_values
from wavesmith.judge.verify.stochastic import Run
from wavesmith.judge.verify.tally import Judge
from wavesmith.language.functions.definition import Array

RANGE_BITS = 15  # a range is the inputs that share this many top bits: in f32, 1/64 of a power of two
_SAMPLES_IN_A_RANGE = 32


class ErrorCurve(NamedTuple):
    x: Array  # where each range starts
    error: Array  # from the float64 reference
    bound: Array  # the largest error that would have been accepted
    error_over_bound: Array


def measure(fmt: Format, accepted: Accepted, verdict: Verdict, got: Array, per_range: int) -> Array:
    """The last three fields of an error curve, as rows. Results that are not finite have no distance."""
    reference = np.clip(accepted.reference, fmt.min, fmt.max)
    error = np.abs(got - reference)
    bound = np.maximum(verdict.limits.high - reference, reference - verdict.limits.low) + 0 * error
    rows = [*(np.where(np.isfinite(each), each, 0.0) for each in (error, bound)), verdict.ratio]
    return np.stack([row.reshape(-1, per_range).max(axis=1) for row in rows])


def range_count(fmt: Format) -> int:
    return 2 ** min(fmt.bits, RANGE_BITS)


def range_starts(fmt: Format) -> np.ndarray:
    """As bits."""
    return np.arange(range_count(fmt), dtype=fmt.unsigned) << max(fmt.bits - RANGE_BITS, 0)


def make_curve(fmt: Format, rows: np.ndarray) -> ErrorCurve:
    with np.errstate(invalid="ignore"):
        return ErrorCurve(range_starts(fmt).view(fmt.dtype).astype(np.float64), *rows)


def sample_curve(judge: Judge, run: Run) -> ErrorCurve:
    """From some values in each range, beside ordinary values of the other inputs."""
    program, first = judge.program, judge.program.inputs[0]
    span = 2**first.fmt.bits // range_count(first.fmt)
    per_range = min(span, _SAMPLES_IN_A_RANGE)
    shape = (range_count(first.fmt), per_range)
    offsets = np.arange(span) if per_range == span else np.random.default_rng(0).integers(0, span, shape)
    codes = (range_starts(first.fmt)[:, None] + offsets.astype(first.fmt.unsigned)).reshape(-1)
    with np.errstate(all="ignore"):
        values = ordinary_values(program, len(codes)) | {first.attr: codes.view(first.fmt.dtype)}
        accepted, results = judge.accept(values), run(values, 0)
        verdicts = judge.verdicts(accepted, results)
        rows = [
            measure(output.fmt, each, verdict, got.astype(np.float64), per_range)
            for output, each, verdict, got in zip(program.outputs, accepted, verdicts, results, strict=True)
        ]
    return make_curve(first.fmt, np.max(rows, axis=0))
