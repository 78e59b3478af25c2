"""How accumulators lie in registers, and the ways to cut, load and sum them that move least between threads."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from wavesmith.torch.gpu.primitives import Place, Work, add, load, load_table


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def pieces(value: gl.tensor, rows: gl.constexpr, columns: gl.constexpr) -> gl.tuple:
    """Row after row. No element leaves its thread."""
    height: gl.constexpr = value.shape[0]
    width: gl.constexpr = value.shape[1]
    if height > rows:
        upper, lower = value.reshape(2, height // 2, width).permute(1, 2, 0).split()
        found = pieces(upper, rows, columns) + pieces(lower, rows, columns)
    elif width > columns:
        left, right = value.reshape(height, 2, width // 2).permute(0, 2, 1).split()
        found = pieces(left, rows, columns) + pieces(right, rows, columns)
    else:
        found = (value,)
    return found


@gluon.jit
def load_table_once(
    operand: gl.tensor, strides: gl.tuple, place: "Place", work: "Work", code: gl.constexpr
) -> gl.tensor:
    """A thread's columns meet each of its entries several times, and it loads the entry once. Short loads from many
    rows would take longer than the other team's tile, so it loads runs and trades them."""
    entries: gl.constexpr = code.head // 2 if code.interleaved else code.pairs
    if not _repeats(entries, code.columns) or strides[0] is None or strides[1] is None:
        table = load_table(operand, strides, place, work, code)
    else:
        bits: gl.constexpr = operand.dtype.element_ty.primitive_bitwidth
        layout: gl.constexpr = _table_layout(entries, code.interleaved, bits, 0)
        row = place.first_row + gl.arange(0, code.rows, gl.SliceLayout(1, layout))[:, None]
        entry = gl.arange(0, entries, gl.SliceLayout(0, layout))[None, :]
        narrow = Place(place.first_row, place.first_column, place.end, row, entry)
        wanted = entry < code.pairs
        if code.turned is not None:
            wanted &= place.first_column < code.turned
        table = load(operand, strides, entry, wanted, narrow, work)
        for trades in gl.static_range(1, 3):  # one at a time, they are shuffles
            table = gl.convert_layout(table, _table_layout(entries, code.interleaved, bits, trades))
        table = table.reshape(code.rows, 1, entries, 1)
        twins: gl.constexpr = 2 if code.interleaved else 1
        table = table.broadcast_to(code.rows, code.columns // (twins * entries), entries, twins)
        table = gl.convert_layout(table.reshape(code.rows, code.columns), place.row.type.layout)
    return table


@gluon.constexpr_function
def _repeats(entries: int, columns: int) -> bool:
    return entries >= 8 and columns % (2 * entries) == 0


@gluon.constexpr_function
def _table_layout(entries: int, interleaved: bool, bits: int, trades: int) -> Any:
    """Four lanes share a row. With no trade each holds 16 bytes in a run, and after two they lie as an accumulator
    does, which has twice the columns where neighbours share an entry."""
    wanted, run = (1, 2) if interleaved else (2, 4), min(128 // bits, entries // 4)
    spare = [size for size in (run, 2 * run) if size not in wanted]
    loaded = [size if size in (run, 2 * run) else spare.pop() for size in wanted]
    across = [*wanted[:trades], *loaded[trades:]]
    kept = [[0, 1 << bit] for bit in range(entries.bit_length() - 1) if 1 << bit not in across]
    lanes = [*([0, size] for size in across), [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*kept, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, entries])


@gluon.constexpr_function
def _traded(step: int, columns: int) -> Any:
    """Of an accumulator whose rows have been halved `step` + 1 times: a thread holds two neighbouring rows."""
    kept = [[0, size] for size in (1, 8, 16, 32, 64) if size < columns >> step + 1]
    lanes = [[0, columns >> bit + 1] if bit <= step else [1 << bit - step, 0] for bit in range(3)]
    warps = [[8 >> step, 0], [16 >> step, 0]]
    return gl.DistributedLinearLayout([*kept, [1, 0]], [[0, 2], [0, 4], *lanes], warps, [], [32 >> step, columns])


@gluon.jit
def sum_columns(
    terms: gl.tuple, band: gl.tensor, given: gl.tuple, place: "Place", work: "Work", code: gl.constexpr
) -> None:
    """Lanes trade half their columns for each other's rows, up to three times. Sums across lanes, in which each lane
    keeps every column, would take over three times the shuffles."""
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])
    sums: gl.tuple = ()
    for number in gl.static_range(len(terms)):
        own = gl.reduce(terms[number].reshape(4, 2, 8, code.columns), 1, add).reshape(32, code.columns)
        for step in gl.static_range(3 if code.columns >= 64 else code.columns // 16):
            own = gl.convert_layout(own, _traded(step, code.columns))
            own = gl.reduce(own.reshape(16 >> step, 2, code.columns), 1, add)
        sums += (gl.convert_layout(own, layout),)
    column = place.first_column + gl.arange(0, code.columns, gl.SliceLayout(0, layout))[None, :]
    code.finish(sums, band, given, Place(place.first_row, place.first_column, place.end, place.row, column), work, code)
