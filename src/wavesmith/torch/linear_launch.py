"""The launch of the linear that any chip can run."""

import triton.language as tl
from triton import cdiv

from wavesmith.compiler.emit.triton import triton_type
from wavesmith.language.tensors import Parts
from wavesmith.targets import Feature
from wavesmith.torch import kernels
from wavesmith.torch.arguments import Descriptor
from wavesmith.torch.compiled import properties_of_device
from wavesmith.torch.launches import Job, Launch, View, fits_descriptor
from wavesmith.torch.passes import Holding, returned_results
from wavesmith.torch.tiles import Tile


class LinearLaunch(Launch):
    def __init__(self, job: Job, tile: Tile) -> None:
        super().__init__(job)
        self.tile, operation, (a, w) = tile, job.operation, job.tensors[:2]
        rows, columns, sizes, strides = self.layout
        gated, depth = len(operation.products) > 1, a.shape[-1]
        width, step = tile.columns // (1 + (gated or tile.halves)), tile.depth // a.element_size()
        a_rows = strides[-1][0] or (0,) * (len(sizes) + 1)
        w_half, w_row = (w.stride(0) * n for n in ((1, 2) if operation.interleaved else (columns, 1)))
        height, bands = tile.rows, cdiv(job.height, tile.rows)
        self.parts = Parts(cdiv(columns, width), bands)
        if self._batches == 1 or job.height % tile.rows == 0:  # no tile straddles two
            self._batches = None

        views: list[View | None] = [None] * 4
        a_view = [rows, depth], [a_rows[0] if rows > 1 else depth, a.stride(-1)], [height, step]
        w_view = [columns, depth], [w_row, w.stride(1)], [tile.columns, step]
        if gated:
            w_view = [2, columns, depth], [w_half, w_row, w.stride(1)], [2, width, step]
        descriptors = (
            operation.target.has(Feature.TENSOR_MAPS)
            and not sizes
            and fits_descriptor(a, a_view)
            and fits_descriptor(w, w_view)
        )
        returned = returned_results(operation)
        if descriptors:
            views[:2] = a_view, w_view
            for number, result in enumerate(job.results[: 0 if self._batches else returned]):
                length = result.shape[-1]
                view = [rows, length], [length, 1], [height, width // operation.outputs[number].extent.columns]
                views[2 + number] = view if fits_descriptor(result, view) else None

        accumulator = getattr(tl, triton_type(operation.accumulator, operation.target))
        places = 0, 1, len(job.tensors), len(job.tensors) + 1
        described = [view and Descriptor(self.pointers[n], *view) for n, view in zip(places, views, strict=True)]
        arguments = (
            self._work(),
            *(described if descriptors else (*self.pointers[:2], None, None)),
            None if descriptors else (a_rows, a.stride(-1), w_half, w_row, w.stride(1)),
            self._code(height, width, Holding(self._repeated)),
            kernels.Multiply(depth, step, accumulator, gated, tile.halves, descriptors, tile.stages, tile.shuffled),
        )
        down = bands * self._batches if self._batches else cdiv(rows, tile.rows)
        count = down * cdiv(columns, tile.columns // (1 + gated))
        self.compiled = self._compile(kernels.linear, arguments)
        resident = properties_of_device()["multiprocessor_count"] * tile.per_multiprocessor
        self.starts = [self.compiled.bound(arguments, min(count, resident))]
