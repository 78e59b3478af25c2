"""The Triton kernels. They place tiles and load them; the rest is generated from the plan, and passed in."""

import triton
import triton.language as tl

from wavesmith.torch.gpu.multiplying import products
from wavesmith.torch.gpu.primitives import (
    Place,
    Work,
    band,
    load,
    load_operands,
    load_table,
    partner,
    place_of,
    store,
    swapped,
    turns,
)
from wavesmith.torch.gpu.walking import Spot, first_cursor, locate, tile_count

_BANDS_TOGETHER = tl.constexpr(8)


@triton.jit
def _given(earlier: tl.tuple, place: "Place", work: "Work", code: tl.constexpr) -> tl.tuple:
    """The operands and their partners. Those that every row shares are taken from `earlier`, if there is one."""
    operands = load_operands(load_table, place, work, code)
    given: tl.tuple = ()
    for number in tl.static_range(len(operands)):
        if earlier is not None and work.strides[number][0] is None:
            given += (earlier[number],)
        else:
            given += (operands[number],)
    for number in tl.static_range(len(code.partners)):
        operand = work.operands[code.partners[number]]
        column, wanted = partner(place.column, code), turns(place.column, code) & (place.column < work.columns)
        given += (load(operand, work.strides[code.partners[number]], column, wanted, place, work),)
    return given


@triton.jit
def elementwise(work: "Work", code: tl.constexpr) -> None:
    """One tile to a program, or with column sums, every so many tiles of one strip of a batch."""
    tile = tl.program_id(0).to(tl.uint32)
    down, across = tl.zeros_like(tile), tl.cast(tl.cdiv(work.columns, code.columns), tl.uint32)
    if code.alone:
        down, tile = tile, down
    elif work.rows != 1 or code.finish is not None:  # known when compiling, if there is one
        down, tile = tile // across, tile % across
    down, first_column = down.to(code.index), tile.to(code.index) * code.columns
    if code.finish is None:
        first_row, end = band(down, work, code.rows)
        place = place_of(first_row, first_column, end, code)
        given = _given(None, place, work, code)
        if code.fenced:
            tl.debug_barrier()
        code.passes(given, place, work, code)
    else:
        bands = tl.num_programs(0) // across.to(code.index) // work.batches
        start = down // bands * work.height
        end = start + work.height
        column = place_of(start, first_column, end, code).column
        top = Place(start, first_column, end, start + tl.zeros((1, 1), code.index), column)
        shared = _given(None, top, work, code)
        sums: tl.tuple = ()
        for number in tl.static_range(len(code.sums)):
            sums += (tl.zeros((code.rows, code.columns), code.sums[number]),)
        for first_row in tl.range(start + down % bands * code.rows, end, bands * code.rows, num_stages=code.stages):
            place = place_of(first_row, first_column, end, code)
            sums = _added(sums, code.passes(_given(shared, place, work, code), place, work, code)[1])
        code.finish(sums, down, shared, top, work, code)


@triton.jit
def _added(sums: tl.tuple, terms: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for number in tl.static_range(len(sums)):
        added += (sums[number] + terms[number],)
    return added


@triton.jit
def _epilogue(
    given: tl.tuple, descriptors: tl.tuple, spot: "Spot", skipped: tl.constexpr, work: "Work", code: tl.constexpr
) -> None:
    """Of one tile, given its products, which start after so many `skipped` columns."""
    first_row, column = spot.first_row.to(code.index), spot.first_column.to(code.index) + skipped
    place = place_of(first_row, column, spot.end.to(code.index), code)
    place = Place(first_row, column, place.end, place.row, place.column, spot.matrix.to(code.index))
    given += load_operands(load_table, place, work, code)
    for each in tl.static_range(len(code.partners)):
        given += (swapped(given[code.partners[each]], place, code),)
    results, terms = code.passes(given, place, work, code)
    for each in tl.static_range(len(results)):
        if descriptors[each] is None:
            store(work.results[each], results[each], place, work, code)
        else:
            value = results[each].to(descriptors[each].dtype, bitcast=True)
            start = column // (code.columns // value.shape[1])
            descriptors[each].store([first_row.to(tl.int32), start.to(tl.int32)], value)
    if code.finish is not None:
        code.finish(terms, spot.band.to(code.index), given, place, work, code)


@triton.jit
def linear(
    work: "Work",
    a: tl.tensor,
    w: tl.tensor,
    up: tl.tensor,
    first: tl.tensor_descriptor,
    second: tl.tensor_descriptor,
    matrices: tl.tuple,
    code: tl.constexpr,
    how: tl.constexpr,
) -> None:
    """Persistent: a program takes tile after tile. `first` and `second` are descriptors of outputs, or None."""
    columns: tl.constexpr = code.columns * (2 if how.halves else 1)
    codes = (a, w) if up is None else (a, w, up)
    is_cut: tl.constexpr = how.halves or (how.gated and up is None)
    # ptxas takes two instructions to write each zero that it can see, and one for a zero that it cannot.
    zero = (tl.num_programs(1) - 1).to(how.accumulator) if how.descriptors else 0
    zeros = tl.full((code.rows, code.columns * (2 if is_cut else 1)), zero, how.accumulator)
    # The epilogue counts tiles for itself, so that the next tile's loads can start before it.
    finished, cursor = tl.program_id(0) - tl.num_programs(0), first_cursor()
    count = tile_count(work, code.rows, columns)
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), how.tile_stages, flatten=how.descriptors):
        spot, cursor = locate(tile, cursor, work, code.rows, columns, _BANDS_TOGETHER, how.batched)
        totals = products(zeros, codes, matrices, spot, work, code, how)
        if work.ends is None:
            finished += tl.num_programs(0)
            spot = locate(finished, cursor, work, code.rows, columns, _BANDS_TOGETHER, how.batched)[0]
        if is_cut:
            totals = totals[0].reshape(code.rows, 2, code.columns).permute(0, 2, 1).split()
        if how.halves:
            _epilogue((totals[0],), (first, second), spot, 0, work, code)
            _epilogue((totals[1],), (first, second), spot, code.columns, work, code)
        else:
            _epilogue(totals, (first, second), spot, 0, work, code)
