"""Check each derivative that a program takes, with no use of a declared or symbolic one.

The code is judged against the graph that `grad` made. Here that graph is judged: its float64 value must lie in an
interval of slopes, carried forwards from differences of each function's reference.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wavesmith.formats import F32, F64
from wavesmith.judge.verify import intervals
from wavesmith.judge.verify.draws import mixed
from wavesmith.judge.verify.evaluation import LEAVES, evaluate
from wavesmith.judge.verify.intervals import Interval, Truth, point
from wavesmith.judge.verify.matrices import SmallMatrices
from wavesmith.judge.verify.report import Breach
from wavesmith.language.axes import ExtentOf, by_role, is_pointwise
from wavesmith.language.functions import FUNCTIONS, Function
from wavesmith.language.functions.definition import Array
from wavesmith.language.graph import Derivative, Node, Op, call, describe, leaf, walk
from wavesmith.language.program import Program

_SAMPLES = 8192
_STEP = 2.0**-24  # of the argument: the difference's two errors, from bending and from rounding, are then alike
_WIDEST_STEP = 2.0**-12  # well inside any bend or period
_NOISE = 2.0**-49  # of a reference's value, and of its argument
_SLACK = 2.0**-22  # of a slope
_CANCELLING = 2.0**-36  # what float64 may lose of a sum of ordinary terms that cancel
_JUMP = 2.0**-6  # of max(|value|, 1), within one step
_NEGLIGIBLE = 2.0**-149  # a derivative's formula may stop changing below every f32


def check_derivatives(program: Program, extent_of: ExtentOf | None = None) -> Iterator[Breach]:
    """`extent_of` gives each operand's role, in an operation on matrices."""
    with np.errstate(all="ignore"):
        complaints = [_complaint(claim, extent_of or by_role((), ())) for claim in _claims(program)]
    return (Breach("derivative", complaint) for complaint in complaints if complaint)


def _claims(program: Program) -> list[Derivative]:
    """Each `grad`, and each call such as dgelu, whose name says that it is the derivative of gelu."""
    claims = list(program.derivatives)
    x = leaf(Op.INPUT, "x", F32)
    for value in walk(program.roots):
        if value.op is Op.CALL and value.attr.startswith("d") and value.attr[1:] in FUNCTIONS:
            claims.append(Derivative(call(value.attr[1:], x), x, call(value.attr, x)))
    return list(dict.fromkeys(claims))


def _complaint(claim: Derivative, extent_of: ExtentOf) -> str | None:
    roots, rng = list(filter(None, claim)), np.random.default_rng(0)
    order = walk(roots)
    if claim.gradient or not is_pointwise(roots):
        return _complaint_of_matrices(claim, SmallMatrices(order, extent_of, rng))
    constants = [value.attr for value in order if value.op is Op.CONST]
    leaves = [value for value in order if value.op in LEAVES]
    values = {each.attr: mixed(F32, _SAMPLES, rng, constants).astype(np.float64) for each in leaves}
    done = evaluate(order, values)
    slopes, claimed, wrong = _compared(_slopes(claim, done, np.ones(1)), done[claim.slope], done[claim.value])
    if not wrong.any():
        return None
    oddness = sum(np.abs(np.log2(np.abs(each) + _NEGLIGIBLE)) for each in values.values())
    at = np.where(wrong, oddness, np.inf).argmin()
    place = ", ".join(f"{name} = {each[at]:.9g}" for name, each in values.items())
    return _worded(claim, claimed[at], f"at {place}", slopes[at])


def _complaint_of_matrices(claim: Derivative, matrices: SmallMatrices) -> str | None:
    """Along any direction, a vector-Jacobian product gives what the gradient gives along the value's slope."""
    done = matrices.done
    direction = matrices.draw(matrices.extents[claim.variable]) if claim.gradient else np.ones(1)
    slopes, claimed, value = _slopes(claim, done, direction, matrices), done[claim.slope], done[claim.value]
    if claim.gradient:
        terms = matrices.over(claim.value, claim.gradient)
        weighted = intervals.multiply(slopes, point(np.broadcast_to(done[claim.gradient], terms)))
        weighted = weighted.widened(*[_SLACK * weighted.magnitude + _CANCELLING] * 2)
        slopes = Interval(*(np.broadcast_to(part, terms).sum((-2, -1)) for part in weighted))
        claimed, value = (claimed * direction).sum((-2, -1)), np.broadcast_to(value, terms).sum((-2, -1))
    slopes, claimed, wrong = _compared(slopes, claimed, value)
    return _worded(claim, claimed[wrong][0], "on a small matrix", slopes[wrong][0]) if wrong.any() else None


def _compared(slopes: Interval, claimed: Array, value: Array) -> tuple[Array, Array, Array]:
    """The slopes' middle, the claim, and where that is known to be wrong."""
    low, high, claimed, value = np.broadcast_arrays(slopes.low, slopes.high, claimed, value)
    known = np.isfinite(value) & np.isfinite(low) & np.isfinite(high) & np.logical_not(slopes.also_nan)
    return (low + high) / 2, claimed, known & ~((claimed >= low) & (claimed <= high))


def _worded(claim: Derivative, claimed: float, where: str, found: float) -> str:
    return (
        f"the derivative of {describe(claim.value)} by {describe(claim.variable)} is taken to be {claimed:.7g} "
        f"{where}, but its differences give {found:.7g}"
    )


def _slopes(
    claim: Derivative, done: Mapping[Node, Array], direction: Array, matrices: SmallMatrices | None = None
) -> Interval:
    zero = point(np.zeros(1))
    slopes = {claim.variable: point(direction)}  # what does not depend on the variable has no entry
    for value in walk([claim.value]):
        if value is claim.variable or value.op is Op.CMP or not any(arg in slopes for arg in value.args):
            continue
        args = [done[arg] for arg in value.args]
        if matrices and value.op in (Op.REDUCE, Op.ROPE):
            slopes[value] = matrices.carried(value, slopes[value.args[0]])
        elif value.op is Op.SELECT:
            arms = (slopes.get(arm, zero) for arm in value.args[1:])
            slopes[value] = intervals.select(Truth(args[0], ~args[0]), *arms)
        else:
            slopes[value] = zero
            for place, arg in enumerate(value.args):
                if arg in slopes:
                    term = intervals.multiply(_partial(value, args, place), slopes[arg])
                    slopes[value] = intervals.add(slopes[value], term.widened(*[_NOISE * term.magnitude] * 2))
    return slopes.get(claim.value, zero)


def _partial(value: Node, args: Sequence[Array], place: int) -> Interval:
    if value.op is Op.CALL and not FUNCTIONS[value.attr].is_cast:
        return _differences(FUNCTIONS[value.attr], args, place)
    return point(args[1 - place] if value.op is Op.MUL else np.array([-1.0 if value.op is Op.NEG else 1.0]))


def _differences(function: Function, args: Sequence[Array], place: int) -> Interval:
    """From the slope on the left to that on the right. So at a kink, any convention between them passes.

    Not finite at a jump, or wherever else differences cannot tell.
    """
    x, middle = args[place], function.reference(*args)
    step = np.minimum(np.where(x == 0, 1.0, np.abs(x)) * _STEP, _WIDEST_STEP)
    for other in (*args[:place], *args[place + 1 :]):
        # Two kinks may meet here, as in clamp(x, x, x). And at 0, another argument sets the scale.
        step = np.where((x == 0) | (np.abs(x - other) <= step), np.nan, step)
    left, right = (
        (function.reference(*args[:place], moved, *args[place + 1 :]) - middle) / (moved - x)
        for moved in (x - step, x + step)
    )
    found = Interval(np.minimum(left, right), np.maximum(left, right))
    found = found.freed(found.magnitude * step > _JUMP * np.maximum(np.abs(middle), 1))
    noise = _NOISE * (np.abs(middle) + np.abs(x) * found.magnitude + F64.smallest_normal)
    error = _SLACK * found.magnitude + noise / step + _NEGLIGIBLE
    return found.widened(error, error)
