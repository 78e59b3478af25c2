"""How an operation is carried out: named values, and the passes over a row that make them.

All arithmetic is in plain pointwise programs, which the compilers take as they are. A back end brings the given values,
runs the steps, folds the reductions, and stores each value that has a tensor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from wavesmith.formats import F32, Format
from wavesmith.language.axes import shift
from wavesmith.language.graph import Op, call, leaf
from wavesmith.language.precision import STANDARD
from wavesmith.language.program import Output, Program
from wavesmith.language.shapes import Extent
from wavesmith.language.tensors import Tensor


class Source(Enum):
    OPERAND = auto()  # an input, a product or a scalar, by its own name
    MADE = auto()  # by a step or a reduction
    ROW = auto()  # row(), as i32
    COLUMN = auto()
    LENGTH = auto()  # of a row
    TURN = auto()  # -1 in the first column of a pair of rope, 1 in the second, and 0 in one that stays
    PARTNER = auto()  # a given value at the pair's other column. Like TABLE, it may be anything where TURN is 0
    TABLE = auto()  # an operand at this row and this column's pair


class Value(NamedTuple):
    name: str
    fmt: Format
    extent: Extent
    source: Source
    of: str = ""  # the value of which it is the PARTNER, or the operand that is the TABLE


@dataclass(frozen=True)
class Step:
    """A program whose leaves are named as values. For each element, those that do not vary along a row are scalars."""

    program: Program
    gives: tuple[str, ...]
    extent: Extent  # it runs once for each

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(each.attr for each in (*self.program.inputs, *self.program.scalars))


@dataclass(frozen=True)
class Reduction:
    """A "sum" of two values is that of their products. NaN wins "max", "min" and "absmax".

    "exp" gives a maximum m, and the sum of exp(v - shift(m)), whose terms are SHIFTED_EXP.
    """

    kind: str
    of: tuple[str, ...]
    gives: tuple[str, ...]
    extent: Extent  # of the elements that are folded into one
    fmt: Format = F32

    @property
    def reads(self) -> tuple[str, ...]:
        return self.of

    @property
    def identity(self) -> float:
        return identity_of(self.kind, self.fmt)


def identity_of(kind: str, fmt: Format) -> float:
    """The element that changes no reduction of this kind, as padding must."""
    least, most = (-math.inf, math.inf) if fmt.is_float else (fmt.min, fmt.max)
    return {"max": least, "exp": least, "min": most}.get(kind, 0.0)


@dataclass(frozen=True)
class Pass:
    """A reduction over a group is complete at once, and later work reads it. Any other is complete for `finish`."""

    work: tuple[Step | Reduction, ...]
    finish: tuple[Step, ...]
    reads: tuple[str, ...]  # the given values that the work reads
    keeps: tuple[str, ...]  # what varies along the row, given or made, and is read by later passes


@dataclass(frozen=True)
class Plan:
    passes: tuple[Pass, ...]
    values: Mapping[str, Value]
    stores: Mapping[str, Tensor]

    def __str__(self) -> str:
        lines = []
        for number, each in enumerate(self.passes):
            lines.append(f"pass {number}" + f", keeping {', '.join(each.keeps)}" * bool(each.keeps))
            for work in (*each.work, *each.finish):
                if isinstance(work, Reduction):
                    text = f"{work.kind} of {' * '.join(work.of)}"
                else:
                    text = ", ".join(repr(output.value) for output in work.program.outputs)
                lines.append(f"  {'then ' * (work in each.finish)}{', '.join(work.gives)} = {text}")
        return "\n".join(lines)


def _shifted_exp() -> Program:
    value, most = (leaf(Op.INPUT, name, F32) for name in ("value", "max"))
    term = Output(call("exp", value - shift(most)), F32)
    return Program("exp(value - max)", (value, most), (), (term,), F32, STANDARD)


SHIFTED_EXP = _shifted_exp()
