"""The launch of the linear that any chip can run."""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from wavesmith.compiler.emit.triton import triton_type
from wavesmith.formats import F32
from wavesmith.language.product import Product
from wavesmith.language.tensors import Parts
from wavesmith.targets import Feature
from wavesmith.torch.factors import factors_of
from wavesmith.torch.gpu import kernels
from wavesmith.torch.gpu.arguments import Descriptor, Pointer
from wavesmith.torch.gpu.compiled import properties_of_device
from wavesmith.torch.gpu.launches import Binding, Job, Launch
from wavesmith.torch.gpu.layout import cdiv, expert_stride, has_result_rows
from wavesmith.torch.gpu.multiplying import Matrix, Multiply, Strides
from wavesmith.torch.gpu.passes import Holding, returned_results
from wavesmith.torch.gpu.support import matrix_options, multiplies, multiplies_mx
from wavesmith.torch.gpu.tiles import Tile

_MX_STEP = 128  # elements that one scaled matrix instruction takes
_MOST_IMPRECISE = 128  # fp8 products that Hopper may sum in fewer bits than f32, before it adds them to the total


class LinearLaunch(Launch):
    lends = False  # its tiles multiply with different instructions

    def __init__(self, job: Job, tile: Tile) -> None:
        super().__init__(job)
        operation, product, columns = job.operation, job.operation.product, self.layout.columns
        assert product
        self.tile, gated, down = tile, len(product.names) > 1, self._cut_into_bands(job, tile.rows)
        self._width = tile.columns // (1 + (gated or tile.halves))
        self.parts = Parts(cdiv(columns, self._width), cdiv(job.height, tile.rows))

        scaling = product.a.scaling
        self._decodes = bool(scaling and (scaling.fmt is not F32 or not multiplies(product.dtypes, operation.target)))
        self._natively = bool(scaling and scaling.name == "mx" and multiplies_mx(product.dtypes, operation.target))
        self._step = self._step_of(product, job.tensors[0])
        names = [name for name in ("a", "w", "up") if name in self._places]
        descriptors = self._descriptors(job)
        pointers = [self._pointer(name, self._decodes) for name in names]
        how = Multiply(
            depth=product.depth(job.tensors[0].shape, job.tensors[1].shape),
            step=self._step,
            accumulator=getattr(tl, triton_type(operation.accumulator, operation.target)),
            gated=gated,
            interleaved=product.interleaved,
            batched=self._batched,
            halves=tile.halves,
            descriptors=bool(descriptors),
            # In that pipeline LLVM can drop the wait for LDS stores between the loop's end and its first barrier.
            tile_stages=1 if operation.target.is_amd else None,
            imprecise=None if product.fast else min(self._step, _MOST_IMPRECISE),
            decoded=tuple(fmt.name for fmt in product.dtypes) if self._decodes else None,
            natively=self._natively,
            scalings=tuple(each.scaling.name for each in product.factors if each.scaling) or None,
        )
        arguments = (
            self._work(),
            *(*(descriptors or pointers), None)[:3],
            *(self._sinks(job) if descriptors else (None, None)),
            tuple(self._matrix(job, name, bool(descriptors)) for name in names),
            self._code(tile.rows, self._width, Holding(self._repeated)),
            how,
        )
        self.compiled = self._compile(kernels.linear, arguments, **matrix_options(product.dtypes, operation.target))
        resident = properties_of_device()["multiprocessor_count"] * tile.per_multiprocessor
        self._bind(Binding(self.compiled.bound(arguments), down, cdiv(columns, tile.columns // (1 + gated)), resident))

    def _step_of(self, product: Product, a: Tensor) -> int:
        """In elements of K. It is within one group that has an f32 scale, and holds whole groups of any other kind."""
        step, scaling = self.tile.depth // (2 if self._decodes else a.element_size()), product.a.scaling
        if self._natively:
            return max(self.tile.depth, _MX_STEP)
        if not scaling:
            return step
        return min(step, scaling.extent.columns) if scaling.fmt is F32 else max(step, 2 * scaling.extent.columns)

    def _pointer(self, name: str, as_bytes: bool) -> Pointer:
        pointer = self.pointers[self._places[name]]
        return replace(pointer, dtype=torch.uint8) if as_bytes else pointer

    def _matrix(self, job: Job, name: str, is_described: bool) -> Matrix:
        strides, scales = None if is_described else self._strides(job, name), f"{name}_scales"
        if scales not in self._places:
            return Matrix(strides, None, None)
        is_narrow = job.tensors[self._places[scales]].element_size() == 1
        return Matrix(strides, self._pointer(scales, is_narrow), self._strides(job, scales))

    def _strides(self, job: Job, name: str) -> Strides:
        tensor = job.tensors[self._places[name]]
        row = tensor.stride(-2) if tensor.dim() > 1 and tensor.shape[-2] > 1 else None
        row = None if has_result_rows(job.operation, name) else row
        return Strides(self._leading[name], expert_stride(job.operation, tensor), row, tensor.stride(-1))

    def _descriptors(self, job: Job) -> list[Descriptor]:
        """Of a and each weight, or of none."""
        operation, (rows, columns, sizes, _), step = job.operation, self.layout, self._step
        if not operation.target.has(Feature.TENSOR_MAPS) or sizes or self._batched or self._experts or self._decodes:
            return []
        a, *weights = (codes for codes, _ in factors_of(operation, job.tensors).matrices)
        depth, (a_row,) = a.shape[-1], self._leading["a"] or (0,)
        views = [([self._rows, depth], [a_row if rows > 1 else depth, a.stride(-1)], [self.tile.rows, step])]
        for w in weights:
            row, along = w.stride()[-2:]
            if len(operation.products) > len(weights):
                half, row = (row * n for n in ((1, 2) if operation.interleaved else (columns, 1)))
                views.append(([2, columns, depth], [half, row, along], [2, self._width, step]))
            else:
                views.append(([columns, depth], [row, along], [self.tile.columns // len(weights), step]))
        found = [Descriptor(pointer, *view) for pointer, view in zip(self.pointers, views, strict=False)]
        return found if all(each.fits for each in found) else []

    def _sinks(self, job: Job) -> list[Descriptor | None]:
        """Of the first two results."""
        sinks: list[Descriptor | None] = [None, None]
        for number, result in enumerate(job.results[: 0 if self._batches else returned_results(job.operation)]):
            length, width = result.shape[-1], self._width // job.operation.outputs[number].extent.columns
            view = [self._rows, length], [length, 1], [self.tile.rows, width]
            if (sink := Descriptor(self.pointers[len(job.tensors) + number], *view)).fits:
                sinks[number] = sink
        return sinks
