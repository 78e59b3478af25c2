"""Compile a kernel for one piece's shapes, strides and types. Starting it again then costs little Python."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import CompilationError
from triton.runtime import OutOfResources

from wavesmith.errors import Error
from wavesmith.formats import F32
from wavesmith.language.operation import Operation
from wavesmith.language.plan import Source
from wavesmith.language.shapes import COLUMN, ELEMENT, ROW, Rope, Shape
from wavesmith.language.tensors import Parts
from wavesmith.torch.factors import factor_names
from wavesmith.torch.gpu import exchange, kernels, tiles
from wavesmith.torch.gpu.arguments import ALIGNMENT, Number, Pointer, Rows, Size
from wavesmith.torch.gpu.compiled import Kernel, Start, kernel_for, properties_of_device
from wavesmith.torch.gpu.layout import cdiv, collapse, expert_stride, factor_strides, has_result_rows, operand_strides
from wavesmith.torch.gpu.passes import Holding, row_reductions, whole_row_reductions, write_passes
from wavesmith.torch.gpu.primitives import Code, Work
from wavesmith.torch.gpu.tiles import Tile, Traffic

Runner: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], None]  # of a job's tensors and results

_MANY = 1 << 20  # rows or elements. A tile that is chosen for so many serves every batch size
_FEW = 16  # rows, such as the partial sums of a small batch
_ALL = 1 << 62
_FEW_SPILLS = 8  # registers
_REGISTERS, _THREADS = 65536, 2048  # that a multiprocessor holds


class Job(NamedTuple):
    """A piece of an operation, with tensors that are laid out as those of its calls will be."""

    operation: Operation
    shape: Shape
    tensors: Sequence[Tensor]  # the factors, the inputs, the scalars, and the seed. Each input broadcasts to `shape`
    results: Sequence[Tensor]  # a partial one may have any size yet
    device: torch.device
    pairs: int  # of rope, in a head

    @property
    def height(self) -> int:
        return math.prod(self.shape[-2:-1])

    @property
    def promotes(self) -> bool:
        """Whether each step's sum of 8-bit products is added to the total apart."""
        product = self.operation.product
        return bool(product and self.tensors[0].element_size() == 1 and (product.is_scaled or not product.fast))


class Binding(NamedTuple):
    """A kernel and its tiles."""

    start: Start
    bands: int
    across: int
    most: int = _ALL  # programs, where each takes tile after tile
    together: int = 1  # programs that count as one, and share a band

    def programs(self, bands: int) -> int:
        return self.together * min(bands * self.across, self.most)


class Unaligned(Exception):
    """The tile needs a descriptor for each matrix, and one of them cannot have it."""


def traffic(operation: Operation) -> Traffic:
    matrices = (operation.inputs.values(), operation.outputs)
    read, written = ([each.size for each in tensors if each.extent == ELEMENT] for tensors in matrices)
    column_sums = sum(each.extent == COLUMN for each in operation.outputs)
    return Traffic(sum(read), sum(written), max([2, *read, *written]), column_sums, len(operation.streamed.passes))


class Launch:
    """What all kernels share. It keeps no tensor: calling it takes those of any call with the same layout.

    A subclass makes a kernel's arguments of `_work`, `pointers` and `_scratch`, compiles for them, and calls `_bind`.
    """

    lends = True  # it gives the bits that the tile for any other number of rows would give
    fewest_rows = 1  # it can be resized to any from these to `most_rows`
    tile: Tile
    parts: Parts  # of its partial results

    def __init__(self, job: Job) -> None:
        operation, shape, quantizer = job.operation, job.shape, job.operation.quantizer
        self._operation, self._pairs = operation, job.pairs
        self._places = {name: place for place, name in enumerate(factor_names(operation))}
        self._first, self._random = len(self._places), operation.program.stochastic
        operands = job.tensors[self._first : len(job.tensors) - self._random]
        self._count = len(job.tensors)
        self.pointers = [  # by place: the tensors, and then the results
            Pointer.to(place, each, each.dtype if place < self._first else _crossing(each))
            for place, each in enumerate((*job.tensors, *job.results))
        ]
        self._operands = tuple(
            self.pointers[place] if each.device == job.device else Number(place, each.dtype)
            for place, each in enumerate(operands, self._first)
        )
        self._device = job.device
        self._scratches: list[tuple[Callable[..., Tensor], int, torch.dtype]] = []
        strides = [operand_strides(operation, each, shape) for each in operands]
        of_factors = factor_strides(operation, job.tensors, shape)
        strides += of_factors.values()
        self._batched = any(any(own) for name, own in of_factors.items() if name not in ("a", "a_scales"))
        self._experts: tuple[Any, ...] = ()  # as `Work` has them
        if "ends" in self._places:
            ends, apart = job.tensors[self._first - 1], tuple(expert_stride(operation, each) for each in operands)
            self._experts = self.pointers[self._first - 1], ends.stride(0), Size(len(ends)), apart
        sources = {each.source for each in operation.streamed.values.values()}
        self._sums_columns = any(each.extent == COLUMN for each in operation.outputs)
        self._by_batch = self._sums_columns or self._batched or bool(quantizer and quantizer.extent.rows > 1)
        knows_rows = self._by_batch or Source.ROW in sources or bool(quantizer and quantizer.scales.by_columns)
        knows_rows |= bool(operation.product and operation.product.is_scaled)
        is_ragged = operation.scales_whole_rows or (quantizer and shape[-1] % operation.group)
        is_flat = operation.program.is_pointwise and not (operation.products or is_ragged or knows_rows)
        self.layout = collapse(shape, strides, keep_columns=bool(shape) and not is_flat)
        self._leading = {
            name: own for name, (own, _) in zip(of_factors, self.layout.strides[len(operands) :], strict=True)
        }
        self._is_one_run = is_flat and self.layout.rows == 1  # its length then grows with the batch
        self._batch_rows = job.height if knows_rows else None
        # Only a load that runs down a column gains by knowing that the rows come in sixteens.
        with_rows = [
            *operands,
            *(job.tensors[n] for name, n in self._places.items() if has_result_rows(operation, name)),
        ]
        is_transposed = any(each.dim() > 1 and each.shape[-1] > 1 and each.stride(-1) > 1 for each in with_rows)
        self._size = lambda count: count if is_transposed and count % ALIGNMENT == 0 else Size(count)
        steps = zip(operation.inputs, self.layout.strides, strict=False)
        self._repeated = tuple(name for name, (_, step) in steps if step is None)
        self._batches = self.layout.rows // job.height if self._by_batch else None
        # A margin keeps the offsets of a tile's masked part from wrapping too. No partial result is over an eighth.
        largest = max(math.prod(shape) // 8, *map(_extent, (*job.tensors, *job.results)))
        self._index = tl.int64 if largest >= 2**30 else tl.int32
        self._rows: int = self._size(self.layout.rows)
        self.most_rows = 0
        if not (knows_rows or is_transposed or self._experts or self.layout.sizes) and self._rows > 1:
            self._rows = Rows(self._rows)
            # Neither an offset nor, for AMD's buffer instructions, a tensor's bytes may outgrow 32 bits.
            self.most_rows = 2**30 // max(shape[-1], *map(_row_bytes, (*job.tensors, *job.results)))

    def resized(self, rows: int) -> Runner:
        """For a job that differs only in its number of rows."""
        starts = [(each.start, each.programs(cdiv(rows, each.together * self.tile.rows))) for each in self._bindings]
        return partial(self._run, rows, starts)

    def __call__(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._run(self.layout.rows, self._starts, tensors, results)

    def _run(
        self, rows: int, starts: list[tuple[Start, int]], tensors: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        given = [*tensors, *results]
        for make, count, dtype in self._scratches:
            given.append(make(count, dtype=dtype, device=self._device))
        for start, programs in starts:
            start(given, rows, programs)

    def _bind(self, *bindings: Binding) -> None:
        self._bindings, self._starts = bindings, [(each.start, each.programs(each.bands)) for each in bindings]
        if self._scratches:
            self.most_rows = 0

    def _cut_into_bands(self, job: Job, rows: int) -> int:
        """The most bands of so many rows that a linear has. Batches stay apart only if a band could straddle two."""
        if not self._batched and (self._batches == 1 or job.height % rows == 0):
            self._batches = None
        bands = cdiv(job.height, rows) * self._batches if self._batches else cdiv(self.layout.rows, rows)
        return bands + len(job.tensors[1]) * job.operation.grouped

    def _scratch(self, make: Callable[..., Tensor], count: int, dtype: torch.dtype) -> Pointer:
        """Memory that each call makes for itself, with torch.empty or torch.zeros."""
        self._scratches.append((make, count, dtype))
        return Pointer(len(self.pointers) + len(self._scratches) - 1, dtype, 0, count * dtype.itemsize)

    def _work(self, mail: Pointer | None = None) -> Work:
        (rows, columns, sizes, strides), size = self.layout, self._size
        return Work(
            self._operands,
            tuple(self.pointers[self._count :]),
            self.pointers[self._count - 1] if self._random else None,
            mail,
            1 if rows == 1 and not self._first else self._rows,
            columns,
            tuple(map(size, sizes)),
            strides[: len(self._operands)],
            self._batch_rows and size(self._batch_rows),
            self._batches if self._batches in (None, 1) else Size(self._batches),
            *self._experts,
        )

    def _code(self, rows: int, columns: int, holding: Holding) -> Code:
        head, interleaved, turned = self._operation.rope or Rope(0, False, None)
        return Code(
            **write_passes(self._operation, holding)._asdict(),
            index=self._index,
            rows=rows,
            columns=columns,
            alone=self.layout.columns <= columns and bool(self.tile.run),
            ragged=self._is_one_run or bool(self.layout.columns % (self.tile.columns if self.tile.halves else columns)),
            run=self.tile.run,
            stages=self.tile.stages,
            fenced=self.tile.fenced,
            head=head,
            pairs=max(self._pairs, 1),
            interleaved=interleaved,
            turned=turned if self._pairs else 0,
        )

    def _compile(self, function: Any, arguments: tuple[Any, ...], **further: Any) -> Kernel:
        """It raises OutOfResources if the chip has too little shared memory."""
        tile = self.tile
        options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
        options["sanitize_overflow"] = False  # its checks take time to write, and are then dropped unless Triton debugs
        options |= {
            name: each for name, each in (("launch_pdl", bool(tile.teams)), ("maxnreg", tile.registers)) if each
        }
        try:
            return kernel_for(function, arguments, **options | further)
        except (CompilationError, RuntimeError) as problem:
            reason = f"Triton {triton.__version__} cannot compile this operator for {self._operation.target}"
            raise Error(f"{reason}; try other formats, a later PyTorch, or the CPU") from problem


class ElementwiseLaunch(Launch):
    fewest_rows = 2  # one row has a kernel of its own, which adds and draws in another order

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.tile = self._tile(job)
        try:
            self._prepare(job)
            if self.tile.registers and any(each.n_spills > _FEW_SPILLS for each in self.compiled):
                self.tile = self.tile._replace(registers=0)
                self._prepare(job)
        except OutOfResources:
            self.tile = self.tile._replace(stages=1)
            self._prepare(job)

    def _tile(self, job: Job) -> Tile:
        operation, (rows, columns), target = job.operation, self.layout[:2], job.operation.target
        rows = job.height if self._by_batch else rows
        rows = 1 if rows == 1 else _FEW if self._sums_columns and rows <= _FEW else _MANY
        columns = _MANY if self._is_one_run else columns
        if operation.quantizer and operation.quantizer.extent.rows > 1:
            return tiles.block_tile(operation.quantizer.extent, target)
        if row_reductions(operation.streamed):
            return tiles.row_tile(columns, traffic(operation), operation.group, target)
        if self._sums_columns:
            return tiles.column_tile(rows, columns, _finishes_columns(operation), operation.group, target)
        widest = max(tensor.element_size() for tensor in (*job.tensors[:1], *job.results[: len(operation.outputs)]))
        per_thread = 16 if widest == 1 else 8  # at least one 16-byte access
        return tiles.elementwise_tile(rows, columns, per_thread, operation.group, target)

    def _prepare(self, job: Job) -> None:
        operation, tile, (rows, columns) = job.operation, self.tile, self.layout[:2]
        across, batches = cdiv(columns, tile.columns), self._batches or 1
        leaves_parts = any(each.partial and each.extent == ROW for each in operation.outputs)
        is_whole = across == 1 and not (leaves_parts or self._is_one_run)
        self._scratches.clear()
        holdings, mail = self._share(Holding(self._repeated, is_whole, tile.rows == 1, tile.late), across)
        work = self._work(mail)
        codes = [self._code(tile.rows, tile.columns, holding) for holding in holdings]
        self.compiled = [self._compile(kernels.elementwise, (work, code)) for code in codes]
        down = bands = cdiv(rows // batches, tile.rows)
        loops = [code.finish.value is not None for code in codes]
        if _finishes_columns(operation):
            bands = 1
        elif self._sums_columns:
            resident = min(_resident(each, tile) for each, does in zip(self.compiled, loops, strict=True) if does)
            bands = min(down, max(resident // (batches * across), 1))
        each_launch = zip(self.compiled, codes, [batches * (bands if does else down) for does in loops], strict=True)
        self._bind(*(Binding(kernel.bound((work, code)), own, across) for kernel, code, own in each_launch))
        self.parts = Parts(across, bands)

    def _share(self, holding: Holding, across: int) -> tuple[list[Holding], Pointer | None]:
        """One for each launch, where `across` programs share a row, and their mail."""
        plan = self._operation.streamed
        shared = whole_row_reductions(plan) if across > 1 else []
        slots = self.layout.rows * sum(len(each.gives) for each in shared)
        if not shared:
            return [holding], None
        can_wait = not self._operation.target.is_amd and self.tile.rows == 1 and all(e.fmt is F32 for e in shared)
        if can_wait and across <= min(exchange.LANES, properties_of_device()["multiprocessor_count"]):
            return [replace(holding, waits=True)], self._scratch(torch.zeros, slots * exchange.LANES * 4, torch.uint8)
        mail = self._scratch(torch.empty, slots * across * exchange.SLOT_BYTES, torch.uint8)
        count = len(plan.passes) + bool(plan.passes[-1].finish)
        return [replace(holding, late=False, launch=number) for number in range(count)], mail


def _finishes_columns(operation: Operation) -> bool:
    return any(each.extent == COLUMN and not each.partial for each in operation.outputs)


def _resident(compiled: Kernel, tile: Tile) -> int:
    """How many programs the chip runs at once. Any more would start only when those had done all their tiles."""
    threads, properties = tile.warps * compiled.metadata.target.warp_size, properties_of_device()
    by_registers = _REGISTERS // (threads * 8 * max(cdiv(compiled.n_regs, 8), 1))
    by_memory = properties["max_shared_mem"] // (compiled.metadata.shared + 1024)
    each = min(tile.per_multiprocessor, _THREADS // threads, by_registers, by_memory)
    return max(each, 1) * properties["multiprocessor_count"]


def _crossing(tensor: Tensor) -> torch.dtype:
    """Bytes cross as uint8: Triton lacks some 8-bit types on some chips."""
    return torch.uint8 if tensor.element_size() == 1 and tensor.dtype is not torch.int8 else tensor.dtype


def _row_bytes(tensor: Tensor) -> int:
    return tensor.element_size() * max((1, *tensor.shape[-1:], *tensor.stride()[-2:-1]))


def _extent(tensor: Tensor) -> int:
    return sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
