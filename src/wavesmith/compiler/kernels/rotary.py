"""What rope needs beside a run: which way each column turns, its entries of the tables, and its partner's values.

How many pairs a head has is known only at run time. Where they fill whole runs, a run is one access; else each of its
elements is.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from wavesmith.compiler.kernels import isa
from wavesmith.compiler.kernels.abi import PAIRS, Entry
from wavesmith.compiler.kernels.builder import Regs
from wavesmith.compiler.kernels.isa import WIDEST, log2
from wavesmith.compiler.kernels.lanes import first_free_byte, words_of
from wavesmith.compiler.kernels.runs import Access, Room
from wavesmith.compiler.kernels.stages import words
from wavesmith.compiler.kernels.tiling import RUN
from wavesmith.formats import Format

NEIGHBOURS = [number ^ 1 for number in range(RUN)]  # where interleaved partners lie
DOUBLED = [number // 2 for number in range(RUN)]  # and their entries
_NO_FEATURE = -1  # of a column that stays: as an unsigned number it lies past all pairs


class Stretch(NamedTuple):
    """Elements of a run that turn alike."""

    first: int
    length: int
    feature: Regs  # the first one's place in its head


class Rotary:
    def __init__(self, entry: Entry, column: Regs) -> None:
        """`column` is the lane's first."""
        assert entry.operation.rope
        self.code, self.column, self.rope = entry.code, column, entry.operation.rope
        self.pairs = entry.load(PAIRS)
        self.turning = self.code.value("s_lshl_b32", self.pairs, 1)  # the features of a head that turn
        self.unit = 2 if self.rope.interleaved else 1  # columns that share an entry and are neighbours
        self.fills_runs = False  # known to, in the code that is being written
        self.lent: Regs | None = None  # where the lane's row starts in LDS, with its swizzle
        self.lent_mask = self.lent_start = 0

    def test_for_ragged_pairs(self) -> None:
        """SCC is set if runs do not turn as one."""
        if self.rope.head % RUN:
            self.code.emit("s_cmp_eq_u32", self.pairs, self.pairs, results=0)
        else:
            self.code.free(self.code.value("s_and_b32", self.pairs, RUN // self.unit - 1))

    def _stretches(self, column: int, room: Room | None) -> Iterator[Stretch]:
        """Those of each way that the code may take, with only the lanes on in which they turn."""
        code, head = self.code, self.rope.head
        with code.scope():
            start, left = self._feature(column), self._left(room)
            ways = [RUN] if self.fills_runs else [self.unit] if head % RUN else [RUN, self.unit]
            ragged, done = code.new_label("ragged"), code.new_label("turned")
            if len(ways) > 1:
                self.test_for_ragged_pairs()
                code.branch("scc1", ragged)
            for number, count in enumerate(ways):
                if number:
                    code.emit("s_branch", done)
                    code.label(ragged)
                for first in range(0, RUN, count):
                    with code.scope():
                        feature = self._wrapped(isa.add(code, code.new("v"), first % head, start)) if first else start
                        with self._where_turning(feature, left, column + first):
                            yield Stretch(first, count, feature)
            if len(ways) > 1:
                code.label(done)

    def _feature(self, column: int) -> Regs:
        code, head = self.code, self.rope.head
        feature = isa.add(code, code.new("v"), column, self.column)
        if head.bit_count() == 1:
            code.emit("v_and_b32", feature, head - 1, feature)
            return feature
        with code.scope():
            heads = code.value("v_mul_hi_u32", feature, code.value("s_mov_b32", 2**32 // head))  # or one too few
            code.emit("v_mul_lo_u32", heads, heads, code.value("s_mov_b32", head))
            isa.add(code, feature, feature, heads, "sub")
        return self._wrapped(feature)

    def _wrapped(self, feature: Regs) -> Regs:
        with self.code.scope():
            self.code.emit(
                "v_min_u32", feature, isa.add(self.code, self.code.new("v"), -self.rope.head, feature), feature
            )
        return feature

    def _left(self, room: Room | None) -> Regs | None:
        """How many columns may turn, from the lane's first one on."""
        if self.rope.columns is None:
            return room.left if room else None
        left = isa.add(self.code, self.code.new("v"), self.rope.columns, self.column, "sub")
        if room:
            self.code.emit("v_min_i32", left, room.left, left)
        return left

    @contextmanager
    def _where_turning(self, feature: Regs, left: Regs | None, column: int) -> Iterator[None]:
        code = self.code
        if left:
            isa.compare(code, left, ">", column)
            feature = code.value("v_cndmask_b32", _NO_FEATURE, feature, code.vcc)
        isa.only_where(code, feature, "<", self.turning, "u32")
        yield
        isa.all_lanes(code)

    def _entry(self, feature: Regs) -> Regs:
        code = self.code
        if self.rope.interleaved:
            return code.value("v_lshrrev_b32", 1, feature)
        entry = isa.add(code, code.new("v"), self.pairs, feature, "subrev")
        code.emit("v_min_u32", entry, feature, entry)
        return entry

    def _partner(self, feature: Regs) -> Regs:
        """How many columns away it lies, where a rope is not interleaved."""
        code = self.code
        ahead = code.value("v_mov_b32", self.pairs)
        behind = isa.add(code, code.new("v"), 0, ahead, "sub")
        isa.compare(code, feature, "<", self.pairs, "u32")
        code.emit("v_cndmask_b32", ahead, behind, ahead, code.vcc)
        return ahead

    def load(self, tables: Sequence[Access], partners: Sequence[Access], column: int, room: Room | None) -> list[Regs]:
        """The tables' entries, one for each unit, and then the partners of operands in memory, unless interleaved."""
        code = self.code
        accesses = [*tables, *partners]
        loaded = [code.staged(RUN // self.unit * each.tensor.size // 4) for each in accesses]
        for access, data in zip(accesses, loaded, strict=True):
            if access.tensor.size < 4 and not self.fills_runs:  # single elements are merged into it
                isa.fill(code, data)
        for first, count, feature in self._stretches(column, room) if accesses else ():
            entry, distance = tables and self._entry(feature), partners and self._partner(feature)
            narrow = []
            for access, data in zip(accesses, loaded, strict=True):
                index, size, number = entry if access in tables else distance, access.tensor.size, first // self.unit
                assert isinstance(index, Regs)
                pointer = isa.multiply_add(code, code.new("v", 2), index, size, access.pointer, signed=True)
                offset = 0 if access in tables else access.offset + first * size
                if count == RUN:
                    isa.load(code, data, pointer, offset, 4 * data.count)
                elif size >= 4:
                    isa.load(code, data.split(size // 4)[number], pointer, offset, size)
                else:
                    narrow.append((data, number, code.new("v"), size))
                    isa.load(code, narrow[-1][2], pointer, offset, size)
            for data, number, single, size in narrow:
                self._merge(data, number, single, size)
        return loaded

    def _merge(self, data: Regs, number: int, single: Regs, size: int) -> None:
        """The elements before it may not have turned, so the rest of the register is kept as it is."""
        code, (word, byte) = self.code, divmod(number * size, 4)
        chosen = (own - byte + 4 if byte <= own < byte + size else own for own in range(4))
        selector = code.value("s_mov_b32", sum(source << 8 * own for own, source in enumerate(chosen)))
        code.emit("v_perm_b32", data[word], single, data[word], selector)

    def lend(self, products: Sequence[Regs], columns: range, thread: Regs, lanes: int, lane_step: int) -> None:
        """Put a row's runs of whole heads in LDS, where the lanes of that row find their partners."""
        code, span = self.code, len(columns) * columns.step
        threads, start = code.waves * code.target.wave, first_free_byte(code)
        self.lent_mask, self.lent_start = 4 * span - 1, start
        code.lds_bytes = max(code.lds_bytes, start + threads // lanes * 4 * span)

        def place(thread: int) -> int:
            """Each row has its own swizzle, which keeps the rows that are served together in different banks."""
            row = thread % lane_step + thread // (lane_step * lanes) * lane_step
            return row * 4 * span + row * WIDEST % (4 * min(span, 32))

        self.lent = self.lent or isa.move_bits(code, thread, log2(threads), place)
        with code.scope():
            first = self._lent_at(self.column)  # the other runs and halves differ from it in further bits
            for column, run in zip(columns, products, strict=True):
                for number, half in enumerate(run.split(WIDEST // 4)):
                    with code.scope():
                        address = code.value("v_xor_b32", 4 * column % (4 * span) + number * WIDEST, first)
                        isa.lds_write(code, isa.in_vgprs(code, half), address, start)

    def _lent_at(self, column: Regs) -> Regs:
        code = self.code
        assert self.lent
        address = code.value("v_lshlrev_b32", 2, column)
        code.emit("v_and_b32", address, self.lent_mask, address)
        code.emit("v_xor_b32", address, self.lent, address)
        return address

    def turn(self, column: int, fmt: Format, wants_columns: bool, wants_lent: bool) -> list[Regs]:
        """TURN, and if they are wanted, the partners' columns and their values of what was lent."""
        code = self.code
        turns = isa.fill(code, code.staged(words(fmt)))
        others, lent = (code.staged(RUN) if wanted else None for wanted in (wants_columns, wants_lent))
        for first, count, feature in self._stretches(column, None):
            if others or lent:
                other = isa.add(code, code.new("v"), column + first, self.column)
                isa.add(code, other, self._partner(feature), other)
            for number, index in enumerate(others[first : first + count] if others else ()):
                isa.add(code, index, number, other)
            if lent:
                address = self._lent_at(other)
                for number, part in enumerate(lent[first : first + count].split(WIDEST // 4)):
                    if number:
                        code.emit("v_xor_b32", address, WIDEST, address)
                    isa.lds_read(code, part, address, self.lent_start)
            self._set_turns([each[-1] for each in turns.split(words(fmt, 1))[first : first + count]], feature, fmt)
        return list(filter(None, [turns, others, lent]))

    def _set_turns(self, turns: Sequence[Regs], feature: Regs, fmt: Format) -> None:
        """Their high words. A low word is 0 already."""
        code, (first, second) = self.code, (words_of(value, fmt)[-1] for value in (-1, 1))
        if self.rope.interleaved:
            for number, each in enumerate(turns):
                isa.fill(code, each, second if number % 2 else first)
            return
        of_first, of_second = (code.value("v_mov_b32", each) for each in (first, second))
        isa.compare(code, feature, "<", self.pairs, "u32")
        for each in turns:
            code.emit("v_cndmask_b32", each, of_second, of_first, code.vcc)
