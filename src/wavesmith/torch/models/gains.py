"""Whether a substitution wins on a GPU. The whole decision is here, and so is every figure that it rests on.

It is a model, fed by the operators' own timings on Hopper, and it leaves a tie to PyTorch. Sizes are those of the call
that is being compiled. An operator is right for any others, so no decision needs a guard.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wavesmith.torch.gpu.estimates import Load, waste
from wavesmith.torch.gpu.tiles import MOST_READ, MOST_WRITTEN

BYTES_A_SECOND = 3.0e12  # a device copy
FLOPS = 670e12  # cuBLAS in bf16
LAUNCH = 2e-6  # seconds that even the smallest kernel adds
WAIT = 1e-4  # seconds for which a GPU stands idle once the host has waited for it
MULTIPROCESSORS = 132
UNSTAGED = 0.15  # with more matrices than the copy engine moves, our product's extra time, as a share of cuBLAS's
POWER = 0.025  # the same for any product that is large enough to meet the card's power limit
MANY_ROWS = 1024  # from which one does
USUAL_WASTE = 0.15  # what cuBLAS, with its tiles of more sizes, wastes too
FELT_WASTE = 0.65  # the share of any further waste that shows in our time
# In a long product cuBLAS wastes only the first. Wasting less than the second, ours wins in a whole model too.
LONG_WASTE, WINNING_WASTE = 0.02, 0.015
SHORTEST = 8e-6  # seconds of multiplying. In less, latency hides that waste
SPARE_TIME = 2  # a product's time over that of its epilogue's traffic
MARGIN = 1.25  # by which what is saved must outweigh what is spent
MEMORY_SHARE = 1 / 8  # of the device. To hold that much less is worth a second product


class Work(NamedTuple):
    """Of one operator, against cuBLAS followed by one kernel of PyTorch's compiler."""

    m: int
    n: int  # of the result: a gate multiplies twice as many columns
    k: int = 0  # 0 if it has no product
    itemsize: int = 2  # of the factors
    is_gated: bool = False
    is_transposed: bool = False  # w
    is_grouped: bool = False  # PyTorch's kernel for experts then stands for cuBLAS, and its tiles waste as much as ours
    has_aligned_factors: bool = True  # each of their rows starts at a multiple of 16 bytes
    has_aligned_results: bool = True
    read: int = 0  # matrices, beside the factors
    written: int = 1
    saved_bytes: int = 0  # that cuBLAS and that kernel move, and the operator does not
    saved_launches: int = 0
    copied_bytes: int = 0  # written and read only to lay its operands out
    repeated_flops: int = 0
    freed_share: float = 0  # of the device's memory, between the forward and backward passes

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * (1 + self.is_gated)


def extra_time(work: Work) -> float:
    """Our product's, over cuBLAS's, in seconds. It may be negative."""
    if (time := work.flops / FLOPS) < SHORTEST:
        return 0
    load = Load(work.m, work.n * (1 + work.is_gated), work.k * work.itemsize, work.itemsize, MULTIPROCESSORS)
    load = load._replace(is_transposed=work.is_transposed, is_ragged=work.is_grouped)
    is_staged = work.read <= MOST_READ and work.written <= MOST_WRITTEN
    wasted = 0 if work.is_grouped else waste(load)
    if load.is_long and wasted < WINNING_WASTE:
        share = FELT_WASTE * (wasted - LONG_WASTE)
    else:
        share = FELT_WASTE * max(wasted - USUAL_WASTE, 0) + POWER * (work.m >= MANY_ROWS)
    return time * (share + UNSTAGED * (not is_staged))


def gain(work: Work) -> float:
    """In seconds, less the margin."""
    spent = extra_time(work) + work.repeated_flops / FLOPS + work.copied_bytes / BYTES_A_SECOND
    return work.saved_bytes / BYTES_A_SECOND + work.saved_launches * LAUNCH - MARGIN * spent


def has_time_to_spare(work: Work) -> bool:
    """Whether the product takes so much longer than its epilogue's traffic that one more result costs nothing."""
    moved = (MOST_READ + MOST_WRITTEN) * work.m * work.n * work.itemsize
    return work.flops / FLOPS >= SPARE_TIME * moved / BYTES_A_SECOND


def is_worth_a_wait(attention_flops: float) -> bool:
    """A causal kernel skips half of the FLOPs, and one with a mask runs at about half of a product's rate."""
    return attention_flops / FLOPS > MARGIN * WAIT


def objection(works: Sequence[Work], instead: Sequence[Work] = (), *, is_hopper: bool) -> str | None:
    """Why PyTorch should keep them, or None. They go together. Otherwise each of `instead` is taken if it gains."""
    if not is_hopper:
        return "the operators have been timed only on NVIDIA's Hopper"
    if any(work.k and work.itemsize != 2 for work in works):
        return "only 16-bit products have been timed against cuBLAS"
    if any(work.freed_share >= MEMORY_SHARE for work in works):
        return None
    if not all(work.has_aligned_factors and work.has_aligned_results for work in works):
        return "its rows are not multiples of 16 bytes"
    if sum(map(gain, works)) > sum(max(gain(work), 0) for work in instead):
        return None
    if (saved := sum(work.saved_bytes for work in works)) > 0:
        return f"the {saved / 1e6:,.1f} MB that it saves would not pay for it"
    return "PyTorch's own kernels move no more bytes, and are as fast"
