"""The flat instruction list of fragments, MAC blocks and kernels. A fragment's is in SSA form until allocation.

Storage is tracked in 16-bit halves, so one mechanism serves packed halves, whole registers and tuples.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from wavesmith.compiler.machine import opcodes
from wavesmith.formats import F16, F32, F64, Format
from wavesmith.fragment import Register

VCC, EXEC = Register("vcc", 0), Register("exec", 0)
ANY_VALU, ANY_SALU, UNSEEN = "v_any", "s_any", "unseen"  # the opcodes of neighbours


class Value:
    """A virtual register, or a tuple of them. Joining values makes them parts of a new parent."""

    __slots__ = ("align", "file", "is_mask", "offset", "parent", "size")

    def __init__(self, file: str = "v", size: int = 1, align: int = 1, is_mask: bool = False) -> None:
        self.file, self.size, self.align, self.is_mask = file, size, align, is_mask
        self.parent: Value | None = None
        self.offset = 0  # in registers, within the parent


# One register: named, or a value's n-th.
Cell: TypeAlias = Register | tuple[Value, int]


class Ref(NamedTuple):
    """Part of a value or of named registers, with the source modifiers that are still to be applied."""

    base: Value | Register
    start: int = 0  # in halves
    halves: int = 2
    neg: bool = False
    abs: bool = False
    byte: int = 0  # which byte of the half holds an 8-bit element

    @property
    def is_vector(self) -> bool:
        return self.base.file == "v"

    @property
    def is_high(self) -> bool:
        return self.start % 2 == 1

    @property
    def is_modified(self) -> bool:
        return self.neg or self.abs

    def half(self, index: int) -> "Ref":
        return Ref(self.base, self.start - self.start % 2 + index, 1)

    def word(self, index: int = 0) -> "Ref":
        """The whole register that this starts in, or a later one."""
        return Ref(self.base, self.start - self.start % 2 + 2 * index)

    def resolved(self) -> "Ref":
        base, start = self.base, self.start
        while isinstance(base, Value) and base.parent is not None:
            base, start = base.parent, start + 2 * base.offset
        return self if base is self.base else Ref(base, start, *self[2:])

    def cell(self, index: int = 0) -> Cell:
        number = self.start // 2 + index
        if isinstance(self.base, Value):
            return self.base, number
        return self.base.shifted(number) if number else self.base

    def cells(self) -> tuple[Cell, ...]:
        return (self.cell(),) if self.halves <= 2 else _cells_of_tuple(self)

    def slots(self) -> list[tuple[Cell, int]]:
        """Each half that this covers."""
        if self.halves == 1:
            return [(self.cell(), self.start % 2)]
        if self.halves == 2:
            cell = self.cell()
            return [(cell, 0), (cell, 1)]
        return [(cell, half) for cell in self.cells() for half in (0, 1)]

    @property
    def register(self) -> Register:
        """The first register, once allocated."""
        assert isinstance(self.base, Register)
        return self.base.shifted(self.start // 2) if self.start > 1 else self.base


@lru_cache(maxsize=1024)
def _cells_of_tuple(ref: Ref) -> tuple[Cell, ...]:
    return tuple(map(ref.cell, range(ref.halves // 2)))


class Const(NamedTuple):
    bits: int
    fmt: Format  # F16, F64, or F32 for any 32 bits
    text: str
    inline: bool
    neg: bool = False

    def as_literal(self) -> "Const":
        return self._replace(inline=False, text=hex(self.bits))


class Pair(NamedTuple):
    """A source of a packed instruction: two halves of a register, or of an aligned pair. They may be the same."""

    low: Ref
    high: Ref
    from_odd: bool = False  # its registers count from a symbol whose value is odd

    def picks_second(self, ref: Ref) -> bool:
        """The op_sel bit of `low` or `high`: the high half, or the odd register. Unknown before allocation: True."""
        if ref.halves == 1:
            return ref.is_high
        return not isinstance(ref.base, Register) or ref.register.number % 2 != self.from_odd

    def mapped(self, change: Callable[[Ref], Ref]) -> "Pair":
        """A pair that is aligned stays so: if it moves by an odd distance, its new symbol must be odd."""
        low, high = change(self.low), change(self.high)
        is_named = isinstance(self.low.base, Register)
        moved = low.register.number - self.low.register.number if is_named else 0
        return Pair(low, high, self.from_odd != moved % 2)


Operand: TypeAlias = Ref | Const
Source: TypeAlias = Ref | Const | Pair

_INLINE_FLOATS = {
    fmt: {fmt.encode(value): repr(value) for value in (0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0)} | {0: "0"}
    for fmt in (F16, F32, F64)
}


@lru_cache(maxsize=1024)
def bits_const(bits: int, fmt: Format = F32) -> Const:
    bits %= 1 << fmt.bits
    if fmt is F32 and (bits <= 64 or bits >= 2**32 - 16):
        return Const(bits, fmt, str(bits if bits <= 64 else bits - 2**32), True)
    text = _INLINE_FLOATS[fmt].get(bits)
    return Const(bits, fmt, text or hex(bits), text is not None)


def number_const(value: float, fmt: Format) -> Const:
    shape = fmt if fmt in (F16, F64) else F32
    return bits_const(-1 if value != value else fmt.encode(value), shape)  # all ones is a NaN that needs no literal


def is_vector(source: Source | str) -> bool:
    return source.is_vector if isinstance(source, Ref) else isinstance(source, Pair) and source.low.is_vector


def word_of(operand: Operand, index: int) -> Operand:
    """The low or the high 32 bits of an f64."""
    return bits_const(operand.bits >> 32 * index) if isinstance(operand, Const) else operand.word(index)


class Form(Enum):
    """How an instruction says which halves it uses."""

    PLAIN = auto()  # it does not, or `modifiers` does
    SDWA = auto()
    TRUE16 = auto()
    PACKED = auto()
    MIX = auto()

    __hash__ = object.__hash__  # Enum's own is slow


class Side(Enum):
    """Where a neighbour stands. It is a caller's instruction, which the hazard pass reckons with and then drops."""

    EARLIER = auto()  # it puts registers at risk
    LATER = auto()  # it is waited for


@dataclass(slots=True, eq=False)
class Instruction:
    opcode: str
    dst: Ref | None = None
    sources: tuple[Source | str, ...] = ()  # text stands for itself: a label, a number, `off`
    form: Form = Form.PLAIN
    modifiers: str = ""
    note: str = ""
    place: tuple[int, int] = (0, 0)  # the group of elements that it works on, and the step of their graph
    follows: bool = False  # stays right behind the instruction before it, to be fused with it
    spells_defaults: bool = False  # op_sel and op_sel_hi are printed even where they could be left out
    carry: Ref | None = None  # a second result
    dual: "Instruction | None" = None
    neighbour: Side | None = None
    reads: Sequence[Cell] = ()  # filled in by `linked`
    writes: Sequence[Cell] = ()

    @property
    def row(self) -> opcodes.Opcode:
        return opcodes.row(self.opcode)

    @property
    def slots(self) -> int:
        return int(self.modifiers) + 1 if self.opcode == "s_nop" else opcodes.row(self.opcode).slots

    @property
    def loaded_constant(self) -> Const | None:
        """The constant, if this does nothing but put one in a register."""
        is_move = self.opcode in ("s_mov_b32", "v_mov_b32") and not self.dual
        return self.sources[0] if is_move and isinstance(self.sources[0], Const) else None

    def refs(self) -> Iterator[Ref]:
        for source in self.sources:
            if isinstance(source, Ref):
                yield source
            elif isinstance(source, Pair):
                yield from (source.low, source.high)

    def linked(self) -> "Instruction":
        """Itself, with `reads` and `writes` taken from its operands."""
        reads = [cell for ref in self.refs() for cell in ref.cells()]
        writes = [*self.dst.cells()] if self.dst else []
        if opcodes.row(self.opcode).accumulates:
            reads += writes
        if self.carry:
            writes += self.carry.cells()
        if self.dual:
            reads += self.dual.reads
            writes += self.dual.writes
        self.reads, self.writes = reads, writes
        return self

    def mapped(self, change: Callable[[Ref], Ref]) -> "Instruction":
        sources = [
            change(source) if isinstance(source, Ref) else source.mapped(change) if isinstance(source, Pair) else source
            for source in self.sources
        ]
        dst, carry = self.dst and change(self.dst), self.carry and change(self.carry)
        unchanged = self.form, self.modifiers, self.note, self.place, self.follows, self.spells_defaults
        dual = self.dual and self.dual.mapped(change)
        return Instruction(self.opcode, dst, tuple(sources), *unchanged, carry, dual).linked()


def renamed(code: Iterable[Instruction], move: Callable[[Register], Register]) -> list[Instruction]:
    """Allocated code on other registers. A tuple goes where its first register does."""

    def change(ref: Ref) -> Ref:
        return Ref(move(ref.register), ref.start % 2, *ref[2:])

    return [instruction.mapped(change) for instruction in code]


def operation(opcode: str, dst: Register | None, *sources: Register | str, modifiers: str = "") -> Instruction:
    """An instruction on whole, named registers."""
    operands = tuple(Ref(source) if isinstance(source, Register) else source for source in sources)
    return Instruction(opcode, dst and Ref(dst), operands, modifiers=modifiers).linked()


def label(name: str) -> Instruction:
    return Instruction("label", sources=(name,))


def text(line: str) -> Instruction:
    """A comment or a directive."""
    return Instruction("text", sources=(line,))


def earlier(opcode: str, writes: Iterable[Cell]) -> Instruction:
    return Instruction(opcode, neighbour=Side.EARLIER, writes=list(writes))


def later(opcode: str, reads: Iterable[Cell], writes: Iterable[Cell] = ()) -> Instruction:
    return Instruction(opcode, neighbour=Side.LATER, reads=list(reads), writes=list(writes))


def valu_or_store(reads: Sequence[Cell], writes: Sequence[Cell] = ()) -> list[Instruction]:
    """The neighbours that may follow any of our code at once."""
    return [later(ANY_VALU, reads, writes), later("global_store", reads)]


def cells_read(code: Iterable[Instruction]) -> list[Cell]:
    return list(dict.fromkeys(cell for instruction in code for cell in instruction.reads))


def cells_written(code: Iterable[Instruction]) -> list[Cell]:
    return list(dict.fromkeys(cell for instruction in code for cell in instruction.writes))


def file_of(cell: Cell) -> str:
    return cell.file if isinstance(cell, Register) else cell[0].file


@dataclass(frozen=True)
class Code:
    setup: list[Instruction]
    body: list[Instruction]
    results: list[tuple[Ref, Register]]  # what must end up in each output register
