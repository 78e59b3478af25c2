"""Feeds for a factor whose slow axis is K. A piece is some neighbouring positions (rows of A, or of W) at one k.

Where the matrix's edge cuts a piece, a load of it would pass the end of a row. Such a workgroup takes each tile of K as
it takes the last, under masks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from wavesmith.compiler.kernels import isa
from wavesmith.compiler.kernels.abi import Entry
from wavesmith.compiler.kernels.builder import Regs
from wavesmith.compiler.kernels.feeds import UNCUT, Feed, Store
from wavesmith.compiler.kernels.isa import log2
from wavesmith.compiler.kernels.layouts import Layout, Window, of_thread
from wavesmith.compiler.kernels.multipliers import Place
from wavesmith.compiler.kernels.placing import Work
from wavesmith.compiler.kernels.tiling import Plan
from wavesmith.compiler.kernels.transposed_layouts import Blocks, blocks_of, memory_layout, positions, transposing_read
from wavesmith.language.tensors import Tensor

# Selectors of v_perm_b32 that interleave the low, and the high, halves of two registers: by the bytes in an element.
_ZIPS = {2: (0x05040100, 0x07060302), 1: (0x05010400, 0x07030602)}


def transposed_feed(entry: Entry, plan: Plan, tensor: Tensor, is_w: bool, start: int) -> Feed:
    assert plan.buffers
    position = positions(plan.tiling, is_w, entry.operation.interleaved)
    if read := transposing_read(plan.tiling, is_w, position):
        layout = memory_layout(plan.tiling, is_w, plan.buffers, position, read)
        return _ByReads(entry, plan, tensor, is_w, layout, start, read.opcode)
    return _ByBlocks(entry, plan, tensor, is_w, blocks_of(plan.tiling, is_w, plan.buffers, position), start)


class _Transposed(Feed):
    """The side that faces memory. A piece's row is its k, and its byte counts along the tile's positions."""

    @property
    def _run(self) -> int:
        """The bytes of a tile that are contiguous at one k."""
        return (self.tiling.columns if self._is_halved else self.tiling.rows_of(self.is_w)) * self.tensor.size

    def load_arguments(self) -> None:
        super().load_arguments()
        self.step = self._strides["stride"]  # until `start_whole` makes it a tile's

    def locate(self, work: Work, last: Regs, far: Regs) -> None:
        code, entry, size, stride = self.code, self.entry, self.tensor.size, self._strides["stride"]
        for each in self._strides.values():
            isa.to_bytes(code, each, size)
        first, end = (work.first_column, entry.n) if self.is_w else (work.first_row, entry.m)
        each_bytes = size * (self.tiling.parts if self.is_w and not self._is_halved else 1)
        self._inside = code.value("s_sub_u32", end, first)  # the bytes of a run that the matrix has
        code.emit("s_min_u32", self._inside, self._inside, self._run // each_bytes)
        code.emit("s_lshl_b32", self._inside, self._inside, log2(each_bytes))
        self._last_tile = code.new("v", 2)
        with code.scope():
            origin = self._moved(isa.in_vgprs(code, self._base), entry.batch, self._strides["batch_stride"])
            origin = self._moved(origin, first, each_bytes)
            for word, half in zip(self.descriptor, origin, strict=False):
                code.emit("v_readfirstlane_b32", word, half)
            before = isa.in_vgprs(code, code.value("s_lshl_b32", last, log2(self.tiling.depth)))
            isa.indexed(code, origin, before, stride, self._last_tile)
        code.free(self._base, self._strides["batch_stride"])
        self._own = [of_thread(entry, self.tiling.threads, partial(self._part_of_piece, part)) for part in range(2)]
        for copy, offset in enumerate(self.offsets):
            with self._pointer(copy) as pointer:
                isa.add(code, offset, pointer[0], self._last_tile[0], "sub")
        with code.scope():
            beyond = code.value("s_or_b32", stride[0], entry.n if self._is_halved else 0)
            code.emit("s_lshr_b32", beyond, beyond, 31 - log2(self.tiling.depth))
            for excess in (beyond, stride[1], code.value("s_and_b32", self._inside, self.width - 1)):
                code.emit("s_or_b32", far, far, excess)
            halves = [code.value("s_lshl_b32", entry.n, log2(size))] if self._is_halved else []
            self._mind_alignment(far, stride[0], *halves)

    def _part_of_piece(self, part: int, thread: int) -> int:
        return self.piece(thread)[part]

    def _place(self, copy: int) -> tuple[Regs, Regs]:
        """The thread's k and byte, in new registers."""
        row, byte = self.piece(copy * self.tiling.threads)
        return self.code.value("v_xor_b32", row, self._own[0]), self.code.value("v_xor_b32", byte, self._own[1])

    @contextmanager
    def _pointer(self, copy: int) -> Iterator[Regs]:
        """Into the last tile. A piece past the edge repeats the run's first."""
        code = self.code
        with code.scope():
            k, byte = self._place(copy)
            part = code.value("v_lshrrev_b32", log2(self._run), byte) if self._is_halved else None
            if part:
                code.emit("v_and_b32", byte, self._run - 1, byte)
            code.emit("v_cmp_gt_u32", code.vcc, self._inside, byte)
            code.emit("v_cndmask_b32", byte, 0, byte, code.vcc)
            if part:
                code.emit("v_mul_lo_u32", part, part, self.entry.n)
            start = isa.multiply_add(code, code.new("v", 2), byte, 1, self._last_tile)
            start = isa.multiply_add(code, code.new("v", 2), part, self.tensor.size, start) if part else start
            yield isa.indexed(code, start, k, self._strides["stride"])

    # Tile 0

    def start_last(self, k: Regs, landing: list[Regs]) -> None:
        code, self._landing = self.code, landing
        for copy, data in enumerate(landing):
            isa.fill(code, data)
            with self._only(copy, k, is_cut=False), self._pointer(copy) as pointer:
                isa.load(code, data, pointer, 0, self.width)
        with code.scope():
            left = code.value("s_and_b32", self._inside, self.width - 1)
            with code.skipped_if("scc0", UNCUT):
                self._load_cut_pieces(k, left)
        code.free(self._inside, self._last_tile, *self._own)

    @contextmanager
    def _only(self, copy: int, k: Regs, is_cut: bool) -> Iterator[None]:
        """The lanes whose piece is at one of the first `k`, and is cut by the edge, or else is whole."""
        code = self.code
        with code.scope():
            own_k, room = self._place(copy)
            code.emit("v_and_b32", room, self._run - 1, room)
            isa.add(code, room, self._inside, room, "sub")
            isa.only_where(code, isa.add(code, own_k, k, own_k, "sub"), ">", 0)
            isa.only_where(code, room, ">", 0 if is_cut else self.width - 1)
            if is_cut:
                isa.only_where(code, room, "<", self.width)
        yield
        isa.all_lanes(code)

    def _load_cut_pieces(self, k: Regs, left: Regs) -> None:
        """They all have `left` bytes. The last element comes first, and each pushes the others up."""
        code, size, again = self.code, self.tensor.size, self.code.new_label("element")
        code.comment("the edge is inside a piece: one element at a time")
        elements = [code.new("v") for _ in self._landing]
        code.label(again)
        code.emit("s_sub_u32", left, left, size)
        for copy, element in enumerate(elements):
            with self._only(copy, k, is_cut=True), self._pointer(copy) as pointer:
                isa.load(code, element, isa.multiply_add(code, code.new("v", 2), left, 1, pointer), 0, size)
        for copy, (element, data) in enumerate(zip(elements, self._landing, strict=True)):
            with self._only(copy, k, is_cut=True):
                code.emit("v_lshlrev_b32", element, 32 - 8 * size, element)
                for word, below in reversed(list(zip(data, [element, *data], strict=False))):
                    code.emit("v_alignbit_b32", word, word, below, 32 - 8 * size)
        code.emit("s_cmp_eq_u32", left, 0, results=0)
        code.branch("scc0", again)

    def start_whole(self, count: Regs) -> None:
        self.code.emit("s_lshl_b64", self.step, self.step, log2(self.tiling.depth))
        super().start_whole(count)


class _ByReads(_Transposed):
    """LDS holds the tile as memory does, and its reads transpose."""

    def __init__(
        self, entry: Entry, plan: Plan, tensor: Tensor, is_w: bool, layout: Layout, start: int, opcode: str
    ) -> None:
        super().__init__(entry, plan, tensor, is_w, layout, start)
        self._opcode = opcode

    def piece(self, index: int) -> Place:
        """The swizzle is its own inverse."""
        layout = self.layout
        place = Place(*divmod(index * self.width % layout.bytes, layout.row_bytes))
        return Place(*divmod(layout.offset(place), layout.row_bytes)) if self.is_direct else place

    def finish_last(self) -> None:
        for data, place in zip(self._landing, self._written, strict=True):
            isa.lds_write(self.code, data, *self._writing.at(0, place))

    def _read(self, data: Regs, address: Regs, offset: int) -> None:
        self.code.emit(self._opcode, data, address, after=f"offset:{offset}" * bool(offset))


class _ByBlocks(_Transposed):
    """Each thread loads some neighbouring k of a few positions, and writes each position's to its row of LDS."""

    def __init__(self, entry: Entry, plan: Plan, tensor: Tensor, is_w: bool, blocks: Blocks, start: int) -> None:
        super().__init__(entry, plan, tensor, is_w, blocks.layout, start)
        self.blocks, self.is_direct, self.width = blocks, False, blocks.width
        self.copies = max(self.layout.bytes // (self.width * self.tiling.threads), blocks.depth)

    def piece(self, index: int) -> Place:
        copy, thread = divmod(index, self.tiling.threads)
        block, later = divmod(copy, self.blocks.depth)
        k, position = self.blocks.first(block * self.tiling.threads + thread)
        return Place(k + later, position * self.tensor.size)

    def _offset(self, number: int, position: int = 0) -> int:
        """In LDS, of one position of the block of this number."""
        k, first = self.blocks.first(number)
        return self.layout.offset(Place(self.blocks.row(first + position), k * self.tensor.size))

    def take_registers(self) -> None:
        super().take_registers()
        code, size, words = self.code, self.tensor.size, self.blocks.depth * self.tensor.size // 4
        self._zips = {each: [code.value("s_mov_b32", zip_) for zip_ in _ZIPS[each]] for each in _ZIPS if each >= size}
        self._pairs = [code.new("v") for _ in range(2 * words if size == 1 else 0)]
        self._turned = [code.new("v", words) for _ in range(2)]  # one is made while the other is written

    def open_windows(self) -> None:
        entry, threads = self.entry, self.tiling.threads
        blocks, each = range(self.copies // self.blocks.depth), range(self.width // self.tensor.size)
        written = [self._offset(block * threads, position) for block in blocks for position in each]
        self._writing = Window(entry, threads, self._offset, written, self.starts)
        self._open_reading()

    def finish_last(self) -> None:
        for block in range(self.copies // self.blocks.depth):
            for write, _ in self._steps(block, lambda _: self._landing):
                write(0)

    def stores(self) -> list[list[Store]]:
        blocks = range(self.copies // self.blocks.depth)
        return [list(self._steps(block, lambda tile: self.data[tile % len(self.data)])) for block in blocks]

    def _steps(self, block: int, data: Callable[[int], Sequence[Regs]]) -> Iterator[Store]:
        """`data` gives a tile's copies. Bytes are first joined in pairs, and then go the way of 16-bit elements."""
        size, copies = self.tensor.size, range(block * self.blocks.depth, (block + 1) * self.blocks.depth)

        def loaded(word: int, tile: int) -> list[Regs]:
            return [data(tile)[copy][word] for copy in copies]

        for position in range(self.width // size):
            (word, byte), turned = divmod(position * size, 4), self._turned[position % 2]
            halves = self._zips[2][position % 2]
            if size == 2:
                yield Store(partial(self._zip, list(turned), partial(loaded, word), halves), copies)
            else:
                if byte % 2 == 0:
                    yield Store(
                        partial(self._zip, self._pairs, partial(loaded, word), self._zips[1][byte // 2]), copies
                    )
                yield Store(partial(self._zip, list(turned), lambda _: self._pairs, halves), ())
            yield Store(partial(self._write, turned, self._offset(block * self.tiling.threads, position)), ())

    def _zip(
        self, results: Sequence[Regs], sources: Callable[[int], Sequence[Regs]], selector: Regs, tile: int
    ) -> None:
        given = sources(tile)
        for result, even, odd in zip(results, given[0::2], given[1::2], strict=True):
            self.code.emit("v_perm_b32", result, odd, even, selector)

    def _write(self, data: Regs, place: int, tile: int) -> None:
        isa.lds_write(self.code, data, *self._writing.at(tile % len(self.starts), place))
