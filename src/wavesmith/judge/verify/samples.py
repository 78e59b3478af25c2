"""The inputs that a program is tried on. Equal requests give equal samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from wavesmith.formats import I32
from wavesmith.judge.verify.crossings import constants_of
from wavesmith.judge.verify.draws import (
    LANDMARKS,
    cast,
    every_exponent,
    extremes,
    ordinary,
    random_bits,
    ties,
    with_neighbours,
)
from wavesmith.judge.verify.settings import varied_samples
from wavesmith.language.graph import Node
from wavesmith.language.program import Program

Values = dict[str, np.ndarray]  # by name, in the format that each arrives in; a scalar with one setting is 0-d


@dataclass(frozen=True)
class Effort:
    random: int  # elements in each block of random values
    per_exponent: int
    whole_16_bit_rounds: int  # scalar settings that get all 65,536 values of a 16-bit input
    rungs: int = 16  # sizes that each scalar takes, from its least to its greatest


QUICK, DEFAULT = Effort(512, 1, 1), Effort(4096, 8, 3, 48)

# Scalars take a row in turn. Between them: 0, 1, negative, above 1, limits in order, crossed and equal.
_FLOAT_SETTINGS = (
    (0.3, 1.7, -0.6),
    (1.0, 0.0, 1.0),
    (-1.3, 2.6, 0.9),
    (3.1, -0.7, 2.0),
    (0.0, 1.0, 0.0),
    (-0.4, -0.4, -3.0),
    (37.0, 0.011, 6.0),
    (-math.inf, math.inf, 1.5),
    (math.nan, 0.8, 1.2),
    (0.8, math.nan, math.inf),
)
_INTEGER_SETTINGS = ((3, 100, -7), (1, 0, 1), (-5, 77777, 2), (90, -20, 5), (0, 1, 0), (-(2**31), 2**31 - 1, -1))


def make_samples(program: Program, width: int, effort: Effort = DEFAULT) -> Iterator[Values]:
    """A large set for each of a few settings of the scalars, a multiple of `width` long. Then one of many."""
    rng = np.random.default_rng(0)
    for number, scalars in enumerate(_settings(program)):
        with np.errstate(all="ignore"):
            blocks = list(_blocks(program, scalars, width, effort, rng, number < effort.whole_16_bit_rounds))
        length = -(-sum(len(block[0]) for block in blocks) // width) * width
        columns = (np.resize(np.concatenate(column), length) for column in zip(*blocks, strict=True))
        yield dict(zip((leaf.attr for leaf in program.inputs), columns, strict=True)) | scalars
    with np.errstate(all="ignore"):
        varied = varied_samples(program, effort.rungs, rng)
    yield varied


def ordinary_values(program: Program, count: int, seed: int = 0) -> Values:
    """Values of the size that a network's activations have, all different, with the first setting of the scalars."""
    rng = np.random.default_rng(seed)
    return {leaf.attr: ordinary(leaf.fmt, count, rng) for leaf in program.inputs} | next(_settings(program))


def _settings(program: Program) -> Iterator[Values]:
    rows = _INTEGER_SETTINGS if program.arithmetic is I32 else _FLOAT_SETTINGS
    for row in rows if program.scalars else rows[:1]:
        numbers = (row[place % len(row)] * (1 + place // len(row) % 4) for place in range(len(program.scalars)))
        with np.errstate(all="ignore"):
            setting = {
                leaf.attr: cast([number], leaf.fmt).reshape(())
                for leaf, number in zip(program.scalars, numbers, strict=True)
            }
        yield setting


def _blocks(
    program: Program, scalars: Values, width: int, effort: Effort, rng: np.random.Generator, whole: bool
) -> Iterator[list[np.ndarray]]:
    """Each block holds one column for each input."""
    inputs = program.inputs
    kinks = [*constants_of(program)[:32], *(float(value) for value in scalars.values())]
    rounded_to = dict.fromkeys([program.arithmetic, *(output.fmt for output in program.outputs)])

    def beside(chosen: dict[Node, np.ndarray], others: float | None = None) -> list[np.ndarray]:
        count = len(next(iter(chosen.values())))
        return [
            chosen[leaf]
            if leaf in chosen
            else ordinary(leaf.fmt, count, rng)
            if others is None
            else cast(np.full(count, others), leaf.fmt)
            for leaf in inputs
        ]

    for leaf in inputs[:8]:
        special = np.concatenate([extremes(leaf.fmt), with_neighbours([*LANDMARKS, *kinks], leaf.fmt)])
        yield beside({leaf: _in_every_slot(special, min(width, 32))})
        midway = np.concatenate([ties(fmt, effort.random // 8, rng) for fmt in rounded_to])
        spread = [special, every_exponent(leaf.fmt, effort.per_exponent, rng), with_neighbours(midway, leaf.fmt)]
        for neutral in (0.0, 1.0) if len(inputs) > 1 and leaf in inputs[:2] else (0.0,):
            yield beside({leaf: rng.permutation(np.concatenate(spread))}, neutral)
    for first, second in islice(combinations(inputs, 2), 6):
        a, b = extremes(first.fmt), extremes(second.fmt)
        yield beside({first: np.repeat(a, len(b)), second: np.tile(b, len(a))})
        same = ordinary(first.fmt, 64, rng).astype(np.float64)
        yield beside({first: cast([*same, *same], first.fmt), second: cast([*same, *-same], second.fmt)})
    for _ in range(2):
        yield [ordinary(leaf.fmt, effort.random, rng) for leaf in inputs]
    yield [random_bits(leaf.fmt, effort.random, rng) for leaf in inputs]
    for leaf in inputs[:8]:
        if leaf.fmt.bits == 8 or (leaf.fmt.bits == 16 and whole):
            codes = rng.permutation(2**leaf.fmt.bits).astype(leaf.fmt.unsigned)
            yield beside({leaf: codes.view(leaf.fmt.dtype)})


def _in_every_slot(values: np.ndarray, width: int) -> np.ndarray:
    length = len(values)
    while math.gcd(length, width) > 1:
        length += 1
    return np.tile(np.resize(values, length), width)
