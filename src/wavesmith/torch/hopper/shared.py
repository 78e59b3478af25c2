"""What the kernel's parts share: its constants, and the copy engine."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental.gluon.language.nvidia.hopper import tma

from wavesmith.torch.primitives import Constants

copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # the names in Triton 3.9, and in 3.6
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

SCALED_ROWS = 128  # of w, that share a scale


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
    step: int  # of K, in a stage
    stages: int
    teams: int
    takes_turns: bool  # each team has tiles of its own. Otherwise each has a share of every tile's rows
    height: int  # of a team's accumulator
    width: int
    rows: int  # of a tile
    columns: int  # of the results that a tile gives
    together: int  # bands of tiles whose programs run side by side
    batched: bool  # each batch has its own w
    stacked: bool  # or each expert
    parts: int  # copies that bring a stage of w: the gate and the up, or two halves
    gated: bool
    promotes: bool  # each step's sum is added to the total apart, since Hopper sums fp8 in fewer bits than f32
    a_transposed: bool  # it lies with K as its slow axis
    w_transposed: bool
    a_layout: Any  # in shared memory, as one matrix
    w_layout: Any
    shuffled: bool
    staged: tuple[int, ...]  # the operands that come through the copy engine
    warms: int  # the steps in which those are brought to the L2 cache
