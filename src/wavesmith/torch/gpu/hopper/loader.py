"""The warp that fills the ring."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from wavesmith.torch.gpu.hopper.pairing import mark, meet
from wavesmith.torch.gpu.hopper.shared import (
    SCALED_ROWS,
    copy_in,
    copy_small,
    own_spot,
    own_tiles,
    reinterpreted,
    share_of,
)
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
    a: gl.tuple, weights: gl.tuple, scales: gl.tuple, ring: "Ring", work: "Work", code: gl.constexpr, how: gl.constexpr
) -> None:
    """`a` has a descriptor for each height of copy, the lowest first. Each has a loop of its own, since one warp could
    not choose among them in a stage's time."""
    way = gl.to_tensor(0)
    for lower in gl.static_range(len(a) - 1):
        way += (work.rows > how.copies[lower] * a[lower].block_type.shape[0]).to(gl.int32)
    for each in gl.static_range(len(a)):
        if len(a) == 1 or way == each:
            _fill(a[each], how.copies[each], weights, scales, ring, work, code, how)


@gluon.jit
def _fill(
    a: gl.tensor,
    most: gl.constexpr,
    weights: gl.tuple,
    scales: gl.tuple,
    ring: "Ring",
    work: "Work",
    code: gl.constexpr,
    how: gl.constexpr,
) -> None:
    of_a: gl.constexpr = how.steps * how.shares * a.block_type.nbytes
    of_w: gl.constexpr = how.steps * how.sides * how.columns * how.step * a.dtype.primitive_bitwidth // 8
    copies = (work.rows - 1) // a.block_type.shape[0] + 1 if most > 1 else gl.to_tensor(1)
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
            for number in gl.static_range(1, most + 1):  # Gluon takes only a constant number of bytes
                mbarrier.expect(full, number * of_a + of_w, pred=copies == number)
            for step in gl.static_range(how.steps):
                start, place = (first + step) * how.step, slot * how.steps + step
                _copy_w(weights, start, place, full, spot, ring, how)
                _copy_a(a, copies, most, start, place, full, spot, ring, how)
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
def _copy_w(
    weights: gl.tuple,
    start: gl.tensor,
    slot: gl.tensor,
    full: gl.tensor,
    spot: "Spot",
    ring: "Ring",
    how: gl.constexpr,
) -> None:
    grain: gl.constexpr = weights[0].block_type.numel // how.step
    for part in gl.static_range(how.parts):
        within = part * how.sides * how.columns // how.parts
        column = spot.first_column + (0 if how.sides > 1 else within)
        place = [start, column] if how.w_transposed else [column, start]
        if how.stacked:
            place = [spot.matrix, place[0], place[1]]
        is_own = gl.program_id(0) % 2 == part if how.paired else True
        strip = ring.rights.index(how.width // grain * slot + within // grain)
        mark("both", how)
        copy_in(weights[part % how.sides], place, full, strip, is_own)
        mark("one", how)


@gluon.jit
def _copy_a(
    a: gl.tensor,
    copies: gl.tensor,
    most: gl.constexpr,
    start: gl.tensor,
    slot: gl.tensor,
    full: gl.tensor,
    spot: "Spot",
    ring: "Ring",
    how: gl.constexpr,
) -> None:
    blocks: gl.constexpr = how.height * how.step // a.block_type.numel
    shape: gl.constexpr = [ring.lefts.shape[0] * blocks] + a.block_type.shape  # noqa: RUF005
    lefts = reinterpreted(ring.lefts, a.dtype, shape, a.layout)
    for share in gl.static_range(how.shares):
        for block in gl.static_range(most):
            row = share_of(spot, share, how).first_row + block * how.height // blocks
            place = [start, row] if how.a_transposed else [row, start]
            copy_in(a, place, full, lefts.index((how.shares * slot + share) * blocks + block), block < copies)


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
