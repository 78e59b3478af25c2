"""From the number of a persistent program's tile to its place. Only scalars are used, so Gluon can call all of it.

    cursor = first_cursor()
    for tile in range(program, tile_count(work, rows, columns), programs):
        spot, cursor = locate(tile, cursor, work, rows, columns, together, batched)

No tile is empty. An end that falls, or that passes the last row, counts as the nearest that does not.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavesmith.torch.gpu.primitives import Work, band


class Cursor(NamedTuple):
    """The expert of the latest tile."""

    expert: Any
    first_tile: Any
    start: Any  # of its rows
    end: Any


class Spot(NamedTuple):
    matrix: Any  # which w: the expert, or the batch. 0 where there is only one
    band: Any  # among all the bands of rows, or among its expert's
    first_row: Any
    end: Any  # of the rows that the tile may touch
    first_column: Any


@triton.jit
def first_cursor() -> "Cursor":
    zero = tl.cast(0, tl.int32)
    return Cursor(zero - 1, zero, zero, zero)


@triton.jit
def tile_count(work: "Work", rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    if work.ends is None:
        bands = _bands(work, rows)
    else:
        bands, start = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
        for expert in range(work.experts):
            end = _end(expert, start, work)
            bands, start = bands + _parts(end - start, rows), end
    return bands * _parts(work.columns, columns)


@triton.jit
def locate(
    tile: tl.tensor,
    cursor: "Cursor",
    work: "Work",
    rows: tl.constexpr,
    columns: tl.constexpr,
    together: tl.constexpr,
    batched: tl.constexpr,
) -> tl.tuple:
    """Its spot, and the cursor for any later tile. So many bands go `together` through the columns of one w, so that
    neighbouring programs share rows of a and of w in the L2 cache. `batched` says that each batch has its own w."""
    across = _parts(work.columns, columns)
    if work.ends is not None:
        matrix, first_tile, start, end = cursor
        following = first_tile + _parts(end - start, rows) * across
        while tile >= following:
            matrix, first_tile, start = matrix + 1, following, end
            end = _end(matrix, start, work)
            following += _parts(end - start, rows) * across
        number, strip = _corner(tile - first_tile, _parts(end - start, rows), across, together)
        first_row, cursor = start + number * rows, Cursor(matrix, first_tile, start, end)
    else:
        if batched:
            down = _parts(work.height, rows)
            matrix = tile // (down * across)
            number, strip = _corner(tile % (down * across), down, across, together)
            number += matrix * down
        else:
            matrix = tile * 0
            number, strip = _corner(tile, _bands(work, rows), across, together)
        first_row, end = band(number, work, rows)
    return Spot(matrix, number, first_row, end, strip * columns), cursor


@triton.jit
def _parts(size: tl.tensor, each: tl.constexpr) -> tl.tensor:
    return (size + (each - 1)) // each


@triton.jit
def _bands(work: "Work", rows: tl.constexpr) -> tl.tensor:
    return _parts(work.rows, rows) if work.batches is None else _parts(work.height, rows) * work.batches


@triton.jit
def _end(expert: tl.tensor, start: tl.tensor, work: "Work") -> tl.tensor:
    given = tl.load(work.ends + expert * work.ends_step)
    return tl.minimum(tl.maximum(given, start), work.rows).to(tl.int32)


@triton.jit
def _corner(tile: tl.tensor, down: tl.tensor, across: tl.tensor, together: tl.constexpr) -> tl.tuple:
    """A tile's band of rows, and its strip of columns."""
    block, within = tile // (together * across), tile % (together * across)
    height = tl.minimum(down - block * together, together)
    return block * together + within % height, within // height
