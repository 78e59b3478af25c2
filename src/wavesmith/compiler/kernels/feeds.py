"""How one tensor's tiles get from memory, through LDS, into a lane's operands.

Tile 0 is the last along K, which alone may be ragged or empty: it is loaded under masks, through 64-bit pointers. The
whole tiles come through a buffer descriptor, which moves along K and is empty past the end. Rows past a matrix's end
repeat its last row. So the loop needs no masks, no branches and no vector arithmetic for its loads.

No load is ever skipped, so no wait has to drain. As far as the hazard pass knows, a load into LDS writes a register and
a barrier reads it, so its waits are counted like any other. The checker works out the bytes that both reach.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from wavesmith.compiler.kernels import isa
from wavesmith.compiler.kernels.abi import Entry, strides_of
from wavesmith.compiler.kernels.builder import Operand, Regs
from wavesmith.compiler.kernels.isa import WIDEST, log2
from wavesmith.compiler.kernels.layouts import Layout, Window, of_thread
from wavesmith.compiler.kernels.multipliers import Place
from wavesmith.compiler.kernels.placing import Work, tiles_in
from wavesmith.compiler.kernels.tiling import Plan
from wavesmith.language.operation import Tensor

Write = Callable[[int], None]  # emits the instructions of one job, for the tile of this number
UNCUT = "uncut"  # in the label after the code for pieces that an edge cuts
ALIGNED = 4  # bytes. A load into LDS is promised to work only from multiples of this (CDNA4 §9.1.7)


class Store(NamedTuple):
    """A step on the way from the registers that were loaded to LDS."""

    write: Write
    copies: Sequence[int]  # that it reads


class Feed:
    """Of a tensor whose rows run along K. A copy is the piece that each thread moves with one instruction."""

    def __init__(self, entry: Entry, plan: Plan, tensor: Tensor, is_w: bool, layout: Layout, start: int) -> None:
        """Its stages lie one after another in LDS, from `start`."""
        self.entry, self.code, self.plan, self.tiling = entry, entry.code, plan, plan.tiling
        self.tensor, self.is_w, self.layout = tensor, is_w, layout
        into_lds = WIDEST if layout.row_bytes >= WIDEST else 4  # the only widths that such a load has
        is_often_misaligned = tensor.size < ALIGNED and tensor in entry.operation.factors[2:]  # 90 bytes at K = 2,880
        self.is_direct = plan.is_direct and layout.bytes >= into_lds * self.code.target.wave
        self.is_direct &= plan.aligned_scales or not is_often_misaligned
        self.width = into_lds if self.is_direct else min(layout.row_bytes, WIDEST)
        self.copies = max(layout.bytes // (self.width * self.tiling.threads), 1)
        self.starts = [start + stage * layout.bytes for stage in range(plan.stages)]
        self.operands = len(layout.operands)

    def piece(self, index: int) -> Place:
        """What thread `index % threads` moves in copy `index // threads`. A load into LDS fills it in lane order."""
        row, byte = divmod(index * self.width % self.layout.bytes, self.layout.row_bytes)
        return Place(row, self.layout.offset(Place(row, byte)) % self.layout.row_bytes if self.is_direct else byte)

    # Registers

    def take_ring(self) -> None:
        words = -(-self.layout.read_bytes // 4) * len(self.layout.operands[0])
        self.ring = [self.code.new("v", words) for _ in range(self.layout.held)]

    def take_registers(self) -> None:
        code, sets = self.code, range(0 if self.is_direct else self.plan.ahead)
        self.data = [[code.new("v", self.width // 4) for _ in range(self.copies)] for _ in sets]
        self.offsets = [code.new("v") for _ in range(self.copies)]
        self.descriptor, self.beyond = code.new("s", 4), code.new("s")

    def open_windows(self) -> None:
        layout, entry, threads = self.layout, self.entry, self.tiling.threads
        self._written = [layout.offset(self.piece(copy * threads)) for copy in range(self.copies)]
        starts = self.starts[:1] if self.is_direct else self.starts
        self._writing = Window(entry, threads, lambda thread: layout.offset(self.piece(thread)), self._written, starts)
        self._open_reading()
        if self.is_direct:
            code, wave = self.code, self.code.target.wave
            self._wave_start = code.new("s")
            with code.scope():
                first = of_thread(entry, threads, lambda thread: layout.offset(self.piece(thread - thread % wave)))
                code.emit("v_readfirstlane_b32", self._wave_start, first)

    def _open_reading(self) -> None:
        layout, entry, threads = self.layout, self.entry, self.tiling.threads
        read = [layout.offset(place) for operand in layout.operands for place in operand]
        self._reading = Window(entry, threads, lambda thread: layout.offset(layout.own(thread)), read, self.starts)

    def registers(self, tile: int, number: int) -> Regs:
        return self.ring[(tile * self.operands + number) % len(self.ring)]

    # Places in memory

    def load_arguments(self) -> None:
        names = strides_of(self.tensor)
        self._base = self.entry.load(self.tensor.name)
        self._strides = {name: self.entry.load(f"{self.tensor.name}.{name}") for name in names}
        self.step: Regs | int = self._strides.get("k_stride", self.layout.row_bytes)

    def locate(self, work: Work, last: Regs, far: Regs) -> None:
        """`last` is the number of the last tile of K. Sets bits of `far` if the descriptor cannot serve."""
        code, entry, strides = self.code, self.entry, self._strides
        for stride in strides.values():
            isa.to_bytes(code, stride, self.tensor.size)
        self._pointers = [code.new("v", 2) for _ in range(self.copies)]
        with code.scope():
            final = code.value("s_sub_u32", entry.n if self.is_w else entry.m, 1)
            first = code.value("s_min_u32", work.first_column if self.is_w else work.first_row, final)
            if self.is_w and entry.operation.interleaved:
                code.emit("s_lshl_b32", first, first, 1)
            if self.tensor.extent.rows > 1:
                code.emit("s_lshr_b32", first, first, log2(self.tensor.extent.rows))
            origin = isa.in_vgprs(code, self._base)
            origin = self._moved(origin, entry.batch, strides["batch_stride"])
            origin = self._moved(origin, first, strides["stride"])
            for word, half in zip(self.descriptor, origin, strict=False):
                code.emit("v_readfirstlane_b32", word, half)
            self._locate_copies(work, first, final, self._moved(origin, last, self.step))
        with code.scope():
            spare_bits: Operand = 32 - self.layout.rows.bit_length()  # that a count of rows leaves to the stride
            if self._is_halved:
                spare_bits = code.value("s_flbit_i32_b32", code.value("s_add_u32", entry.n, self.layout.rows))
            code.emit("s_lshr_b64", code.new("s", 2), strides["stride"], spare_bits)
            code.emit("s_cselect_b32", far, 1, far)
        self._mind_alignment(far, strides["stride"][0])
        code.free(self._base, strides["stride"], strides["batch_stride"])

    def _mind_alignment(self, far: Regs, *distances: Regs) -> None:
        """Sets bits of `far` if a load into LDS could be misaligned. Pieces lie these distances from the first."""
        code = self.code
        if self.is_direct and self.tensor.size < ALIGNED:
            with code.scope():
                bits = self.descriptor[0]
                for distance in distances:
                    bits = code.value("s_or_b32", bits, distance)
                code.emit("s_or_b32", far, far, code.value("s_and_b32", bits, ALIGNED - 1))

    @property
    def _is_halved(self) -> bool:
        return self.is_w and self.tiling.parts > 1 and not self.entry.operation.interleaved

    def _moved(self, pointer: Regs, count: Regs, stride: Regs | int) -> Regs:
        """By an SGPR's count of strides. The old pointer is freed."""
        code, count = self.code, isa.in_vgprs(self.code, count)
        if isinstance(stride, Regs):
            moved = isa.indexed(code, pointer, count, stride)
        else:
            moved = isa.multiply_add(code, code.new("v", 2), count, code.value("s_mov_b32", stride), pointer)
        code.free(pointer, count)
        return moved

    def _locate_copies(self, work: Work, first: Regs, final: Regs, last_tile: Regs) -> None:
        """`last_tile` points into the tensor's row `first`. `final` is the result's last row, or for W its column."""
        code, tiling, threads = self.code, self.tiling, self.tiling.threads
        source_of = tiling.source_of if self.is_w else lambda row: (row, 0)
        own = of_thread(self.entry, threads, lambda thread: source_of(self.piece(thread).row)[0])
        isa.add(code, own, work.first_column if self.is_w else work.first_row, own)
        byte, row = of_thread(self.entry, threads, lambda thread: self.piece(thread).byte), code.new("v")
        start, stride = isa.multiply_add(code, code.new("v", 2), byte, 1, last_tile), self._strides["stride"]
        for copy, (pointer, offset) in enumerate(zip(self._pointers, self.offsets, strict=True)):
            past, part = source_of(self.piece(copy * threads).row)
            code.emit("v_min_u32", row, final, isa.add(code, row, past, own) if past else own)
            if self.is_w and tiling.parts > 1:
                self._pick_part(row, part)
            if self.tensor.extent.rows > 1:
                code.emit("v_lshrrev_b32", row, log2(self.tensor.extent.rows), row)
            isa.add(code, row, first, row, "subrev")
            isa.indexed(code, start, row, stride, pointer)
            isa.add(code, offset, pointer[0], last_tile[0], "sub")

    def _pick_part(self, row: Regs, part: int) -> None:
        """From a column to the row of W that holds its gate or its up. Either `part` or the thread says which."""
        code, tiling = self.code, self.tiling
        with code.scope():
            which = of_thread(self.entry, tiling.threads, lambda thread: tiling.source_of(self.piece(thread).row)[1])
            if part:
                isa.fill(code, which, part)
            if self._is_halved:
                code.emit("v_mul_lo_u32", which, which, self.entry.n)
            else:
                isa.add(code, row, row, row)
            isa.add(code, row, which, row)

    # Tile 0

    def start_last(self, k: Regs, landing: list[Regs]) -> None:
        """Load its whole pieces, and zeros for the others. It has `k` elements."""
        code, self._landing = self.code, landing
        count = k if self.tensor.extent.columns == 1 else tiles_in(code, k, self.tensor.extent.columns)
        self._left = code.value("s_lshl_b32", count, log2(self.tensor.size))
        code.free(*{count} - {k})
        self._room = of_thread(self.entry, self.tiling.threads, lambda thread: self.piece(thread).byte)
        isa.add(code, self._room, self._left, self._room, "sub")
        for data in landing:
            isa.clear(code, data)
        isa.only_where(code, self._room, ">", self.width - 1)
        for data, pointer in zip(landing, self._pointers, strict=True):
            isa.load(code, data, pointer, 0, self.width)
        isa.all_lanes(code)

    def finish_last(self) -> None:
        code, pieces, may_be_cut = self.code, self.layout.bytes // self.width, self.width > self.tensor.size
        has_repeats = may_be_cut and pieces < self.tiling.threads
        if has_repeats:  # another wave's zeros must not land on a cut piece
            isa.only_where(code, self.entry.thread, "<", pieces)
        for data, place in zip(self._landing, self._written, strict=True):
            isa.lds_write(code, data, *self._writing.at(0, place))
        if may_be_cut:
            with code.scope():
                code.value("s_and_b32", self._left, self.width - 1)
            with code.skipped_if("scc0", UNCUT), code.scope():
                isa.only_between(code, self._room, 0, self.width)
                self._copy_part_of_piece()
                isa.all_lanes(code)
        if has_repeats:
            isa.all_lanes(code)
        code.free(self._left, self._room, *self._pointers)

    def _copy_part_of_piece(self) -> None:
        """Each bit of its length is an access of that many bytes. As many as the registers hold are loaded together."""
        self.code.comment("K ends inside a piece")
        sizes = [size for size in (8, 4, 2, 1) if self.tensor.size <= size < self.width]
        while sizes:
            words, used = {}, 0
            while sizes and used < self.width // 4:
                size = sizes.pop(0)
                words[size] = slice(used, used := used + max(size // 4, 1))
            for size, own in words.items():
                with self._part(size) as (start, address):
                    for data, pointer in zip(self._landing, self._pointers, strict=True):
                        isa.load(self.code, data[own], isa.multiply_add(self.code, address, start, 1, pointer), 0, size)
            self.code.need(*self._landing)
            for size, own in words.items():
                with self._part(size) as (start, address):
                    for data, place in zip(self._landing, self._written, strict=True):
                        base, offset = self._writing.at(0, place)
                        isa.lds_write(self.code, data[own], isa.add(self.code, address[0], start, base), offset, size)

    @contextmanager
    def _part(self, size: int) -> Iterator[tuple[Regs, Regs]]:
        """If the cut piece has a part of this size: where in the piece it starts, and two VGPRs."""
        code = self.code
        code.emit("s_bitcmp1_b32", self._left, log2(size), results=0)
        with code.skipped_if("scc0"), code.scope():
            yield code.value("s_and_b32", self._left, self.width - 2 * size), code.new("v", 2)

    # The whole tiles, as jobs for the scheduler

    def start_whole(self, count: Regs) -> None:
        """So that the first turn brings the descriptor to the first of `count` tiles."""
        self._move("s_sub_u32", "s_subb_u32")
        self.code.emit("s_not_b32", self.beyond, count)
        isa.fill(self.code, self.descriptor[3], self.code.family.raw_buffer)

    def turns(self) -> list[Write]:
        """In this order, before each tile's loads. The descriptor's size is all ones until `beyond` reaches 0."""
        return [
            lambda _: self._move("s_add_u32", "s_addc_u32"),
            lambda _: self.code.emit("s_add_u32", self.beyond, self.beyond, 1),
            lambda _: self.code.emit("s_ashr_i32", self.descriptor[2], self.beyond, 31),
        ]

    def _move(self, *opcodes: str) -> None:
        amounts: list[Operand] = [*self.step] if isinstance(self.step, Regs) else [self.step, 0]
        for opcode, word, amount in zip(opcodes, self.descriptor, amounts, strict=False):
            self.code.emit(opcode, word, word, amount)

    def aim(self, copy: int, tile: int) -> None:
        """Before a load into LDS."""
        self.code.emit("s_add_u32", "m0", self._wave_start, self.destination(copy, tile).first, results=0)

    def destination(self, copy: int, tile: int) -> Regs:
        """What waits for a load: its registers, or its place in LDS."""
        if self.is_direct:
            return Regs(isa.LDS, self.starts[tile % len(self.starts)] + self._written[copy])
        return self.data[tile % len(self.data)][copy]

    def load(self, copy: int, tile: int) -> None:
        isa.buffer_load(self.code, self.destination(copy, tile), self.offsets[copy], self.descriptor, self.width)

    def stores(self) -> list[list[Store]]:
        """Each list frees the registers of some copies, which cannot be loaded again before its end."""
        return [[Store(partial(self._store, copy), [copy])] for copy in range(self.copies)]

    def _store(self, copy: int, tile: int) -> None:
        address = self._writing.at(tile % len(self.starts), self._written[copy])
        isa.lds_write(self.code, self.destination(copy, tile), *address)

    def reads(self, number: int) -> list[Write]:
        def read(piece: int, tile: int) -> None:
            data = self.registers(tile, number).split(-(-self.layout.read_bytes // 4))[piece]
            self._read(data, *self._reading.at(tile % len(self.starts), self.layout.offset(places[piece])))

        places = self.layout.operands[number]
        return [partial(read, piece) for piece in range(len(places))]

    def _read(self, data: Regs, address: Regs, offset: int) -> None:
        isa.lds_read(self.code, data, address, offset, self.layout.read_bytes)
