"""The warp that fills the ring."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from wavesmith.torch.gpu.hopper.pairing import meet, to_both
from wavesmith.torch.gpu.hopper.shared import SCALED_ROWS, copy_in, copy_small, own_spot, own_tiles, share_of
from wavesmith.torch.gpu.primitives import Work
from wavesmith.torch.gpu.walking import Spot, first_cursor

_SCALED_ROWS = gl.constexpr(SCALED_ROWS)


class Ring(NamedTuple):
    """A stage has one or more steps of K."""

    lefts: Any  # blocks of a
    rights: Any  # and of w
    full: Any  # a barrier for each stage
    empty: Any
    scales: tuple[Any, ...]  # those of a's rows, and those of w's sides


@gluon.jit
def load(
    a: gl.tensor, weights: gl.tuple, scales: gl.tuple, ring: "Ring", work: "Work", code: gl.constexpr, how: gl.constexpr
) -> None:
    of_a: gl.constexpr = how.steps * how.shares * a.block_type.nbytes
    of_w: gl.constexpr = how.steps * how.parts * weights[0].block_type.nbytes
    copies = (work.rows - 1) // a.block_type.shape[0] + 1 if how.copies > 1 else gl.to_tensor(1)
    count, cursor = 0, first_cursor()
    if how.paired:
        meet()
    first_tile, tiles, apart = own_tiles(work, how)
    for tile in range(first_tile, tiles, apart):
        spot, cursor = own_spot(tile, cursor, work, how)
        for first in range(0, how.rounds * how.steps, how.steps):
            slot = _emptied(count, ring, how)
            full = ring.full.index(slot)
            if len(scales) > 0:
                for step in gl.static_range(how.steps):
                    _copy_scales(scales, first + step, slot * how.steps + step, spot, ring, code, how)
                async_copy.mbarrier_arrive(full)
            for number in gl.static_range(1, how.copies + 1):  # Gluon takes only a constant number of bytes
                mbarrier.expect(full, number * of_a + of_w, pred=copies == number)
            for step in gl.static_range(how.steps):
                _copy_step(
                    a, weights, copies, (first + step) * how.step, slot * how.steps + step, full, spot, ring, how
                )
            count += 1
    if how.paired:  # the other program's last arrivals must find this one still there
        for later in range(how.stages):
            _emptied(count + later, ring, how)


@gluon.jit
def _emptied(count: gl.tensor, ring: "Ring", how: gl.constexpr) -> gl.tensor:
    """Waits for a stage, and gives its place in the ring. The first time round, all are empty."""
    slot = count % how.stages
    mbarrier.wait(ring.empty.index(slot), count // how.stages & 1 ^ 1)
    return slot


@gluon.jit
def _copy_step(
    a: gl.tensor,
    weights: gl.tuple,
    copies: gl.tensor,
    start: gl.tensor,
    slot: gl.tensor,
    full: gl.tensor,
    spot: "Spot",
    ring: "Ring",
    how: gl.constexpr,
) -> None:
    for part in gl.static_range(how.parts):
        column = spot.first_column + (0 if how.sides > 1 else part * how.width // how.parts)
        place = [start, column] if how.w_transposed else [column, start]
        if how.stacked:
            place = [spot.matrix, place[0], place[1]]
        if how.paired:
            to_both()
        is_own = gl.program_id(0) % 2 == part if how.paired else True
        copy_in(weights[part % how.sides], place, full, ring.rights.index(how.parts * slot + part), is_own)
    blocks: gl.constexpr = how.height * how.step // a.block_type.numel
    for share in gl.static_range(how.shares):
        for block in gl.static_range(how.copies):
            row = share_of(spot, share, how).first_row + block * how.height // blocks
            place = [start, row] if how.a_transposed else [row, start]
            copy_in(a, place, full, ring.lefts.index((how.shares * slot + share) * blocks + block), block < copies)


@gluon.jit
def _copy_scales(
    scales: gl.tuple,
    step: gl.tensor,
    slot: gl.tensor,
    spot: "Spot",
    ring: "Ring",
    code: gl.constexpr,
    how: gl.constexpr,
) -> None:
    """They may lie in any way, so the warp copies them itself. Past an end it takes the last, whose codes are 0."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    step = gl.minimum(step, (how.depth - 1) // how.step).to(code.index)
    for share in gl.static_range(how.shares):
        row = gl.minimum(share_of(spot, share, how).first_row + gl.arange(0, how.height, layout), spot.end - 1)
        offsets = row.to(code.index) * scales[0].down + step * scales[0].along
        copy_small(ring.scales[0].index(how.shares * slot + share), scales[0].pointer + offsets)
    for side in gl.static_range(how.sides):
        own, block = scales[1 + side], spot.first_column // _SCALED_ROWS
        offset = own.offset + spot.matrix.to(code.index) * own.apart + block * own.down + step * own.along
        copy_small(ring.scales[1].index(how.sides * slot + side), own.pointer + offset + gl.arange(0, 1, layout))
