"""Which kernel and tile a linear gets."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import torch
import triton
from triton.runtime import OutOfResources, driver

from wavesmith.errors import Error
from wavesmith.torch.detours import pair_width
from wavesmith.torch.launches import Job, Launch, Unaligned, traffic
from wavesmith.torch.linear_launch import LinearLaunch
from wavesmith.torch.support import TRITON
from wavesmith.torch.tiles import WORTH_TUNING, Tile, fastest, last_resort, linear_tiles, overlapped_tiles

_TUNED: dict[Hashable, Tile] = {}


def linear_launch(job: Job) -> Launch:
    operation, (a, w), target = job.operation, job.tensors[:2], job.operation.target
    rows = a.shape[:-1].numel() if w.dim() == 2 else job.height // (max(len(w), 1) if operation.grouped else 1)
    is_scaled = bool(operation.product and operation.product.is_scaled)  # it has second accumulators
    layouts = [(t.dtype, t.dim(), t.stride()[-1:] == (1,), t.data_ptr() % 16) for t in job.tensors]
    key = (operation, job.device, triton.next_power_of_2(rows), w.shape, job.pairs, *layouts)
    narrowest = max(operation.group, pair_width(operation, job.pairs) or 0)
    lowest = min(operation.quantizer.extent.rows, job.height) if operation.quantizer else 1
    found = linear_tiles(rows, 4 if is_scaled else a.element_size(), len(operation.products) > 1, narrowest, target)
    is_plain = len(operation.products) == 1 and not (operation.quantizer or operation.amax) and a.element_size() == 2
    if is_plain and not operation.grouped and _runs_hopper_kernel():
        moved = traffic(operation)
        found = [*overlapped_tiles(rows, moved.written == 1 and not (moved.column_sums or operation.rope)), *found]
    found = [tile for tile in found if tile.rows >= lowest and tile.columns >= narrowest]
    is_small = a.numel() + w.numel() + rows * w.shape[-2] < WORTH_TUNING
    sums = any(each.partial for each in operation.outputs)  # another tile would add in another order
    tunes = not (is_small or sums or key in _TUNED or torch.cuda.is_current_stream_capturing())
    found = [*(tile for tile in [_TUNED.get(key)] if tile in found), *found[:: -1 if is_small else 1]]
    choices = list(islice(_that_fit(job, found), None if tunes else 1))
    choices = choices or list(_that_fit(job, [last_resort(a.element_size(), triton.next_power_of_2(lowest))]))
    if not choices:
        raise Error(f"no tile of this linear fits the shared memory of {target}; use fewer or narrower results")
    if len(choices) == 1:
        return choices[0]
    best = fastest(choices, lambda launch: launch(job.tensors, job.results))
    _TUNED[key] = best.tile
    return best


def _runs_hopper_kernel() -> bool:
    """No other chip has its matrix instructions, and Gluon's interface changes between Triton's releases."""
    return driver.active.get_current_target().arch == 90 and TRITON <= (3, 9)


def launch_with(job: Job, tile: Tile) -> Launch:
    if not tile.teams:
        return LinearLaunch(job, tile)
    from wavesmith.torch.hopper.launch import HopperLaunch

    return HopperLaunch(job, tile, pair_width(job.operation, job.pairs) or 0)


def _that_fit(job: Job, choices: Sequence[Tile]) -> Iterator[Launch]:
    for tile in choices:
        with suppress(OutOfResources, Unaligned):
            yield launch_with(job, tile)
