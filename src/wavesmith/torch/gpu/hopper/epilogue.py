"""A team's epilogue. It takes its accumulator a piece at a time, so that little shared memory stages the matrices."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from wavesmith.torch.gpu.hopper.layouts import accumulator_layout, load_table_once, pieces, sum_columns
from wavesmith.torch.gpu.hopper.shared import barriers, copy_in, copy_out
from wavesmith.torch.gpu.primitives import Place, Work, among, load_operand, store, swapped
from wavesmith.torch.gpu.walking import Spot


class Staging(NamedTuple):
    """One team's."""

    sources: tuple[Any, ...]  # descriptors
    inboxes: tuple[Any, ...]
    arrived: tuple[Any, ...]  # their barrier, if there are inboxes
    sinks: tuple[Any, ...]
    outboxes: tuple[Any, ...]


@gluon.jit
def make_staging(sources: gl.tuple, sinks: gl.tuple) -> "Staging":
    arrived = barriers(1, (1,)) if len(sources) > 0 else ()
    return Staging(sources, _boxes(sources), arrived, sinks, _boxes(sinks))


@gluon.jit
def _boxes(descriptors: gl.tuple) -> gl.tuple:
    return [gl.allocate_shared_memory(each.dtype, each.block_type.shape, each.layout) for each in descriptors]


@gluon.jit
def _place(spot: "Spot", piece: gl.constexpr, code: gl.constexpr, how: gl.constexpr) -> "Place":
    across: gl.constexpr = how.columns // code.columns
    layout: gl.constexpr = accumulator_layout(code.columns, 16)
    top = spot.first_row.to(code.index) + piece // across * code.rows
    left = spot.first_column.to(code.index) + piece % across * code.columns
    row = top + gl.arange(0, code.rows, gl.SliceLayout(1, layout))[:, None]
    column = left + gl.arange(0, code.columns, gl.SliceLayout(0, layout))[None, :]
    return Place(top, left, spot.end.to(code.index), row, column, spot.matrix.to(code.index))


@gluon.jit
def request(spot: "Spot", piece: gl.constexpr, staging: "Staging", code: gl.constexpr, how: gl.constexpr) -> None:
    """Starts the copies of a piece's staged operands."""
    if len(how.staged) > 0:
        place = _place(spot, piece, code, how)
        mbarrier.expect(staging.arrived[0].index(0), _bytes([each.block_type for each in staging.sources]))
        for number in gl.static_range(len(how.staged)):
            start = [place.first_row.to(gl.int32), place.first_column.to(gl.int32)]
            copy_in(staging.sources[number], start, staging.arrived[0].index(0), staging.inboxes[number])


@gluon.constexpr_function
def _bytes(blocks: Any) -> int:
    return sum(getattr(each, "value", each).nbytes for each in blocks)


@gluon.jit
def direct_operands(
    spot: "Spot", piece: gl.constexpr, earlier: gl.tuple, work: "Work", code: gl.constexpr, how: gl.constexpr
) -> gl.tuple:
    """Those that are not staged, with 0 for the others. `earlier` are those of the piece before, which may serve."""
    place = _place(spot, piece, code, how)
    is_beside: gl.constexpr = piece % (how.columns // code.columns) > 0
    values: gl.tuple = ()
    for number in gl.static_range(len(work.operands)):
        if among(number, how.staged):
            values += (gl.to_tensor(0),)
        elif among(number, code.tables):
            if is_beside and code.columns % code.head == 0:
                values += (earlier[number],)
            else:
                values += (load_table_once(work.operands[number], work.strides[number], place, work, code),)
        elif is_beside and work.strides[number][1] is None:
            values += (earlier[number],)
        else:
            values += (load_operand(number, place, work),)
    return values


@gluon.jit
def epilogue(
    totals: gl.tuple,
    operands: gl.tuple,
    spot: "Spot",
    tiles_done: gl.tensor,
    staging: "Staging",
    work: "Work",
    code: gl.constexpr,
    how: gl.constexpr,
) -> None:
    """`totals` lie side by side. `operands` are the first piece's, if loaded. Its staged ones are on their way."""
    layout: gl.constexpr = accumulator_layout(code.columns, 16)
    count: gl.constexpr = how.height // code.rows * (how.columns // code.columns)
    for piece in gl.static_range(count):
        if not how.looks_ahead:
            operands = direct_operands(spot, piece, operands, work, code, how)
        place = _place(spot, piece, code, how)
        given: gl.tuple = (gl.convert_layout(_piece(totals, piece, 0, code, how), layout, assert_trivial=True),)
        if how.sides > 1:
            given += (gl.convert_layout(_piece(totals, piece, 1, code, how), layout, assert_trivial=True),)
        if len(how.staged) > 0:
            mbarrier.wait(staging.arrived[0].index(0), (tiles_done * count + piece) & 1)
        for number in gl.static_range(len(operands)):
            if among(number, how.staged):
                given += (staging.inboxes[_position(number, how.staged)].load(layout),)
            else:
                given += (operands[number],)
        if piece + 1 < count:
            request(spot, piece + 1, staging, code, how)
            if how.looks_ahead:
                operands = direct_operands(spot, piece + 1, operands, work, code, how)
        for number in gl.static_range(len(code.partners)):
            given += (gl.convert_layout(swapped(given[code.partners[number]], place, code), layout),)
        results, terms = code.passes(given, place, work, code)
        _store(results, place, staging, work, code)
        if code.finish is not None:
            band = spot.band * (how.height // code.rows) + piece // (how.columns // code.columns)
            sum_columns(terms, band.to(code.index), given, place, work, code)


@gluon.constexpr_function
def _position(number: int, numbers: tuple[int, ...]) -> int:
    return list(numbers).index(number)


@gluon.jit
def _piece(
    totals: gl.tuple, piece: gl.constexpr, side: gl.constexpr, code: gl.constexpr, how: gl.constexpr
) -> gl.tensor:
    """`side` is 1 for the up."""
    across: gl.constexpr = how.columns // code.columns
    each: gl.constexpr = totals[0].shape[1] // code.columns
    column: gl.constexpr = side * across + piece % across
    return pieces(totals[column // each], code.rows, code.columns)[piece // across * each + column % each]


@gluon.jit
def _store(results: gl.tuple, place: "Place", staging: "Staging", work: "Work", code: gl.constexpr) -> None:
    """The copy engine stops at the matrix's last row, but not at an expert's or a batch's."""
    sinks: gl.constexpr = len(staging.sinks)
    if work.ends is None and work.batches is None:  # noqa: SIM114 (known when compiling)
        _send(results, place, staging)
    elif place.first_row + code.rows <= place.end:
        _send(results, place, staging)
    else:
        for number in gl.static_range(sinks):
            store(work.results[number], results[number], place, work, code)
    for number in gl.static_range(sinks, len(results)):
        store(work.results[number], results[number], place, work, code)


@gluon.jit
def _send(results: gl.tuple, place: "Place", staging: "Staging") -> None:
    if len(staging.sinks) > 0:
        tma.store_wait(0)
        for number in gl.static_range(len(staging.sinks)):
            staging.outboxes[number].store(results[number].to(staging.sinks[number].dtype, bitcast=True))
        hopper.fence_async_shared()
        for number in gl.static_range(len(staging.sinks)):
            start = [place.first_row.to(gl.int32), place.first_column.to(gl.int32)]
            copy_out(staging.sinks[number], start, staging.outboxes[number])
