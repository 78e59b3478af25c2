"""What the kernels and their generated passes are made of: the arguments, and a tile's loads, stores and reductions.

Elements are seen as rows and columns, where a row's number stands for all the leading dimensions. A value is a tensor
of two dimensions, of length 1 along an axis where it does not vary, or a number.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl


class Work(NamedTuple):
    """The arguments that every kernel takes at run time."""

    operands: tuple[Any, ...]  # pointers, or numbers
    results: tuple[Any, ...]  # dense
    seed: Any
    mail: Any  # bytes, where the programs that share a row post their shares of its reductions
    rows: int
    columns: int
    sizes: tuple[int, ...]  # of the leading dimensions, innermost first, without the outermost
    strides: tuple[Any, ...]  # for each operand: (those of the leading dimensions, that of a column); None if all 0
    height: int | None  # the rows of one batch, where that matters
    batches: int | None  # None unless each must start a tile of its own
    ends: Any = None  # of the experts' rows. From here on, for a grouped product
    ends_step: int | None = None
    experts: Any = None  # how many
    expert_strides: tuple[int | None, ...] = ()  # for each operand; None if the experts share it


class Place(NamedTuple):
    """Where a tile lies."""

    first_row: Any
    first_column: Any
    end: Any  # of the rows that it may touch
    row: Any  # [rows, 1]
    column: Any  # [1, columns]
    expert: Any = 0  # whose rows they are, in the type of offsets


_constexpr = lru_cache(maxsize=4096, typed=True)(tl.constexpr)  # each new shape wants dozens, and they are slow to make


class Constants:
    """What a kernel is compiled for. Its repr is Triton's key, so a function's name must hold its hash."""

    def __post_init__(self) -> None:
        vars(self).update({name: _constexpr(value) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Code(Constants):
    passes: Any  # (given values, place, work, code) -> (the results that the kernel stores, the terms of column sums)
    finish: Any  # (column sums, band, given values, place, work, code)
    sums: tuple[Any, ...]  # the type of each column sum
    tables: tuple[int, ...]  # which operands are rope's tables
    partners: tuple[int, ...]  # which given values are also wanted at the other column of their pair
    slots: int  # in the mail, for each row and part
    index: Any  # the type of offsets
    rows: int  # of a tile
    columns: int
    alone: bool  # a row has one tile
    ragged: bool  # a row's last tile passes its end
    run: int  # if not 0, a thread takes no more neighbours, so that all formats share a layout
    stages: int
    fenced: bool  # no load may be put off until others have arrived, as ptxas does to save registers
    head: int  # from here on, rope's geometry
    pairs: int
    interleaved: bool
    turned: int | None  # the columns that it applies to


@triton.jit
def row_offsets(row: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = row * 0
    for dimension in tl.static_range(len(sizes)):
        offset += row % sizes[dimension] * strides[dimension]
        row //= sizes[dimension]
    return offset + row * strides[len(sizes)]


@triton.jit
def band(number: tl.tensor, work: "Work", rows: tl.constexpr) -> tl.tuple:
    """The first row of a band of tiles, and the end of the rows that it may touch."""
    first, end = number * rows, work.rows
    if work.batches is not None:
        each = (work.height + rows - 1) // rows
        start = number // each * work.height
        first, end = start + number % each * rows, start + work.height
    return first, tl.cast(end, first.dtype)


@triton.jit
def place_of(first_row: tl.tensor, first_column: tl.tensor, end: tl.tensor, code: tl.constexpr) -> "Place":
    row, column = first_row + tl.arange(0, code.rows)[:, None], first_column + tl.arange(0, code.columns)[None, :]
    if code.run:
        column = tl.max_contiguous(column, [1, code.run])
    return Place(first_row, first_column, end, row, column)


@triton.jit
def load(
    operand: tl.tensor, strides: tl.tuple, column: tl.tensor, wanted: tl.tensor, place: "Place", work: "Work"
) -> tl.tensor:
    """Only along the dimensions in which the operand varies, and only the `wanted` columns."""
    if not operand.dtype.is_ptr():
        value = operand
    elif strides[0] is None and strides[1] is None:
        value = tl.load(operand)
    elif strides[0] is None:
        value = tl.load(operand + column * strides[1], wanted)
    elif strides[1] is None:
        value = tl.load(operand + row_offsets(place.row, work.sizes, strides[0]), place.row < place.end)
    else:
        offsets = row_offsets(place.row, work.sizes, strides[0]) + column * strides[1]
        value = tl.load(operand + offsets, (place.row < place.end) & wanted)
    if value.dtype == tl.int64:
        value = tl.minimum(tl.maximum(value, -(2**31)), 2**31 - 1).to(tl.int32)
    return value


@triton.jit
def turn(column: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """-1 for the first column of a pair, 1 for the second, and 0 for one that stays."""
    feature = column % code.head
    is_first = feature % 2 == 0 if code.interleaved else feature < code.pairs
    return tl.where(turns(column, code), tl.where(is_first, -1, 1), 0)


@triton.jit
def turns(column: tl.tensor, code: tl.constexpr) -> tl.tensor:
    does = column % code.head < 2 * code.pairs
    if code.turned is not None:
        does &= column < code.turned
    return does


@triton.jit
def partner(column: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """Written so that Triton sees which neighbours stay neighbours, and loads them together."""
    if code.interleaved:
        other = column ^ 1
    else:
        other = column + code.pairs - column % code.head // code.pairs * (2 * code.pairs)
    return other


@triton.jit
def load_table(operand: tl.tensor, strides: tl.tuple, place: "Place", work: "Work", code: tl.constexpr) -> tl.tensor:
    feature = place.column % code.head
    entry = feature // 2 if code.interleaved else feature % code.pairs
    return load(operand, strides, entry, turns(place.column, code), place, work)


@triton.jit
def load_operand(number: tl.constexpr, place: "Place", work: "Work") -> tl.tensor:
    operand = work.operands[number]  # a number that Triton has made a constant is a tensor again
    if work.ends is not None and work.expert_strides[number] is not None:
        operand += place.expert * work.expert_strides[number]
    return load(operand, work.strides[number], place.column, place.column < work.columns, place, work)


@triton.jit
def load_operands(table: tl.constexpr, place: "Place", work: "Work", code: tl.constexpr) -> tl.tuple:
    """`table` loads one of rope's tables."""
    values: tl.tuple = ()
    for number in tl.static_range(len(work.operands)):
        if among(number, code.tables):
            values += (table(work.operands[number], work.strides[number], place, work, code),)
        else:
            values += (load_operand(number, place, work),)
    return values


@triton.constexpr_function
def among(number: int, numbers: tuple[int, ...]) -> bool:
    return number in numbers


@triton.jit
def swapped(value: tl.tensor, place: "Place", code: tl.constexpr) -> tl.tensor:
    """Each element at its partner's column, where a tile holds whole pairs a power of two apart."""
    apart: tl.constexpr = 1 if code.interleaved else code.pairs
    halves = spread(value, place).reshape(code.rows, code.columns // (2 * apart), 2, apart)
    first, second = halves.permute(0, 1, 3, 2).split()
    return tl.join(second, first).permute(0, 1, 3, 2).reshape(code.rows, code.columns)


@triton.jit
def spread(value: tl.tensor, place: "Place") -> tl.tensor:
    """Over the whole tile."""
    return tl.broadcast(value, place.row + place.column)[0]


@triton.jit
def ungrouped(value: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """From a value for each group of a quantiser to one for each element."""
    down: tl.constexpr = value.shape[0]
    across: tl.constexpr = value.shape[1]
    each = value[:, None, :, None].broadcast_to(down, code.rows // down, across, code.columns // across)
    return each.reshape(code.rows, code.columns)


@triton.jit
def fourfold(value: tl.tensor) -> tl.tensor:
    """Assembly takes whole registers of narrow values, and a tile may have just one row."""
    value = tl.join(value, value)
    return tl.join(value, value)


@triton.jit
def onefold(value: tl.tensor) -> tl.tensor:
    return value.split()[0].split()[0]


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def lesser(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def in_columns(value: tl.tensor, padding: tl.constexpr, place: "Place", work: "Work", code: tl.constexpr) -> tl.tensor:
    """With `padding` past the end of each row."""
    value = spread(value, place)
    if code.ragged:
        value = tl.where(place.column < work.columns, value, tl.cast(padding, value.dtype))
    return value


@triton.jit
def in_rows(value: tl.tensor, place: "Place") -> tl.tensor:
    """With zeros below the last row."""
    value = spread(value, place)
    return tl.where(place.row < place.end, value, tl.cast(0, value.dtype))


@triton.jit
def largest_of_groups(sizes: tl.tensor, rows: tl.constexpr, columns: tl.constexpr, place: "Place") -> tl.tensor:
    """[groups down, groups across]. A tile that is lower than a group holds all of its rows."""
    if rows > 1:
        sizes = in_rows(sizes, place)
    height: tl.constexpr = sizes.shape[0]
    across: tl.constexpr = sizes.shape[1] // columns
    largest = tl.reduce(sizes.reshape(height, across, columns), 2, greater)
    if rows > 1:
        down: tl.constexpr = (height + rows - 1) // rows
        largest = tl.reduce(largest.reshape(down, height // down, across), 1, greater)
    return largest


@triton.jit
def raise_amax(amax: tl.tensor, sizes: tl.tensor) -> None:
    """As integers, sizes keep their order and NaN is the greatest."""
    bits = tl.max(tl.abs(sizes).to(tl.int32, bitcast=True))
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def nibbles(codes: tl.tensor, place: "Place", work: "Work", code: tl.constexpr) -> tl.tensor:
    low, high = in_columns(codes, 0, place, work, code).reshape(code.rows, code.columns // 2, 2).split()
    return low | high << 4


@triton.jit
def _put(pointers: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    kind: tl.constexpr = pointers.dtype.element_ty
    tl.store(pointers, value.to(kind, bitcast=value.dtype.primitive_bitwidth == kind.primitive_bitwidth), wanted)


@triton.jit
def store(result: tl.tensor, value: tl.tensor, place: "Place", work: "Work", code: tl.constexpr) -> None:
    """A value for each element, or for each two."""
    column, columns = place.column, work.columns
    if value.shape[1] < code.columns:
        column, columns = place.first_column // 2 + tl.arange(0, value.shape[1])[None, :], (work.columns + 1) // 2
    _put(result + (place.row * columns + column), value, (place.row < place.end) & (column < columns))


@triton.jit
def store_groups(
    result: tl.tensor,
    value: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    by_columns: tl.constexpr,
    place: "Place",
    work: "Work",
) -> None:
    row = place.first_row + tl.arange(0, value.shape[0])[:, None] * rows
    group, across = (
        place.first_column // columns + tl.arange(0, value.shape[1])[None, :],
        tl.cdiv(work.columns, columns),
    )
    offsets = row * across + group
    if by_columns or rows > 1:
        batch, within, down = row // work.height, row % work.height // rows, tl.cdiv(work.height, rows)
        offsets = batch * down * across + (group * down + within if by_columns else within * across + group)
    _put(result + offsets, value, (row < place.end) & (group < across))


@triton.jit
def store_rows(result: tl.tensor, value: tl.tensor, place: "Place") -> None:
    """A value for each whole row."""
    _put(result + place.row, value, (place.row < place.end) & (place.first_column == 0))


@triton.jit
def store_row_parts(result: tl.tensor, value: tl.tensor, place: "Place", work: "Work", code: tl.constexpr) -> None:
    part, parts = place.first_column // code.columns, (work.columns + code.columns - 1) // code.columns
    # With its axis of length 1, Gluon would store a value once for each register of the tile.
    row, value = tl.reduce(place.row, 1, add), tl.reduce(value, 1, add)
    _put(result + (row * parts + part), value, (row < place.end) & (part < parts))


@triton.jit
def store_columns(result: tl.tensor, value: tl.tensor, number: tl.tensor, place: "Place", work: "Work") -> None:
    """A value for each column of a band."""
    _put(result + (number * work.columns + place.column), value, place.column < work.columns)
