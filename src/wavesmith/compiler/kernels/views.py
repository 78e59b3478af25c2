"""A workgroup's view of its kernel's arguments: one expert's rows, and one range of K.

Either makes the problem a smaller one of the same kind. So the view cuts M and K down, and moves each pointer as it is
loaded, and the main loop and the epilogue know of neither.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from wavesmith.compiler.kernels import isa
from wavesmith.compiler.kernels.builder import Builder, Regs
from wavesmith.compiler.kernels.isa import log2
from wavesmith.language.operation import Operation, Tensor
from wavesmith.language.product import Product, check_starts_anywhere
from wavesmith.language.shapes import ALL

MOST_RANGES = 256  # of K
_SPLIT_BYTES = 128  # of a row: a cache line, and as much as a tile takes at once


class _Move(NamedTuple):
    """(`steps` >> `shift`) steps."""

    steps: Regs
    stride: str | None  # the argument that holds a step, in elements. With none, it is one element
    shift: int = 0
    in_parts: bool = False  # its steps are rows, of which a part has a number that is not yet known


def split_unit(product: Product) -> int:
    """The elements of K that always lie in one range. They are whole groups of any scales."""
    return _SPLIT_BYTES * 8 // min(fmt.bits for fmt in product.dtypes)


def slots(m: int, rows: int, experts: int) -> int:
    """The workgroups along x that any groups within `m` rows need, in tiles of `rows`."""
    return (m >> log2(rows)) + experts if m and experts else 0


class View:
    def __init__(self, code: Builder, operation: Operation, argument: Callable[[str], Regs]) -> None:
        """`argument` loads one as the launch gave it."""
        self.code, self.operation, self._argument = code, operation, argument
        self.first_row: Regs | None = None  # of the expert, among all rows
        self._expert: Regs | None = None
        self._k: Regs | None = None
        self._moves: dict[str, list[_Move]] = defaultdict(list)
        self._tensors = {each.name: each for each in operation.tensors}

    def load(self, name: str, part_rows: int) -> Regs:
        """`part_rows` are summed in each of this launch's partial sums of columns."""
        if name == "K" and self._k:
            copy = self.code.new("s", align=2)
            self.code.emit("s_mov_b32", copy, self._k)
            return copy
        value = self._argument(name)
        for move in self._moves.get(name, ()):
            self._move(value, self._tensors[name], move._replace(shift=log2(part_rows)) if move.in_parts else move)
        return value

    def _move(self, pointer: Regs, tensor: Tensor, move: _Move) -> None:
        code = self.code
        with code.scope():
            count = code.value("s_lshr_b32", move.steps, move.shift) if move.shift else move.steps
            if move.stride:
                distance = isa.scalar_product(code, count, self._argument(f"{tensor.name}.{move.stride}"))
            else:
                distance = isa.fill(code, code.new("s", 2))
                code.emit("s_mov_b32", distance[0], count)
            isa.to_bytes(code, distance, tensor.size)
            isa.scalar_advance(code, pointer, distance)

    # Grouped rows

    def take_expert(self, slot: Regs, m: Regs, rows: int) -> None:
        """`slot` becomes the tile's number among its expert's, and `m` that expert's rows. A spare workgroup ends here.

        Expert e's tiles start at slot ends[e-1] // rows + e. That leaves room for every group's ragged tile, and needs
        no sum over the groups: a bisection of `ends` finds the expert. Whatever `ends` holds, the rows lie within M.
        """
        code = self.code
        code.comment("find the tile's expert")
        expert, start = (isa.fill(code, code.new("s")) for _ in range(2))
        with code.scope():
            end = self._bisect(slot, m, rows, expert, start)
            code.emit("s_sub_u32", slot, slot, expert)
            code.emit("s_sub_u32", slot, slot, code.value("s_lshr_b32", start, log2(rows)))
            code.emit("s_sub_u32", m, end, start)
            code.emit("s_max_i32", m, m, 0)
            code.emit("s_cmp_lt_u32", code.value("s_mul_i32", slot, rows), m, results=0)
            with code.skipped_if("scc1"):
                code.end()
        self.first_row = start
        for tensor in self._tensors.values():
            self._moves[tensor.name] += self._to_expert(tensor, expert, start)

    def take_whole_expert(self, z: Regs, m: Regs) -> None:
        """`z` is the expert, and becomes the only batch. `m` becomes its rows."""
        code = self.code
        self._expert, self.first_row = code.value("s_mov_b32", z), isa.fill(code, code.new("s"))
        with code.scope():
            ends = self._argument("ends")
            code.emit("s_cmp_eq_u32", z, 0, results=0)
            with code.skipped_if("scc1"):
                code.emit("s_mov_b32", self.first_row, self._end_of(ends, code.value("s_sub_u32", z, 1), m))
            code.emit("s_sub_u32", m, self._end_of(ends, z, m), self.first_row)
            code.emit("s_max_i32", m, m, 0)
        isa.fill(code, z)
        for tensor in self._tensors.values():
            self._moves[tensor.name] += [_Move(self._expert, "batch_stride")] * (tensor.extent.rows == ALL)

    def read_parts(self, part_rows: int) -> None:
        """The whole expert's matrices are partial sums of columns, which lie in slots as its tiles do."""
        assert self._expert and self.first_row
        for tensor in self.operation.inputs.values():
            if tensor.extent.rows != ALL:
                self._moves[tensor.name] += [
                    _Move(self.first_row, "stride", log2(part_rows)),
                    _Move(self._expert, "stride"),
                ]

    def _end_of(self, ends: Regs, expert: Regs, m: Regs) -> Regs:
        """In a new register, and at most `m`."""
        code, end = self.code, self.code.new("s")
        with code.scope():
            place = isa.fill(code, code.new("s", 2))
            code.emit("s_mov_b32", place[0], expert)
            isa.to_bytes(code, place, 4)
            isa.scalar_advance(code, place, ends)
            code.emit("s_min_u32", end, isa.load_scalars(code, end, place, 0), m)
        return end

    def _bisect(self, slot: Regs, m: Regs, rows: int, low: Regs, start: Regs) -> Regs:
        """Leaves the expert in `low`, and its first row in `start`. Gives its end, which is 0 past the last expert."""
        code = self.code
        high, ends, end = self._argument("E"), self._argument("ends"), isa.fill(code, code.new("s"))
        again, found = code.new_label("bisect"), code.new_label("found")
        code.emit("s_cmp_lt_i32", low, high, results=0)
        code.branch("scc0", found)
        code.label(again)
        with code.scope():
            middle = code.value("s_add_u32", low, high)
            code.emit("s_lshr_b32", middle, middle, 1)
            own = self._end_of(ends, middle, m)
            after, its_slot = code.value("s_add_u32", middle, 1), code.value("s_lshr_b32", own, log2(rows))
            code.emit("s_add_u32", its_slot, its_slot, after)
            code.emit("s_cmp_le_u32", its_slot, slot, results=0)
            for kept, beyond, before in ((low, after, low), (start, own, start), (high, high, middle), (end, end, own)):
                code.emit("s_cselect_b32", kept, beyond, before)
        code.emit("s_cmp_lt_i32", low, high, results=0)
        code.branch("scc1", again)
        code.label(found)
        return end

    def _to_expert(self, tensor: Tensor, expert: Regs, start: Regs) -> list[_Move]:
        operation, product = self.operation, self.operation.product
        if tensor.name == "amax":
            return []
        if tensor.partial and tensor.extent.rows == ALL:
            return [_Move(start, "stride", in_parts=True), _Move(expert, "stride")]
        if tensor.extent.rows == ALL or tensor in operation.factors[1::2]:
            return [_Move(expert, "batch_stride")]
        check_starts_anywhere(tensor.name, tensor.extent)
        is_transposed = product is not None and product.a.transposed and tensor is operation.factors[0]
        is_vector = tensor.extent.columns == ALL and not tensor.partial
        return [_Move(start, None if is_transposed or is_vector or tensor.by_columns else "stride")]

    # Split K

    def skip_layers(self, batch: Regs) -> None:
        """A batch stride is that between layers, and the kernel will itself add one for each batch."""
        for tensor in self.operation.inputs.values():
            if tensor.layers > 1:
                skipped = self.code.value("s_mul_i32", batch, tensor.layers - 1)
                self._moves[tensor.name].append(_Move(skipped, "batch_stride"))

    def take_range(self, z: Regs) -> None:
        """`z` is batch × split + range, and becomes the batch. The results go to layer `z`.

        The ranges are equally long, but for the last ones, which may be short or empty.
        """
        code, product = self.code, self.operation.product
        assert product
        code.comment("this workgroup's range of K")
        unit, count = split_unit(product), product.split
        self._k, first, layer = self._argument("K"), code.new("s"), code.value("s_mov_b32", z)
        with code.scope():
            isa.scalar_quotient(code, z, z, count)
            number = code.value("s_sub_u32", layer, code.value("s_mul_i32", z, count))
            code.emit("s_sub_u32", layer, layer, z)
            length = code.value("s_add_u32", self._k, unit * count - 1)
            code.emit("s_lshr_b32", length, length, log2(unit))
            isa.scalar_quotient(code, length, length, count)
            code.emit("s_lshl_b32", length, length, log2(unit))
            code.emit("s_mul_i32", first, number, length)
            code.emit("s_min_u32", first, first, self._k)
            code.emit("s_sub_u32", self._k, self._k, first)
            code.emit("s_min_u32", self._k, self._k, length)
        for tensor in self.operation.results:
            self._moves[tensor.name].append(_Move(layer, "batch_stride"))
        codes, scales = self.operation.factors[:2], self.operation.factors[2:]
        strides = ["stride" if each.transposed else None for each in product.factors]
        strides += ["k_stride" if each.any_layout else None for each in scales]
        for tensor, stride in zip(codes + scales, strides, strict=True):
            self._moves[tensor.name].append(_Move(first, stride, log2(tensor.extent.columns)))
