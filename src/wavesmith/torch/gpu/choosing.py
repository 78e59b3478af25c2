"""Which kernel and tile a linear gets."""

import os
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import islice

import torch
from triton.runtime import OutOfResources, driver

from wavesmith.errors import Error
from wavesmith.language.graph import Op, walk
from wavesmith.language.operation import Operation
from wavesmith.torch.gpu import tuning
from wavesmith.torch.gpu.arguments import ALIGNMENT
from wavesmith.torch.gpu.compiled import properties_of_device
from wavesmith.torch.gpu.detours import pair_width
from wavesmith.torch.gpu.estimates import Load, ranked
from wavesmith.torch.gpu.launches import Job, Launch, Unaligned, traffic
from wavesmith.torch.gpu.layout import next_power_of_2
from wavesmith.torch.gpu.linear_launch import LinearLaunch
from wavesmith.torch.gpu.support import TRITON, uses_matrix_unit
from wavesmith.torch.gpu.tiles import HOPPER_TILES, Tile, last_resort, linear_tiles

_WORTH_TUNING = 1 << 22  # elements of a, w and the product; below this a launch takes longer than any tile
_MOST_TIMED = 6


def linear_launch(job: Job) -> Launch:
    """The estimates were fitted to Hopper, so other chips time their tiles unasked."""
    found, (a, w) = candidates(job), job.tensors[:2]
    if any(each.partial for each in job.operation.outputs):  # another tile would add in another order
        return _fitting(job, found, 1)[0]
    if (tuned := tuning.recalled(key := _key(job))) in found:
        return _fitting(job, [tuned, *found], 1)[0]
    is_large = a.numel() + w.numel() + _rows(job) * w.shape[-2] >= _WORTH_TUNING
    is_wanted = os.environ.get("WAVESMITH_TUNE", "").strip().lower() in ("1", "true", "yes", "on") or not _is_hopper()
    if not (is_large and is_wanted) or torch.cuda.is_current_stream_capturing():
        return _fitting(job, found, 1)[0]
    best = tuning.fastest(_fitting(job, found, _MOST_TIMED), lambda launch: launch(job.tensors, job.results))
    tuning.remember(key, best.tile)
    return best


def candidates(job: Job) -> list[Tile]:
    """The likeliest to win comes first. The last fits any chip."""
    operation, product, (a, w) = job.operation, job.operation.product, job.tensors[:2]
    assert product
    rows, sides, size, moved = _rows(job), len(product.names), a.element_size(), traffic(operation)
    narrowest = max(operation.group, pair_width(operation, job.pairs) or 0)
    lowest = min(operation.quantizer.extent.rows, job.height) if operation.quantizer else 1
    load = Load(
        rows=rows,
        columns=job.shape[-1] * sides,
        depth=a.shape[-1] * size,
        matrices=w.shape[:-2].numel(),
        is_ragged=operation.grouped,
        promotes=job.promotes,
        moved=(moved.read + moved.written) / sides,
        multiprocessors=properties_of_device()["multiprocessor_count"],
        is_transposed=w.stride(-1) != 1,
        calls_functions=any(each.op is Op.CALL for each in walk(operation.program.roots)),
    )
    target, widest = operation.target, 4 if product.is_scaled else size
    portable = linear_tiles(rows, widest, sides > 1, narrowest, target, not uses_matrix_unit(target))
    found = ranked(portable, load)
    if _suits_hopper_kernel(operation):
        found = [*ranked(HOPPER_TILES, load), *found]
    found = [tile for tile in found if tile.rows >= lowest and tile.columns >= narrowest * sides]
    return [*found, last_resort(size, next_power_of_2(lowest))]


def rounded_rows(rows: int) -> int:
    """Those that round alike get the same tile."""
    return rows + -rows % (8 if rows <= 128 else 64)


def _rows(job: Job) -> int:
    """That meet one w: for experts, their mean."""
    a, w = job.tensors[:2]
    if w.dim() == 2:
        return rounded_rows(a.shape[:-1].numel())
    return max(job.height // (max(len(w), 1) if job.operation.grouped else 1), 1)


def _key(job: Job) -> str:
    """A tile serves all the rows up to a power of two."""
    layouts = [(each.dim(), each.stride()[-1:] == (1,), each.data_ptr() % ALIGNMENT) for each in job.tensors]
    return f"{_name(job.operation)} {next_power_of_2(_rows(job))} {tuple(job.tensors[1].shape)} {job.pairs} {layouts}"


@lru_cache(maxsize=1024)
def _name(operation: Operation) -> str:
    program, product = operation.program, operation.product
    formats = [each.fmt.name for each in operation.tensors]
    said = program.text, str(program.precision), program.rounding, operation.rows, operation.cols, formats
    return sha256(repr((*said, product and (product.describe(), product.fast), operation.group)).encode()).hexdigest()


def _is_hopper() -> bool:
    return _architecture(driver.active, driver.active.get_current_device()) == 90


@lru_cache(maxsize=64)
def _architecture(active: object, _device: int) -> object:
    return driver.active.get_current_target().arch


def _suits_hopper_kernel(operation: Operation) -> bool:
    """No other chip has its matrix instructions, and Gluon's interface changes between Triton's releases."""
    assert operation.product
    scalings = [each.scaling.name for each in operation.product.factors if each.scaling]
    has_format = all(fmt.name in ("f16", "bf16", "e4m3fn", "e5m2") for fmt in operation.dtypes)
    is_known = has_format and scalings in ([], ["group", "block"]) and not (operation.quantizer or operation.amax)
    return is_known and TRITON <= (3, 9) and _is_hopper()


def _fitting(job: Job, tiles: Sequence[Tile], most: int) -> list[Launch]:
    launches = list(islice(_that_fit(job, tiles), most))
    if not launches:
        cause = f"no tile of this linear fits the shared memory of {job.operation.target}"
        raise Error(f"{cause}; use fewer or narrower results")
    return launches


def _that_fit(job: Job, tiles: Sequence[Tile]) -> Iterator[Launch]:
    for tile in tiles:
        try:
            yield launch_with(job, tile)
        except (OutOfResources, Unaligned):
            continue
        except Error as error:
            if not tile.teams:
                raise
            warnings.warn(f"Hopper's own kernel is not used, so this linear is slower: {error}", stacklevel=1)
            yield from _that_fit(job, [each for each in tiles if not each.teams])
            return


def launch_with(job: Job, tile: Tile) -> Launch:
    if not tile.teams:
        return LinearLaunch(job, tile)
    from wavesmith.torch.gpu.hopper.launch import HopperLaunch

    return HopperLaunch(job, tile, pair_width(job.operation, job.pairs) or 0)
