"""Append instructions, making their operands legal: literals, the constant bus, and aligned tuples.

Constants that need a register are loaded once, in `setup`, unless the plan is short of VGPRs.

Pairs are made by joining values late. Every instruction defines its own value, and a packed or eight-wide consumer
joins its operands into an aligned tuple. So alignment constrains only the registers that need it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

from wavesmith.compiler.amdgpu.placement import Layout
from wavesmith.compiler.machine import opcodes
from wavesmith.compiler.machine.families import family_of
from wavesmith.compiler.machine.hazards import PARTIAL_WRITE
from wavesmith.compiler.machine.ir import (
    Cell,
    Const,
    Form,
    Instruction,
    Operand,
    Pair,
    Ref,
    Source,
    Value,
    bits_const,
    is_vector,
)
from wavesmith.formats import F32, F64
from wavesmith.fragment import Register
from wavesmith.targets import Feature


class Builder:
    def __init__(self, layout: Layout, hoists: bool) -> None:
        self.layout, self.target = layout, layout.target
        self.hoists = hoists  # whether VGPRs may hold uniform values across the body
        self.setup: list[Instruction] = []
        self.body: list[Instruction] = []
        self.group = self.step = 0
        self.note = ""
        self.spare_sgprs = len(layout.temporaries["s"])
        self._sgprs_have_parity = all(map(layout.has_parity, layout.temporaries["s"]))
        self._section = self.body
        self.shifted: dict[Ref, Ref] = {}  # high halves that were moved down
        self.unclaimed: dict[Cell, int] = {}  # what the body has computed and no output has taken yet, by which group
        self.eager = False  # place each instruction with the last group that it reads from, to free its sources early
        self._twins: dict[Ref, Ref] = {}
        self._loaded: dict[tuple[object, str], Ref] = {}

    @property
    def place(self) -> tuple[int, int]:
        return self.group, self.step

    @property
    def can_hold_constant(self) -> bool:
        return self.hoists or self.spare_sgprs > 0

    def has_short_form(self, opcode: str) -> bool:
        """A comparison or a choice has one only if its mask is sure to be VCC."""
        if opcode.startswith(("v_cmp", "v_cndmask")):
            return len(self.layout.temporaries["s"]) < self.target.wave // 32
        return opcodes.row(opcode).short

    def new(self, halves: int = 2, file: str = "v") -> Ref:
        size = halves // 2
        must_align = size > 1 and (file == "s" or self.target.has(Feature.EVEN_TUPLES))
        return Ref(Value(file, size, 2 if must_align else 1), 0, halves)

    def new_mask(self) -> Ref:
        size = self.target.wave // 32
        return Ref(Value("s", size, size, is_mask=True), 0, 2 * size)

    @contextmanager
    def once(self, needs_vgpr: bool = True) -> Iterator[None]:
        """What is emitted inside goes to `setup`, if its result can stay in a register."""
        outer = self._section, self.note
        if self.hoists or not needs_vgpr:
            self._section = self.setup
        yield
        self._section, self.note = outer

    def emit(
        self,
        opcode: str,
        *sources: Source,
        dst: Ref | None = None,
        form: Form = Form.PLAIN,
        modifiers: str = "",
        follows: bool = False,
    ) -> Ref:
        swapped = opcodes.row(opcode).swapped
        if swapped and _is_varying(sources[0]) and not _is_varying(sources[1]):
            opcode, sources = swapped, (sources[1], sources[0], *sources[2:])
        legal = self._legal(opcode, sources, form, modifiers) if opcode[0] == "v" else sources
        dst = dst or self.new()
        instruction = Instruction(opcode, dst, legal, form, modifiers, self.note, self.place, follows)
        self._section.append(instruction)
        if self._section is self.body:
            if self.eager:
                made_by = (self.unclaimed.get(ref.cell(), self.group) for ref in instruction.refs() if ref.is_vector)
                instruction.place = max(made_by, default=self.group), self.step
            self.unclaimed |= dict.fromkeys(dst.cells(), instruction.place[0])
        return dst

    def spare_closing_wait(self) -> None:
        """The last packed instruction needs no wait after it if its first source is uniform, in an even register.

        That may skip a register, so it is not done under a budget.
        """
        first, placement = self._section[-1].sources[0], self.layout.placement
        if PARTIAL_WRITE not in family_of(self.target).hazards or not isinstance(first, Pair) or _is_varying(first):
            return
        base, start, *_ = first.low.resolved()
        budget = placement.vgprs if first.low.is_vector else placement.sgprs
        if isinstance(base, Value) and start == 0 and budget is None:
            self._in_even_register(first.low)

    def in_vgpr(self, operand: Operand) -> Ref:
        return operand if isinstance(operand, Ref) and operand.is_vector else self._load(operand, "v")

    def in_sgpr(self, uniform: Ref) -> Ref:
        """Move a uniform value out of its VGPR, if an SGPR is to spare."""
        if not (uniform.is_vector and self.spare_sgprs and self.hoists):
            return uniform
        self.spare_sgprs -= 1
        return self.emit("v_readfirstlane_b32", uniform, dst=self.new(file="s"))

    def twin(self, uniform: Ref) -> Ref:
        """A copy that a VOPD pair can read beside `uniform`: of the other parity, or a value to be joined with it."""
        base, word = uniform.base, uniform.word()
        if not uniform.is_vector or (isinstance(base, Register) and not self.layout.has_parity(base)):
            return uniform
        if word not in self._twins:
            place = int(self.layout.is_even(word.register)) if isinstance(base, Register) else 0
            copy = Ref(Value("v", place + 1, 2 if isinstance(base, Register) else 1)).word(place)
            maker = next((each for each in self.setup if each.dst == word and each.form is Form.PLAIN), None)
            with self.once():
                self.note = "a copy, since the halves of a pair cannot share a VGPR"
                if maker and not maker.row.trans:  # making it again does not wait for it, as a move would
                    self._section.append(replace(maker, dst=copy, note=self.note))
                else:
                    self.emit("v_mov_b32", word, dst=copy)
            self._twins[word] = copy
        return uniform._replace(base=self._twins[word].base, start=self._twins[word].start + uniform.start % 2)

    def can_join(self, refs: Sequence[Ref], align: int) -> bool:
        """Whether whole registers are, or can be made, one tuple."""
        first, *_ = resolved = [ref.resolved() for ref in refs]
        if all(ref.cell() == first.cell(index) for index, ref in enumerate(resolved)):
            if isinstance(first.base, Register):
                return first.is_vector and (align == 1 or self.layout.is_even(first.register))
            return first.start // 2 % align == 0
        runs = [(base, [ref.start // 2 for ref in run]) for base, run in groupby(resolved, lambda ref: ref.base)]
        whole = all(isinstance(base, Value) and base.file == "v" and at == list(range(base.size)) for base, at in runs)
        return whole and len({base for base, _ in runs}) == len(runs) and len({len(at) for _, at in runs}) == 1

    def join(self, refs: Sequence[Ref], align: int) -> Ref:
        first, *_ = resolved = [ref.resolved() for ref in refs]
        bases = [base for base in dict.fromkeys(ref.base for ref in resolved) if isinstance(base, Value)]
        if len(bases) > 1:
            parent = Value("v", len(refs), max(base.align for base in bases))
            for index, base in enumerate(bases):
                base.parent, base.offset = parent, index * base.size
            first = Ref(parent)
        if isinstance(first.base, Value):
            first.base.align = max(first.base.align, align)
        return Ref(first.base, first.start, 2 * len(refs))

    def _legal(self, opcode: str, sources: tuple[Source, ...], form: Form, modifiers: str) -> tuple[Source, ...]:
        if all(map(is_vector, sources)) and (form is not Form.PACKED or all(map(_is_varying, sources))):
            return sources
        target = self.target
        wide_pairs = form is Form.PACKED and opcode.endswith("f32")
        vectors_only = opcodes.row(opcode).vectors_only or (form is Form.SDWA and not target.has(Feature.SDWA_SCALARS))
        is_short = (
            self.has_short_form(opcode)
            and form is Form.PLAIN
            and not modifiers
            and all(map(is_vector, sources[1:2]))
            and not any(isinstance(source, Ref) and source.is_modified for source in sources)
        )
        # LLVM types every source of a mixed instruction as f16, so it refuses an f32 literal there.
        takes_literal = form not in (Form.SDWA, Form.MIX) and (is_short or target.has(Feature.VOP3_LITERAL))
        room = 0 if vectors_only else 2 if target.has(Feature.VOP3_LITERAL) else 1
        bus: set[object] = set()

        def boards(key: object) -> bool:
            if len(bus) < room:
                bus.add(key)
            return key in bus

        def register(ref: Ref) -> Ref:
            cell = ref.cell()
            if wide_pairs and isinstance(cell, Register):  # both registers of an aligned pair ride as one
                usable = self.layout.has_parity(cell) and (ref.is_vector or target.has(Feature.PK_F32_SGPR_PAIR))
                if not usable:
                    return self._load(ref, "v")
                cell = cell.shifted(-(cell.number % 2))
            elif wide_pairs and not ref.is_vector and not target.has(Feature.PK_F32_SGPR_PAIR):
                return self._load(ref, "v")
            if isinstance(ref.base, Value) and ref.base.is_mask:
                bus.add(cell)
                return ref
            return ref if ref.is_vector or boards(cell) else self._load(ref, "v")

        def constant(number: Const) -> Operand:
            if number.inline and not vectors_only:
                return number
            has_literal = any(isinstance(key, int) and key != number.bits for key in bus)
            if takes_literal and number.fmt is not F64 and not has_literal and boards(number.bits):
                return number
            sgpr_fits = not wide_pairs or (self._sgprs_have_parity and target.has(Feature.PK_F32_SGPR_PAIR))
            key = (_stored(number), "s")
            sgpr_fits &= key in self._loaded or self.spare_sgprs >= (3 if number.fmt is F64 else 1)
            return self._load(number, "s" if sgpr_fits and boards(key) else "v")

        # Registers board first, from the last: a lane mask has no other way. An fma's addend gets the literal.
        legal = list(sources)
        for index in reversed(range(len(legal))):
            match legal[index]:
                case Pair(low, high) if low == high:
                    legal[index] = register(low)
                case Ref() as ref:
                    legal[index] = register(ref)
        for index in reversed(range(len(legal))):
            if isinstance(number := legal[index], Const):
                legal[index] = self._mirrored(opcode, index, sources, legal) or constant(number)
        if wide_pairs and family_of(target).selects_first_only:
            legal[1:] = [self._in_even_register(each) if isinstance(each, Ref) else each for each in legal[1:]]
        if form is Form.PACKED:
            return tuple(Pair(source, source) if isinstance(source, Ref) else source for source in legal)
        return tuple(legal)

    def _in_even_register(self, uniform: Ref) -> Ref:
        """There a packed instruction reads it for both elements with op_sel clear."""
        base, start, *_ = uniform.resolved()
        if isinstance(base, Register) and self.layout.is_even(uniform.register):
            return uniform
        if isinstance(base, Register) or start // 2 % 2:
            return self._in_even_register(self._load(uniform, "v"))
        if base.align == 1:
            base.align = 2
            self.spare_sgprs = max(self.spare_sgprs - (base.file == "s"), 0)  # it may have to skip one
        return uniform

    @staticmethod
    def _mirrored(opcode: str, index: int, sources: tuple[Source, ...], legal: list[Source]) -> Operand | None:
        """Limits of -k and k share one register or literal."""
        low, high = sources[index], sources[-1]
        if opcode.startswith(("v_med3_f", "v_minimummaximum", "v_maximumminimum")) and index == 1:
            placed = legal[-1]
            if isinstance(low, Const) and isinstance(high, Const) and low.bits ^ high.bits == 1 << 31:
                return None if high.inline or isinstance(placed, Pair) else placed._replace(neg=True)
        return None

    def _load(self, operand: Operand, file: str) -> Ref:
        """A copy of a constant or a scalar register."""
        words: list[Operand]
        if isinstance(operand, Const):
            words = [bits_const(operand.bits >> shift) for shift in range(0, operand.fmt.bits, 32)]
            key, view = _stored(operand), Ref(Value(), 0, operand.fmt.bits // 16, operand.neg)
        else:
            words = [operand.word(index) for index in range((operand.halves + 1) // 2)]
            key, view = tuple(words), operand._replace(start=operand.start % 2)
        if file == "v" and not self.hoists:
            key = key, self.place  # it serves this step alone
        if (key, file) not in self._loaded:
            copy = self._loaded[key, file] = self.new(2 * len(words), file)
            self.spare_sgprs -= (2 * len(words) - 1) * (file == "s")  # a pair may have to skip a register
            with self.once(needs_vgpr=file == "v"):
                self.note = _worth(operand) if isinstance(operand, Const) else "a copy, to stay within the constant bus"
                for index, word in enumerate(words):
                    self._section.append(
                        Instruction(f"{file}_mov_b32", copy.word(index), (word,), note=self.note, place=self.place)
                    )
        return view._replace(base=self._loaded[key, file].base)


def _stored(number: Const) -> object:
    return number.bits, number.fmt is F64


def _worth(number: Const) -> str:
    value = number.fmt.decode(number.bits)
    looks_like_a_float = number.fmt is not F32 or 1e-20 < abs(value) < float("inf")
    return f"{value:.9g}" if looks_like_a_float else ""


def _is_varying(source: Source) -> bool:
    """Short encodings want such a source second; so does a packed one, which then needs no wait after it."""
    return source.low != source.high if isinstance(source, Pair) else is_vector(source)
