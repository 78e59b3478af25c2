"""A program as inline assembly, for a compiler that chooses the registers.

In: a program. Out: blocks whose registers are operands, with the waits that LLVM cannot know it needs.
LLVM adds none inside a block, and few around it, because it takes a block for neither a VALU nor a matrix instruction.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wavesmith.compiler.amdgpu import Piece, Placement, make_piece
from wavesmith.compiler.machine.ir import ANY_SALU, ANY_VALU, EXEC, UNSEEN, Instruction, cells_read, earlier, later
from wavesmith.compiler.machine.printing import print_lines, spans
from wavesmith.compiler.machine.short_vcc import names_vcc, short_reach, with_implicit_vcc
from wavesmith.compiler.machine.waits import with_waits
from wavesmith.fragment import Fragment, Register
from wavesmith.language.program import Program
from wavesmith.targets import Feature, Target

# LLVM prints a tuple only whole, as `v[4:5]`. The assembler reads the 4 from that text, so that each part has a name.
_READ_FIRST_REGISTER = (
    ".macro wavesmith_first symbol, tuple",
    r".set \symbol, 0",
    r'.irpc c, "\tuple"',
    r".if '\c' == ':'",
    ".exitm",
    r".elseif '\c' <= '9'",
    r".set \symbol, 10 * \symbol + '\c' - '0'",
    ".endif",
    ".endr",
    ".endm",
)


@dataclass(frozen=True)
class Operand:
    """One register of the fragment, or several that an instruction takes as a tuple."""

    registers: tuple[Register, ...]
    written: bool  # it must then be early-clobber

    @property
    def file(self) -> str:
        return self.registers[0].file


@dataclass(frozen=True)
class Block:
    code: list[Instruction]
    operands: tuple[Operand, ...]  # the written ones first
    target: Target
    shielded: bool

    @property
    def clobbers_vcc(self) -> bool:
        return any(map(names_vcc, self.code))

    def lines(self, names: Sequence[str]) -> list[str]:
        """`names` has each operand's placeholder."""
        operands, target = self.operands, self.target
        places = {register: (n, at) for n, each in enumerate(operands) for at, register in enumerate(each.registers)}
        taken_apart: set[int] = set()

        def placeholder(first: Register, count: int) -> str:
            number, offset = places[first]
            if count == len(operands[number].registers):
                return names[number]
            taken_apart.add(number)
            return Register(first.file, offset, f".Lwavesmith{number}").span(count)

        code = _among_unseen_code(self.code, target, self.shielded) if self.code else []
        if target.has(Feature.WAVE32):
            code = [each if short_reach(each, target) else with_implicit_vcc(each) or each for each in code]
        lines = print_lines(code, target, placeholder, notes_at=None)
        calls = [f'wavesmith_first .Lwavesmith{number}, "{names[number]}"' for number in sorted(taken_apart)]
        return [*_READ_FIRST_REGISTER, *calls, ".purgem wavesmith_first", *lines] if calls else lines


@dataclass(frozen=True)
class Inline:
    fragment: Fragment  # its ports say what each operand holds
    literals: dict[Register, int]  # constants for the caller to load, so that its compiler can hoist them
    setup: Block  # often empty
    body: Block


def inline(
    program: Program,
    target: Target,
    width: int,
    *,
    plain: bool = False,
    shielded: bool | None = False,
    beside_matrix: bool = False,
) -> Inline:
    """Scalars come in VGPRs, so they need not be uniform; only a seed comes in an SGPR.

    plain: everything is in the body, inputs are only read, temporaries are VGPRs, and only an f64 is a tuple.
    shielded: the caller promises that each VGPR operand, temporaries and outputs too, was last written by a plain VALU
    instruction that LLVM can see. LLVM then waits for matrix results itself, and the block need not assume the worst.
    None chooses for each block, at a cost of one instruction for each such register.
    """
    piece = _piece(program, target, width, plain, beside_matrix)
    fragment, setup, literals = piece.fragment, [], {}
    results = [each.dst.register for each in piece.setup if each.dst]
    for instruction in piece.setup:
        constant, register = instruction.loaded_constant, instruction.dst and instruction.dst.register
        if constant and not constant.inline and register in fragment.constants and results.count(register) == 1:
            literals[register] = constant.bits
        else:
            setup.append(instruction)
    if not any(spans(setup)):  # only waits are left
        setup = []
    outputs = [register for port in fragment.outputs for register in port.registers]
    by_setup = {*fragment.constants, *fragment.clobbers} - literals.keys()
    return Inline(
        fragment,
        literals,
        _block(setup, by_setup, (), fragment, shielded),
        _block(piece.body, {*outputs, *fragment.clobbers}, outputs * plain, fragment, shielded),
    )


def _piece(program: Program, target: Target, width: int, plain: bool, beside_matrix: bool) -> Piece:
    target = target.without(Feature.VOPD)  # it needs to know each register's bank
    if plain:
        target = target.without(Feature.PK_F32, Feature.CVT_SCALE_PK8)
    scalars = {leaf.attr: f"v{2 * number}" for number, leaf in enumerate(program.scalars)}
    keep = tuple(leaf.attr for leaf in program.inputs) if plain else ()
    # RDNA takes literals anywhere, and the SGPRs that a block reads unseen would each need their own waits.
    sgprs = 0 if plain or target.has(Feature.VOP3_LITERAL) else None
    placement = Placement(width, scalars, sgprs=sgprs, keep=keep, setup=not plain, beside_matrix=beside_matrix)
    return make_piece(program, target, placement)


def _block(
    code: list[Instruction],
    written: set[Register],
    needed: Iterable[Register],
    fragment: Fragment,
    shielded: bool | None,
) -> Block:
    tuples = [[first.shifted(at) for at in range(count)] for first, count in spans(code)]
    named = {register for each in tuples for register in each} | set(needed)
    for port in (*fragment.inputs, *fragment.scalars, *fragment.outputs):
        size = max(port.fmt.bits // 32, 1)
        elements = (list(port.registers[at : at + size]) for at in range(0, len(port.registers), size))
        tuples += [element for element in elements if named.intersection(element)]
    found = [Operand(group, not written.isdisjoint(group)) for group in _joined(tuples)]
    if shielded is None:
        one = [Register("v", 0)]
        worst = with_waits([earlier(UNSEEN, one), later(ANY_VALU, one)], fragment.target)
        shielded = sum(len(each.registers) for each in found if each.file == "v") < sum(wait.slots for wait in worst)
    return Block(code, tuple(sorted(found, key=lambda operand: not operand.written)), fragment.target, shielded)


def _joined(tuples: Iterable[Sequence[Register]]) -> list[tuple[Register, ...]]:
    """Tuples that overlap are one operand."""
    groups: list[set[Register]] = []
    for each in sorted(tuples, key=tuple):
        if groups and each[0] in groups[-1]:
            groups[-1].update(each)
        else:
            groups.append(set(each))
    return [tuple(sorted(group)) for group in groups]


def _among_unseen_code(code: list[Instruction], target: Target, shielded: bool) -> list[Instruction]:
    """Anything may have just written the SGPRs, and EXEC may change on either side."""
    vgprs = [first for first, _ in spans(code) if first.file == "v"]
    sgprs = [cell for cell in cells_read(code) if isinstance(cell, Register) and cell.file == "s"]
    before = [earlier(ANY_VALU, sgprs), earlier(ANY_SALU, [*sgprs, EXEC]), earlier(UNSEEN, () if shielded else vgprs)]
    whole_block = later(ANY_VALU, vgprs)  # so that one wait, at its start, serves all of it
    after = [later(UNSEEN, vgprs), later(ANY_SALU, ()), earlier(ANY_SALU, [EXEC]), later(ANY_VALU, vgprs)]
    return with_waits([*before, whole_block, *code, *after], target, eager=True)
