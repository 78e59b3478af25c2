"""The warp that fills the ring."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from wavesmith.torch.hopper.shared import SCALED_ROWS, copy_in, copy_small, share_of
from wavesmith.torch.primitives import Work
from wavesmith.torch.walking import Spot, first_cursor, locate, tile_count

_SCALED_ROWS = gl.constexpr(SCALED_ROWS)


class Ring(NamedTuple):
    """A stage has one or more steps of K."""

    lefts: Any  # blocks of a
    rights: Any  # and of w
    full: Any  # a barrier for each stage
    empty: Any
    scales: tuple[Any, ...]  # those of a's rows, and those of w's parts


@gluon.jit
def load(
    a: gl.tensor, weights: gl.tuple, scales: gl.tuple, ring: "Ring", work: "Work", code: gl.constexpr, how: gl.constexpr
) -> None:
    step_bytes: gl.constexpr = how.shares * how.copies * a.block_type.nbytes + how.parts * weights[0].block_type.nbytes
    count, cursor = 0, first_cursor()
    for tile in range(gl.program_id(0), tile_count(work, how.rows, how.columns), gl.num_programs(0)):
        spot, cursor = locate(tile, cursor, work, how.rows, how.columns, how.together, how.batched)
        for first in range(0, how.rounds * how.steps, how.steps):
            slot = count % how.stages
            full = ring.full.index(slot)
            mbarrier.wait(ring.empty.index(slot), count // how.stages & 1 ^ 1)  # the first time round, all are empty
            if len(scales) > 0:
                for step in gl.static_range(how.steps):
                    _copy_scales(scales, first + step, slot * how.steps + step, spot, ring, work, code, how)
                async_copy.mbarrier_arrive(full)
            mbarrier.expect(full, how.steps * step_bytes)
            for step in gl.static_range(how.steps):
                _copy_step(a, weights, (first + step) * how.step, slot * how.steps + step, full, spot, ring, how)
            count += 1


@gluon.jit
def _copy_step(
    a: gl.tensor,
    weights: gl.tuple,
    start: gl.tensor,
    slot: gl.tensor,
    full: gl.tensor,
    spot: "Spot",
    ring: "Ring",
    how: gl.constexpr,
) -> None:
    for part in gl.static_range(how.parts):
        column = _first_column(spot, part, how)
        place = [start, column] if how.w_transposed else [column, start]
        if how.stacked:
            place = [spot.matrix, place[0], place[1]]
        if how.shuffled:
            place = [column // 16, 0, 0, 0, start]
        copy_in(weights[part if how.gated else 0], place, full, ring.rights.index(how.parts * slot + part))
    blocks: gl.constexpr = how.height * how.step // a.block_type.numel
    for share in gl.static_range(how.shares):
        for block in gl.static_range(how.copies):
            row = share_of(spot, share, how).first_row + block * how.height // blocks
            place = [start, row] if how.a_transposed else [row, start]
            copy_in(a, place, full, ring.lefts.index((how.shares * slot + share) * blocks + block))


@gluon.jit
def _first_column(spot: "Spot", part: gl.constexpr, how: gl.constexpr) -> gl.tensor:
    return spot.first_column + (0 if how.gated else part * how.width // how.parts)


@gluon.jit
def _copy_scales(
    scales: gl.tuple,
    step: gl.tensor,
    slot: gl.tensor,
    spot: "Spot",
    ring: "Ring",
    work: "Work",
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
    for part in gl.static_range(how.parts):
        own = scales[1 + part if how.gated else 1]
        block = gl.minimum(_first_column(spot, part, how), work.columns - 1) // _SCALED_ROWS
        offset = own.offset + spot.matrix.to(code.index) * own.apart + block * own.down + step * own.along
        copy_small(ring.scales[1].index(how.parts * slot + part), own.pointer + offset + gl.arange(0, 1, layout))
