"""The warp that fills the ring."""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from wavesmith.torch.hopper.shared import copy_in
from wavesmith.torch.primitives import Work
from wavesmith.torch.walking import Spot, first_cursor, locate, tile_count

_LINE = gl.constexpr(128)  # bytes of the L2 cache


class Ring(NamedTuple):
    lefts: Any  # blocks of a
    rights: Any  # and of w
    full: Any  # a barrier for each stage
    empty: Any


@gluon.jit
def load(a: gl.tensor, weights: gl.tuple, ring: "Ring", work: "Work", code: gl.constexpr, how: gl.constexpr) -> None:
    shares: gl.constexpr = how.rows // how.height
    blocks: gl.constexpr = ring.lefts.shape[0] // (how.stages * shares)  # where a is short, only the first is loaded
    count, cursor = 0, first_cursor()
    for tile in range(gl.program_id(0), tile_count(work, how.rows, how.columns), gl.num_programs(0)):
        spot, cursor = locate(tile, cursor, work, how.rows, how.columns, how.together, how.batched)
        for start in range(0, how.depth, how.step):
            slot = count % how.stages
            full = ring.full.index(slot)
            mbarrier.wait(ring.empty.index(slot), count // how.stages & 1 ^ 1)  # the first time round, all are empty
            mbarrier.expect(full, shares * a.block_type.nbytes + how.parts * weights[0].block_type.nbytes)
            for part in gl.static_range(how.parts):
                column = spot.first_column + (0 if how.gated else part * how.width // how.parts)
                place = [start, column] if how.w_transposed else [column, start]
                if how.stacked:
                    place = [spot.matrix, place[0], place[1]]
                if how.shuffled:
                    place = [column // 16, 0, 0, 0, start]
                copy_in(weights[part if how.gated else 0], place, full, ring.rights.index(how.parts * slot + part))
            for share in gl.static_range(shares):
                row = spot.first_row + share * how.height
                place = [start, row] if how.a_transposed else [row, start]
                copy_in(a, place, full, ring.lefts.index((shares * slot + share) * blocks))
            late = start // how.step + how.warms - (how.depth + how.step - 1) // how.step
            if how.warms and late >= 0:
                for number in gl.static_range(len(how.staged)):
                    _warm(how.staged[number], spot, late, work, code, how)
            count += 1


@gluon.jit
def _warm(
    number: gl.constexpr, spot: "Spot", step: gl.tensor, work: "Work", code: gl.constexpr, how: gl.constexpr
) -> None:
    """Brings a few rows of a staged operand to the L2 cache, in each of a tile's last steps."""
    span: gl.constexpr = 8 * _LINE // work.operands[number].dtype.element_ty.primitive_bitwidth
    across: gl.constexpr = (how.columns + span - 1) // span
    lines: gl.constexpr = how.rows // how.warms * across
    line = step * lines + gl.arange(0, lines, gl.BlockedLayout([1], [32], [1], [0]))
    row = gl.minimum(spot.first_row + line // across, spot.end - 1).to(code.index)
    column = gl.minimum(spot.first_column + line % across * span, work.columns - 1)
    address = work.operands[number] + (row * work.strides[number][0][0] + column)
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], gl.int32, False, 1)
