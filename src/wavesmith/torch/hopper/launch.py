"""The kernel's constants and descriptors for one job."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from torch import Tensor

from wavesmith.language.tensors import Parts
from wavesmith.torch.arguments import Descriptor
from wavesmith.torch.compiled import properties_of_device
from wavesmith.torch.factors import Factors, factors_of
from wavesmith.torch.hopper import kernel
from wavesmith.torch.hopper.shared import Pipeline
from wavesmith.torch.launches import Job, Launch, Unaligned, View, fits_descriptor
from wavesmith.torch.layout import cdiv, next_power_of_2
from wavesmith.torch.passes import Holding, returned_results
from wavesmith.torch.tiles import Tile

_PIECE_ROWS, _NARROWEST_PIECE, _WIDEST_PIECE = 64, 32, 128
_SOURCES, _SINKS = 2, 3
_SWIZZLE = 128  # bytes, at most
_SPARE = 2048  # bytes of shared memory, for barriers and the roles' arguments


class _Matrix(NamedTuple):
    """What a descriptor addresses."""

    place: int  # among a call's tensors and results
    view: View
    element_bytes: int
    offset: int = 0  # in elements

    @property
    def layout(self) -> Any:
        return self.layout_of(len(self.view[2]))

    def layout_of(self, rank: int) -> Any:
        return _shared_layout(min(self.view[2][-1] * self.element_bytes, _SWIZZLE), self.element_bytes, rank)


@cache
def _shared_layout(swizzle: int, element_bytes: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=8 * element_bytes, rank=rank)


class HopperLaunch(Launch):
    """It raises Unaligned if the copy engine cannot address a factor, or the tile does not suit the job."""

    def __init__(self, job: Job, tile: Tile, narrowest: int) -> None:
        """`narrowest` columns must be in one piece of the epilogue."""
        super().__init__(job)
        operation, (rows, columns, sizes, _) = job.operation, self.layout
        if self._batches == 1 or job.height % tile.rows == 0:  # no tile straddles two
            self._batches = None
        if sizes or self._batches:
            raise Unaligned
        assert operation.product
        self.tile, factors = tile, factors_of(operation, job.tensors)
        self._gated, self._promotes = (
            len(operation.products) > 1,
            factors.a.element_size() == 1 and not operation.product.fast,
        )
        self._parts = 2 if self._gated or (self._promotes and tile.columns > 128) else 1
        self._height = tile.rows if tile.takes_turns else tile.rows // tile.teams
        self._step, width = tile.depth // factors.a.element_size(), tile.columns // (1 + self._gated)

        (a, a_transposed), (weights, w_transposed) = self._a(factors), self._weights(factors)
        sources, sinks = self._staged(job), self._sunk(job)
        piece = self._piece(job, [*sources.values(), *sinks], narrowest)
        boxes = [[self._box(job, each, piece) for each in own] for own in (sources.values(), sinks)]
        groups = zip(([a], weights, *boxes), (1, 2, _SOURCES, _SINKS), strict=True)
        self._matrices = [each for group, count in groups for each in [*group, *[None] * (count - len(group))]]

        depth = factors.a.shape[-1]
        pipeline = Pipeline(
            depth=depth,
            step=self._step,
            stages=tile.stages,
            teams=tile.teams,
            takes_turns=tile.takes_turns,
            height=self._height,
            width=tile.columns,
            rows=tile.rows,
            columns=width,
            together=tile.together,
            parts=self._parts,
            gated=self._gated,
            promotes=self._promotes,
            a_scaled_rows=0,
            a_transposed=a_transposed,
            w_transposed=w_transposed,
            a_layout=a.layout_of(2),
            w_layout=weights[0].layout_of(2),
            shuffled=tile.shuffled,
            staged=tuple(sources),
            warms=min(tile.warms, tile.rows // 8, next_power_of_2(cdiv(depth, self._step) + 1) // 2) * bool(sources),
        )
        down = cdiv(rows, tile.rows)
        self.parts = Parts(cdiv(columns, piece), cdiv(job.height, tile.rows) * tile.rows // _PIECE_ROWS)
        code = self._code(_PIECE_ROWS, piece, Holding(self._repeated, returns=_SINKS))
        arguments = self._work(), *[each and self._descriptor(each) for each in self._matrices], (), code, pipeline
        self.compiled = self._compile(kernel.linear, arguments)
        programs = min(
            down * cdiv(columns, width), properties_of_device()["multiprocessor_count"] * tile.per_multiprocessor
        )
        self.starts = [self.compiled.bound(arguments, programs)]

    def _descriptor(self, matrix: _Matrix) -> Descriptor:
        return Descriptor(
            self.pointers[matrix.place], *matrix.view, matrix.layout, matrix.offset * matrix.element_bytes
        )

    def _a(self, factors: Factors) -> tuple[_Matrix, bool]:
        a, rows, (steps, _) = factors.a, self.layout.rows, self.layout.strides[-1]
        depth = a.shape[-1]
        is_short = self.tile.depth == _SWIZZLE and a.stride(-1) == 1 and self.tile.rows == _PIECE_ROWS
        block = min(self._height, max(next_power_of_2(rows), 16)) if is_short else self._height
        return self._factor(0, a, [rows, depth], [steps[0] if steps else depth * (rows == 1), a.stride(-1)], block)

    def _weights(self, factors: Factors) -> tuple[list[_Matrix], bool]:
        w, up, columns = factors.w, factors.up, self.layout.columns
        row, block = w.stride(-2) * (1 + self._operation.interleaved), self.tile.columns // self._parts
        shape = [columns, w.shape[-1]]
        found = [self._factor(1, w, shape, [row, w.stride(-1)], block)]
        if up is not None:
            found.append(self._factor(2, up, shape, [up.stride(-2), up.stride(-1)], block))
        elif self._gated:
            offset = w.stride(-2) * (1 if self._operation.interleaved else columns)
            found.append(self._factor(1, w, shape, [row, w.stride(-1)], block, offset))
        matrices, transposed = zip(*found, strict=True)
        is_cut = self._parts > 1 and self.tile.depth > _SWIZZLE and not transposed[0]  # its parts would not lie as one
        if len(set(transposed)) > 1 or is_cut or (self.tile.shuffled and (transposed[0] or columns % 16)):
            raise Unaligned
        return [
            each._replace(view=_shuffled(*each.view)) if self.tile.shuffled else each for each in matrices
        ], transposed[0]

    def _factor(
        self, place: int, tensor: Tensor, shape: list[int], strides: list[int], rows: int, offset: int = 0
    ) -> tuple[_Matrix, bool]:
        """Also whether K is its slow axis, which the tensor cores take only of 16-bit formats."""
        view: View = shape, strides, [rows, self._step]
        if transposed := strides[-1] != 1 and tensor.element_size() == 2:
            view = shape[::-1], strides[::-1], [self._step, rows]
        if not fits_descriptor(_from(tensor, offset), view):
            raise Unaligned
        return _Matrix(place, view, tensor.element_size(), offset), transposed

    def _staged(self, job: Job) -> dict[int, int]:
        """The place of each operand that the copy engine brings, by its number."""
        operation = job.operation
        whole = [
            number
            for number, (name, (down, along)) in enumerate(zip(operation.inputs, self.layout.strides, strict=False))
            if down
            and along == 1
            and name not in operation.tables
            and job.tensors[self._first + number].element_size() <= 4
        ]
        places = {number: self._first + number for number in whole}
        return dict([each for each in places.items() if self._has_box(job, each[1])][:_SOURCES])

    def _sunk(self, job: Job) -> list[int]:
        places = [len(job.tensors) + number for number in range(returned_results(job.operation, _SINKS))]
        return places[: next((n for n, place in enumerate(places) if not self._has_box(job, place)), len(places))]

    def _has_box(self, job: Job, place: int) -> bool:
        return fits_descriptor([*job.tensors, *job.results][place], self._box(job, place, _NARROWEST_PIECE).view)

    def _box(self, job: Job, place: int, piece: int) -> _Matrix:
        rows, columns, _, strides = self.layout
        down = (strides[place - self._first][0] or ())[0] if place < len(job.tensors) else columns
        view = [rows, columns], [down, 1], [_PIECE_ROWS, piece]
        return _Matrix(place, view, [*job.tensors, *job.results][place].element_size())

    def _piece(self, job: Job, places: Sequence[int], narrowest: int) -> int:
        """The most columns for which the stages leave room."""
        tile, tensors = self.tile, [*job.tensors, *job.results]
        room = (properties_of_device()["max_shared_mem"] + 1024) // tile.per_multiprocessor - 1024 - _SPARE
        room -= tile.stages * (tile.rows + tile.columns) * tile.depth
        each_column = tile.teams * _PIECE_ROWS * sum(tensors[place].element_size() for place in places)
        widest = tile.columns // self._parts
        piece = min(max(tile.piece or _WIDEST_PIECE, narrowest), widest)
        while piece * each_column > room and piece > max(narrowest, _NARROWEST_PIECE):
            piece //= 2
        is_too_narrow = any(piece * tensors[place].element_size() < 32 for place in places)
        if piece < narrowest or piece * each_column > room or is_too_narrow:
            raise Unaligned
        return piece


def _from(tensor: Tensor, offset: int) -> Tensor:
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset) if offset else tensor


def _shuffled(shape: list[int], strides: list[int], block: list[int]) -> View:
    """A view of w that gives a thread four neighbouring columns, so that its bytes fill a register.

    Of 16 columns, thread q holds 2q + e + 8j for e and j below 2. This view puts row 4q + 2j + e of w there.
    """
    row, step = strides
    return (
        [shape[0] // 16, 2, 4, 2, shape[1]],
        [16 * row, 2 * row, 4 * row, row, step],
        [block[0] // 16, 2, 4, 2, block[1]],
    )
