"""What the kernel's parts share: its constants, copies, barriers, and a team's rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from wavesmith.torch.gpu.primitives import Constants, Work
from wavesmith.torch.gpu.walking import Cursor, Spot, locate, tile_count

# The names in Triton 3.9, and in 3.6
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_small = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpreted = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret  # noqa: SLF001

SCALED_ROWS = 128  # of w, that share a scale
_TOGETHER = gl.constexpr(8)  # bands whose programs run side by side. More of them overflow the L2 cache


class Scales(NamedTuple):
    """A factor's, with a value for each step of K."""

    pointer: Any
    offset: int
    apart: int  # the strides of experts or batches, of rows, and of steps
    down: int
    along: int


@dataclass(frozen=True)
class Pipeline(Constants):
    depth: int  # K
    step: int  # the elements of K in 128 bytes
    steps: int  # in a stage
    stages: int  # in the ring
    rounds: int  # the stages of one tile
    teams: int
    shares: int  # the teams that have rows of each tile. Two teams that share none take turns
    height: int  # of a team's accumulator
    width: int  # a power of two; see trimming.py
    rows: int  # of a tile
    columns: int  # of the results that a tile gives
    batched: bool  # each batch has its own w
    stacked: bool  # or each expert
    # The copy engine takes three times as long over a row that is past the end. These two avoid such rows.
    copies: tuple[int, ...]  # of each height, that may bring a team's rows. Any that they leave out are not used
    retreats: bool  # a team at the end moves up, and makes some of its neighbour's results again
    paired: bool  # two programs take tiles one above the other, and each copies half of w for both
    parts: int  # copies that bring a step of w
    sides: int  # 2 for a gate
    promotes: bool  # each step's sum is added to the total apart, since Hopper sums fp8 in fewer bits than f32
    a_transposed: bool  # it lies with K as its slow axis
    w_transposed: bool
    a_layout: Any  # in shared memory, as one matrix
    w_layout: Any
    staged: tuple[int, ...]  # the operands that come through the copy engine
    looks_ahead: bool  # the others are loaded a piece early, the first of them while the tile still holds a stage


@gluon.jit
def own_tiles(work: "Work", how: gl.constexpr) -> gl.tuple:
    """The program's first, the end, and how far apart they are. A pair's two tiles count as one."""
    programs: gl.constexpr = 2 if how.paired else 1
    return (
        gl.program_id(0) // programs,
        tile_count(work, programs * how.rows, how.columns),
        gl.num_programs(0) // programs,
    )


@gluon.jit
def own_spot(tile: gl.tensor, cursor: "Cursor", work: "Work", how: gl.constexpr) -> gl.tuple:
    programs: gl.constexpr = 2 if how.paired else 1
    spot, cursor = locate(tile, cursor, work, programs * how.rows, how.columns, _TOGETHER, how.batched)
    rank = gl.program_id(0) % programs
    first_row = spot.first_row + rank * how.rows
    return Spot(spot.matrix, spot.band * programs + rank, first_row, spot.end, spot.first_column), cursor


@gluon.jit
def share_of(tile: "Spot", share: gl.constexpr, how: gl.constexpr) -> "Spot":
    first_row = tile.first_row + share * how.height
    if how.retreats:
        first_row = gl.maximum(gl.minimum(first_row, tile.end - how.height), 0)
    return Spot(tile.matrix, tile.band * how.shares + share, first_row, tile.end, tile.first_column)


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.tuple) -> gl.tuple:
    """So many for each number of arrivals. Make none that is never used: Triton would give its memory to something
    else, and the chip, which caches barriers, would overwrite that later."""
    made: gl.tuple = ()
    for _kind in gl.static_range(len(arrivals)):
        made += (gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout()),)
    for number in gl.static_range(count):
        for kind in gl.static_range(len(arrivals)):
            mbarrier.init(made[kind].index(number), count=arrivals[kind])
    return made
