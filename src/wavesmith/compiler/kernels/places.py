"""Where a lane's elements lie in each tensor: a pointer to its first one, which follows it down the rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from wavesmith.compiler.kernels import isa
from wavesmith.compiler.kernels.abi import Entry, strides_of
from wavesmith.compiler.kernels.builder import Regs
from wavesmith.compiler.kernels.isa import log2
from wavesmith.language.plan import Plan
from wavesmith.language.shapes import ALL, COLUMN, ROW, Extent
from wavesmith.language.tensors import Tensor

_TOGETHER = 6  # tensors whose arguments are loaded with one wait


def _lies_by_columns(tensor: Tensor) -> bool:
    """Whether the values of neighbouring rows are neighbours."""
    return tensor.by_columns or tensor.extent == ROW


def with_parts(entry: Entry, plan: Plan, parts: Extent) -> Plan:
    """Its partial results, each of so many rows or columns."""
    partial = {tensor.extent for tensor in plan.stores.values() if tensor.partial}
    entry.parts = Extent(parts.rows * (COLUMN in partial), parts.columns * (ROW in partial))
    return replace(plan, stores={name: sized(tensor, parts) for name, tensor in plan.stores.items()})


def sized(tensor: Tensor, parts: Extent) -> Tensor:
    if not tensor.partial:
        return tensor
    return replace(tensor, extent=Extent(1, parts.columns) if tensor.extent == ROW else Extent(parts.rows, 1))


class Places:
    def __init__(self, entry: Entry, row: Regs, column: Regs, row_step: int = 0, same_row: Regs | None = None) -> None:
        """`row` and `column` are the lane's first, and its rows lie `row_step` apart, if it has several.

        Where all lanes have one row, `same_row` is an SGPR that holds it too.
        """
        self.entry, self.code = entry, entry.code
        self.row, self.column, self.row_step, self.same_row = row, column, row_step, same_row
        self.tables = [entry.operation.inputs[name] for name in entry.operation.tables]
        self.bases: dict[Tensor, Regs] = {}  # in SGPRs, until there is a pointer
        self.pointers: dict[Tensor, Regs] = {}
        self.strides: dict[Tensor, Regs] = {}  # in bytes: between the lane's rows, or between columns
        self.reached: dict[Tensor, int] = {}  # the row that each pointer is at, past the lane's first

    def prepare(self, tensors: Iterable[Tensor]) -> None:
        """The scalar part of `locate`. It takes no VGPR, so it can be done early, while loads are on their way."""
        code, entry = self.code, self.entry
        wanted = [each for each in dict.fromkeys(tensors) if each not in self.bases and each not in self.pointers]
        for start in range(0, len(wanted), _TOGETHER):
            some = wanted[start : start + _TOGETHER]
            self.bases |= {each: entry.load(each.name) for each in some}
            strides = {each: entry.load(f"{each.name}.stride") for each in some if "stride" in strides_of(each)}
            self._add_batches(some, [self.bases[each] for each in some])
            for tensor, stride in strides.items():
                isa.to_bytes(code, stride, tensor.size)
                if self.same_row and not tensor.by_columns:
                    with self._divided(self.same_row, tensor.extent.rows) as index:
                        isa.scalar_advance(code, self.bases[tensor], isa.scalar_product(code, index, stride))
                    code.free(stride)
                else:
                    self.strides[tensor] = stride

    def locate(self, tensors: Iterable[Tensor]) -> None:
        wanted = [each for each in dict.fromkeys(tensors) if each not in self.pointers]
        for start in range(0, len(wanted), _TOGETHER):
            self.prepare(some := wanted[start : start + _TOGETHER])
            for tensor in some:
                self.pointers[tensor] = self._pointer(tensor, base := self.bases.pop(tensor))
                self.code.free(base)
                stride = None if tensor.by_columns else self.strides.get(tensor)
                if stride and not self.row_step:
                    self.code.free(self.strides.pop(tensor))
                elif stride and self.row_step > 1:
                    self.code.emit("s_lshl_b64", stride, stride, log2(self.row_step))

    def _add_batches(self, tensors: Sequence[Tensor], bases: Sequence[Regs]) -> None:
        code, entry = self.code, self.entry
        code.emit("s_cmp_eq_u32", entry.batch, 0, results=0)
        with code.skipped_if("scc1"), code.scope():
            strides = [entry.load(f"{each.name}.batch_stride") for each in tensors]
            for tensor, base, stride in zip(tensors, bases, strides, strict=True):
                isa.to_bytes(code, stride, tensor.size)
                isa.scalar_advance(code, base, isa.scalar_product(code, entry.batch, stride))

    def _pointer(self, tensor: Tensor, base: Regs) -> Regs:
        code, (rows, columns) = self.code, tensor.extent
        major, minor = (self.row, rows), (self.column, ALL if tensor in self.tables else columns)
        if _lies_by_columns(tensor):
            major, minor = minor, major
        pointer = code.new("v", 2)
        if minor[1] == ALL:
            isa.copy(code, pointer, base)
        else:
            with self._divided(*minor) as index:
                isa.multiply_add(code, pointer, index, tensor.size, base)
        if stride := self.strides.get(tensor):
            with self._divided(*major) as index:
                first, pointer = pointer, isa.indexed(code, pointer, index, stride)
            code.free(first)
        return pointer

    @contextmanager
    def _divided(self, index: Regs, by: int) -> Iterator[Regs]:
        if by == 1:
            yield index
            return
        shift = ("s_lshr_b32", index, log2(by)) if index.file == "s" else ("v_lshrrev_b32", log2(by), index)
        yield (quotient := self.code.value(*shift))
        self.code.free(quotient)

    def forget(self, tensors: Iterable[Tensor] | None = None) -> None:
        for tensor in list(self.pointers if tensors is None else tensors):
            self.code.free(*filter(None, [self.pointers.pop(tensor, None), self.strides.pop(tensor, None)]))
            self.reached.pop(tensor, None)

    @contextmanager
    def at(self, tensor: Tensor, row: int, column: int) -> Iterator[tuple[Regs, int]]:
        """A pointer and an offset, for a place past the lane's first. All lanes must be on, and rows never go back."""
        code, pointer, (rows, columns) = self.code, self.pointers[tensor], tensor.extent
        across = 0 if columns == ALL or tensor in self.tables else column // columns
        if not _lies_by_columns(tensor):
            if rows == 1:
                self._descend(tensor, row)
            yield pointer, across * tensor.size
            return
        moved = isa.copied(code, pointer) if across else pointer
        for _ in range(across):
            isa.advance(code, moved, self.strides[tensor])
        yield moved, row // rows * tensor.size
        if across:
            code.free(moved)

    def _descend(self, tensor: Tensor, row: int) -> None:
        for _ in range(self.reached.get(tensor, 0), row, self.row_step or 1):
            isa.advance(self.code, self.pointers[tensor], self.strides[tensor])
        self.reached[tensor] = row

    def move_down(self, rows: int) -> None:
        """For the next pass of a loop over matrices, which has counted rows from its own first."""
        for tensor in self.strides:
            self._descend(tensor, rows)
        self.reached.clear()

    def move_right(self, columns: int) -> None:
        """The same along the row."""
        code, steps = self.code, dict[int, Regs]()
        with code.scope():
            for tensor, pointer in self.pointers.items():
                if tensor.extent.columns == ALL or tensor in self.tables:
                    continue
                count = columns // tensor.extent.columns
                if tensor.by_columns:
                    step = code.new("s", 2)
                    code.emit("s_lshl_b64", step, self.strides[tensor], log2(count))
                elif (size := count * tensor.size) in steps:
                    step = steps[size]
                else:
                    step = steps[size] = isa.constant_step(code, size)
                isa.advance(code, pointer, step)
        isa.add(code, self.column, columns, self.column)
