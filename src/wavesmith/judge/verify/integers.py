"""The one right value of a source graph in i32 arithmetic."""

from collections.abc import Mapping

import numpy as np

from wavesmith.judge.verify.acceptance import Accepted, exactly
from wavesmith.judge.verify.evaluation import LEAVES, operate
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.functions.definition import Array
from wavesmith.language.graph import Node, Op, walk
from wavesmith.language.program import Output, Program


def accept_integers(program: Program, values: Mapping[str, Array]) -> list[Accepted]:
    """As `Acceptance`: float64 arrays in, and one result for each output."""
    like = values[program.inputs[0].attr]
    done: dict[Node, Array] = {}
    for value in walk(program.roots):
        args = [done[arg] for arg in value.args]
        if value.op is Op.CALL:
            result = _call(value.attr, args)
        else:
            result = values[value.attr] if value.op in LEAVES else operate(value, args, like)
        done[value] = result.astype(np.int64).astype(np.int32)
    results = [_before_pack(output, done[output.value].astype(np.float64), program) for output in program.outputs]
    return [exactly(result) for result in results]


def _call(name: str, args: list[Array]) -> Array:
    if name == "leaky_relu":  # its product needs more bits than the float64 reference has
        return np.where(args[0] > 0, args[0], args[0] * args[1])
    return FUNCTIONS[name].reference(*(arg.astype(np.float64) for arg in args))


def _before_pack(output: Output, result: Array, program: Program) -> Array:
    """abs(-2^31) does not wrap on its way into a pack that saturates upwards."""
    saturates = output.fmt.bits == 8 and not output.fmt.is_float and program.saturate in ("both", "upper")
    return np.abs(result) if saturates and output.value.op is Op.CALL and output.value.attr == "abs" else result
