"""The kernel's arguments for one job."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from wavesmith.language.product import Product
from wavesmith.language.tensors import Parts
from wavesmith.torch.gpu.arguments import Descriptor
from wavesmith.torch.gpu.compiled import properties_of_device
from wavesmith.torch.gpu.hopper import kernel, pairing, trimming
from wavesmith.torch.gpu.hopper.matrices import SWIZZLE, Blocks, Stack, described, factor
from wavesmith.torch.gpu.hopper.shared import SCALED_ROWS, Pipeline, Scales
from wavesmith.torch.gpu.launches import Binding, Job, Launch, Unaligned
from wavesmith.torch.gpu.layout import cdiv, expert_stride, next_power_of_2
from wavesmith.torch.gpu.passes import Holding, returned_results
from wavesmith.torch.gpu.tiles import MOST_READ, MOST_WRITTEN, Tile

_PIECE_ROWS, _NARROWEST_PIECE, _WIDEST_PIECE = 64, 32, 128
_SHORT = {8: 1, 16: 3}  # for an a of few rows: those of a copy, and the most copies
_SPARE = 512  # bytes of shared memory, for barriers and the roles' arguments
_ACROSS_LANES = 2, 4  # pairs of rope in a head, whose partners another thread holds


class _Revision(NamedTuple):
    """Of the PTX."""

    paired: bool
    trimmed_to: int

    def __call__(self, ptx: str) -> str:
        ptx = pairing.revised(ptx) if self.paired else ptx
        return trimming.revised(ptx, self.trimmed_to) if self.trimmed_to else ptx


class HopperLaunch(Launch):
    """It raises Unaligned if the copy engine cannot address a factor, or the tile does not suit the job."""

    def __init__(self, job: Job, tile: Tile, narrowest: int) -> None:
        """`narrowest` columns must be in one piece of the epilogue."""
        super().__init__(job)
        operation, product, columns = job.operation, job.operation.product, self.layout.columns
        assert product
        if operation.rope and not operation.rope.interleaved and job.pairs in _ACROSS_LANES:
            raise Unaligned
        programs = 1 + tile.paired
        high = programs * tile.rows
        self.tile, down = tile, self._cut_into_bands(job, high)
        depth, size, self._sides = job.tensors[0].shape[-1], job.tensors[0].element_size(), len(product.names)
        self._is_scaled = product.is_scaled
        self._parts = max(self._sides, programs)
        shares, steps = 1 if tile.takes_turns else tile.teams, tile.depth // SWIZZLE
        self._height, self._step = tile.rows // shares, SWIZZLE // size

        a, weights = self._a(job.tensors[0], self._height), self._weights(job, product)
        short = _SHORT if tile.teams == 1 and not a.transposed else {}
        staged, sunk = self._staged(job), self._sunk(job)
        piece = self._piece([*(self._first + number for number in staged), *sunk], narrowest)
        width, bands = tile.columns // self._sides, cdiv(job.height, high)
        pipeline = Pipeline(
            depth=depth,
            step=self._step,
            steps=steps,
            stages=tile.stages,
            rounds=cdiv(depth, steps * self._step),
            teams=tile.teams,
            shares=shares,
            height=self._height,
            width=next_power_of_2(tile.columns),
            rows=tile.rows,
            columns=width,
            batched=self._batched,
            stacked=self._batched or operation.grouped,
            copies=(*short.values(), 1),
            retreats=self._can_retreat(a),
            parts=self._parts,
            sides=self._sides,
            promotes=job.promotes,
            a_transposed=a.transposed,
            w_transposed=weights[0].transposed,
            a_layout=a.layout,
            w_layout=weights[0].layout,
            paired=tile.paired,
            staged=staged,
            looks_ahead=not (tile.takes_turns and operation.tables),  # so many loads would hold up the other team
        )
        arguments = (
            self._work(),
            a.descriptor,
            *_padded([self._a(job.tensors[0], height).descriptor for height in short], len(_SHORT)),
            *_padded([each.descriptor for each in weights], 2),
            *_padded([self._box(self._first + number, piece) for number in staged], MOST_READ),
            *_padded([self._box(place, piece) for place in sunk], MOST_WRITTEN),
            self._scales(job, product) if product.is_scaled else (),
            self._code(_PIECE_ROWS, piece, Holding(self._repeated, returns=MOST_WRITTEN)),
            pipeline,
        )
        self.parts = Parts(cdiv(columns, piece), bands * high // _PIECE_ROWS)
        resident = properties_of_device()["multiprocessor_count"]
        revision = _Revision(tile.paired, tile.columns * tile.is_trimmed)
        self.compiled = self._compile(kernel.linear, arguments, revise=revision if any(revision) else None)
        self._bind(Binding(self.compiled.bound(arguments), down, cdiv(columns, width), resident // programs, programs))
        self.lends = not any(each.partial for each in operation.outputs)

    def _can_retreat(self, a: Blocks) -> bool:
        """A column's sum would count the repeated rows twice, and a copy must start at a multiple of 16 bytes."""
        rows, has_own_ends = self.layout.rows, self._batches or self._operation.grouped
        return not (self._sums_columns or has_own_ends or (a.transposed and rows % 8))

    def _row_stride(self, steps: Sequence[int] | None) -> int:
        """One for all the leading dimensions."""
        steps = steps or [0] * (len(self.layout.sizes) + 1)
        if any(outer != inner * size for inner, outer, size in zip(steps, steps[1:], self.layout.sizes, strict=False)):
            raise Unaligned
        return steps[0]

    def _stack(self, name: str, tensor: Tensor) -> Stack | None:
        if self._operation.grouped:
            return Stack(len(tensor), tensor.stride(0))
        if not self._batched:
            return None
        *inner, stride = self._leading[name] or (0,)
        if any(inner) or list(self.layout.sizes) not in ([self._batch_rows], [] if self._batch_rows == 1 else None):
            raise Unaligned
        return Stack(self._batches or 1, stride)

    def _a(self, a: Tensor, height: int) -> Blocks:
        rows, depth = self._rows, a.shape[-1]
        strides = [self._row_stride(self._leading["a"]) if rows > 1 else depth, a.stride(-1)]
        return factor(self.pointers[0], [rows, depth], strides, [height, self._step])

    def _weights(self, job: Job, product: Product) -> list[Blocks]:
        """One, or the gate's and the up's."""
        columns, found = self.layout.columns, []
        for side in range(len(product.names)):
            name = "up" if side and product.apart else "w"
            w = job.tensors[self._places[name]]
            row, along = w.stride()[-2:]
            offset = 0 if product.apart else side * row * (1 if product.interleaved else columns)
            view = [columns, w.shape[-1]], [row * (1 + product.interleaved), along]
            block = [self.tile.columns // self._parts, self._step]
            found.append(factor(self.pointers[self._places[name]], *view, block, offset, self._stack(name, w)))
        if found[0].transposed != found[-1].transposed:
            raise Unaligned
        return found

    def _scales(self, job: Job, product: Product) -> tuple[Scales, ...]:
        """a's, and those of each side of w."""
        columns, is_halved = self.layout.columns, len(product.names) > 1 and not product.apart
        if is_halved and (product.interleaved or columns % SCALED_ROWS):
            raise Unaligned
        place = self._places["a_scales"]
        down = self._row_stride(self._leading["a_scales"])
        found = [Scales(self.pointers[place], 0, 0, down, job.tensors[place].stride(-1))]
        for side in range(len(product.names)):
            name = "up_scales" if side and product.apart else "w_scales"
            scales = job.tensors[self._places[name]]
            down = scales.stride(-2) if scales.dim() > 1 and scales.shape[-2] > 1 else 0
            apart = expert_stride(job.operation, scales) or 0 if job.operation.grouped else 0
            if self._batched and (stack := self._stack(name, scales)):
                apart = stack.stride
            offset = side * is_halved * columns // SCALED_ROWS * down
            found.append(Scales(self.pointers[self._places[name]], offset, apart, down, scales.stride(-1)))
        return tuple(found)

    def _staged(self, job: Job) -> tuple[int, ...]:
        """The numbers of the operands that the copy engine brings."""
        matrices = [n for n, name in enumerate(job.operation.inputs) if name not in job.operation.tables]
        return tuple(n for n in matrices if self._has_box(self._first + n))[:MOST_READ]

    def _sunk(self, job: Job) -> list[int]:
        """The places of the results that it takes away."""
        places = [self._count + number for number in range(returned_results(job.operation, MOST_WRITTEN))]
        return places[: next((n for n, place in enumerate(places) if not self._has_box(place)), len(places))]

    def _has_box(self, place: int) -> bool:
        with suppress(Unaligned):
            return bool(self._box(place, _NARROWEST_PIECE)) and self.pointers[place].dtype.itemsize <= 4
        return False

    def _box(self, place: int, piece: int) -> Descriptor:
        _, columns, _, strides = self.layout
        down, along = columns, 1
        if place < self._count:
            steps, step = strides[place - self._first]
            down, along = self._row_stride(steps), step or 0
        return described(self.pointers[place], [self._rows, columns], [down, along], [_PIECE_ROWS, piece])

    def _piece(self, places: Sequence[int], narrowest: int) -> int:
        """The most columns for which the stages leave room."""
        tile = self.tile
        room = properties_of_device()["max_shared_mem"] - _SPARE
        lines = tile.rows + next_power_of_2(tile.columns) + cdiv(tile.rows + 2, 32) * self._is_scaled
        room -= tile.stages * tile.depth * lines
        each_column = tile.teams * _PIECE_ROWS * sum(self.pointers[place].dtype.itemsize for place in places)
        piece = math.gcd(max(_WIDEST_PIECE, narrowest), tile.columns // self._sides)
        while piece * each_column > room and piece > max(narrowest, _NARROWEST_PIECE):
            piece //= 2
        if piece < max(narrowest, 16) or piece * each_column > room:
            raise Unaligned
        return piece


def _padded(descriptors: list[Descriptor], count: int) -> list[Any]:
    return [*descriptors, *[None] * (count - len(descriptors))]
