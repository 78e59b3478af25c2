"""The AMD back end. In: a program and the caller's registers. Out: a fragment with its contract.

placement → search over (optimize → packs → legalize → selection → schedule → allocate → vopd → hazards)
→ alignment → printing
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

from wavesmith.compiler.amdgpu import contract
from wavesmith.compiler.amdgpu.placement import Placement, lay_out
from wavesmith.compiler.amdgpu.search import Found, search
from wavesmith.compiler.amdgpu.speed import Speed
from wavesmith.compiler.machine.cycles import placed_steps
from wavesmith.compiler.machine.delays import add_delays
from wavesmith.compiler.machine.encoding import aligned
from wavesmith.compiler.machine.ir import VCC, Instruction, cells_read, cells_written
from wavesmith.compiler.machine.printing import print_code
from wavesmith.errors import Error
from wavesmith.fragment import Fragment, Register
from wavesmith.language.graph import Op, walk
from wavesmith.language.precision import OUTPUT, SCALAR_RANGE
from wavesmith.language.program import Program
from wavesmith.targets import Feature, Target
from wavesmith.timing.runs import cycles_of

__all__ = ["Piece", "Placement", "generate", "make_piece", "piece_within_budget", "warn_of_rough_quotients"]

_ROUGH_QUOTIENTS = "`/` is within 2.5 ULP, since the registers given cannot hold a correctly rounded quotient"


@dataclass(frozen=True)
class Piece:
    """A fragment, with the instructions that it was printed from. Kernels and emitters build on those."""

    fragment: Fragment
    setup: list[Instruction]
    body: list[Instruction]
    assumptions: list[str]
    speed: Speed


def generate(program: Program, target: Target, placement: Placement) -> Fragment:
    return piece_within_budget(program, target, placement).fragment


def piece_within_budget(program: Program, target: Target, placement: Placement) -> Piece:
    """For a user's own budget. Correctly rounded quotients give way, sooner than the request is refused."""
    try:
        return make_piece(program, target, placement)
    except Error:
        divides = any(value.op is Op.CALL and value.attr == "divide" for value in walk(program.roots))
        if not (divides and program.precision.rounds_quotients):
            raise
    return make_piece(program.with_rough_quotients(), target, placement)


def warn_of_rough_quotients(fragments: Iterable[Fragment], stacklevel: int) -> None:
    if any(fragment.rough_quotients for fragment in fragments):
        warnings.warn(f"{_ROUGH_QUOTIENTS}; raise `vgprs` or `sgprs`", stacklevel=stacklevel + 1)


def make_piece(program: Program, target: Target, placement: Placement) -> Piece:
    layout = lay_out(program, target, placement)
    found = search(program, layout)
    setup, body = found.attempt.setup, found.attempt.body
    if not placement.setup:
        setup, body = [], setup + body
    if target.has(Feature.WMMA):  # the chips with s_delay_alu
        setup, body = add_delays(setup), add_delays(body)
    written = _written(setup) | _written(body)
    constants = _written(setup).intersection(cells_read(body)) - _written(body)
    outputs = {register for port in layout.outputs for register in port.registers}
    placed = aligned(setup + body, target)  # others put the piece's instructions at addresses of their own
    steps = list(placed_steps(placed, target))
    fragment = Fragment(
        target,
        placement.width,
        print_code(placed[: len(setup)], target),
        print_code(placed[len(setup) :], target),
        tuple(layout.inputs.values()),
        tuple(layout.scalars.values()),
        layout.outputs,
        _in_order(constants),
        _in_order({register for register in written - constants - outputs if register.file != VCC.file}),
        VCC in written,
        layout.seed,
        layout.index,
        placement.mode,
        assumes_scalar_range=_folds_scalars(program, found),
        rough_quotients=program.precision.rough_quotients,
        slots=found.attempt.slots,
        cycles=cycles_of(steps, target),
        cycles_beside_matrix=cycles_of(steps, target, beside_matrix=True) if placement.beside_matrix else None,
        temporaries=found.attempt.temporaries,
    )
    symbols = {register.symbol for register in fragment.registers()}
    fragment = replace(fragment, alignments={name: n for name, n in layout.alignments.items() if name in symbols})
    assumptions = _assumptions(program, found)
    fragment = replace(fragment, header=contract.header(fragment, program, assumptions))
    return Piece(fragment, setup, body, assumptions, found.speed)


def _written(code: list[Instruction]) -> set[Register]:
    return {cell for cell in cells_written(code) if isinstance(cell, Register)}


def _in_order(registers: set[Register]) -> tuple[Register, ...]:
    return tuple(sorted(registers, key=lambda register: (register.file != "v", register.symbol, register.number)))


def _folds_scalars(program: Program, found: Found) -> bool:
    written = set(walk(program.roots))
    computed = walk(root for pack in found.packs for root in pack.prepared)
    return not program.precision.is_accurate and any(
        value.uniform and value.op in (Op.MUL, Op.RCP) and value.fmt.is_float and value not in written
        for value in computed
    )


def _assumptions(program: Program, found: Found) -> list[str]:
    assumptions = list(dict.fromkeys(pack.assumes for pack in found.packs if pack.assumes))
    computed = walk(root for pack in found.packs for root in pack.prepared)
    if _folds_scalars(program, found):
        which = "as given" if program.precision.keeps_meaning else "that setup multiplies or inverts"
        limit = SCALAR_RANGE[program.arithmetic]
        assumptions.append(f"scalars {which} are 0, or between 2^-{limit} and 2^{limit} in size")
    if program.precision.rough_quotients:
        assumptions.append(_ROUGH_QUOTIENTS)
    if program.precision == OUTPUT:
        assumptions.append(
            "for a faithful result, f32 keeps 14 bits of it: no sum cancels more, and no step leaves f32's range"
        )
    if any(value.op is Op.TANH for value in computed):
        assumptions.append("v_tanh errs by at most 2^-11 of its result; AMD publishes no bound")
    return assumptions
