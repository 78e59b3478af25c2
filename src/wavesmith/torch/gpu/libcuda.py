"""Start a kernel through NVIDIA's driver itself, with the parameters that Triton's launcher would give it.

That launcher encodes every descriptor and converts every argument anew for each call, and Triton 3.6 first runs a C
compiler to make it. Here the parameters stay in place, and a call writes only those that change.
"""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from importlib import import_module
from threading import Lock
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from triton import knobs
from triton.runtime import OutOfResources, driver

from wavesmith.torch.gpu.arguments import Descriptor, Number, Pointer, Rows
from wavesmith.torch.gpu.support import TRITON

_COOPERATIVE, _CLUSTER, _SCHEDULING, _OVERLAPS = 2, 4, 5, 6  # CUlaunchAttributeID
_SPREAD = 1  # CUclusterSchedulingPolicy
_LARGEST_CLUSTER = 8  # that needs no leave
_TENSOR_MEMORY = 512  # columns
_SCRATCHES = 2  # Triton's last parameters, which are null here
_MAP_BYTES = 128  # of a CUtensorMap
_MOST_MAPS = 1024  # for one descriptor: the layers of a model, or the blocks that an allocator takes turns with


class _Attribute(Structure):
    """CUlaunchAttribute"""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(Structure):
    """CUlaunchConfig"""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _backend() -> ModuleType:
    """A Triton for ROCm need not have it."""
    return import_module("triton.backends.nvidia.driver")


def can_start(compiled: Any) -> bool:
    """Anything unusual is left to Triton: a later release, a tool that watches launches, or a need for scratch."""
    metadata = compiled.metadata
    if metadata.target.backend != "cuda" or TRITON > (3, 9):
        return False
    hooks = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    has_descriptors = any(str(kind).startswith("tensordesc") for kind in compiled.src.signature.values())
    return (
        driver.active.launcher_cls is _backend().CudaLauncher
        and not any(getattr(hook, "calls", hook) for hook in hooks)
        and not (metadata.instrumentation_mode or metadata.global_scratch_size or metadata.profile_scratch_size)
        and has_descriptors == bool(metadata.tensordesc_meta)
        and metadata.num_ctas <= _LARGEST_CLUSTER
        and (metadata.tmem_size or 0) <= _TENSOR_MEMORY
    )


def load(compiled: Any, shared_bytes: int) -> tuple[int, int, int]:
    """The function, its registers and its spills."""
    metadata, active = compiled.metadata, driver.active
    if metadata.shared > shared_bytes:
        raise OutOfResources(metadata.shared, shared_bytes, "shared memory")
    loaded = active.utils.load_binary(compiled.name, compiled.kernel, metadata.shared, active.get_current_device())
    _, function, registers, spills, most_threads = loaded
    if (threads := metadata.num_warps * metadata.target.warp_size) > most_threads:
        raise OutOfResources(threads, most_threads, "threads")
    return function, registers, spills


class _Maps(dict[tuple[int, int], int]):
    """For a descriptor's address and rows, where its encoding lies. An encoding says nothing of the memory."""

    def __init__(self, descriptor: Descriptor, metadata: dict[str, Any]) -> None:
        self._descriptor, self._metadata = descriptor, metadata
        self._kept: list[Any] = []

    def __missing__(self, key: tuple[int, int]) -> int:
        if len(self) >= _MOST_MAPS:
            self.clear()
            self._kept.clear()
        own, (address, rows) = self._descriptor, key
        base = SimpleNamespace(data_ptr=lambda: address + own.offset)
        view = SimpleNamespace(
            base=base, shape=own.shape_for(rows), strides=own.strides, padding="zero", round_f32_to_tf32=False
        )
        encoded = _backend().make_tensordesc_arg(view, self._metadata, *[None] * (TRITON >= (3, 8)))[0]
        self._kept.append(encoded)
        self[key] = found = id(encoded) + type(encoded).__basicsize__ - _MAP_BYTES  # the object ends with it
        return found


class DirectStart:
    """The driver copies the parameters before it returns, also into a graph."""

    def __init__(self, compiled: Any, function: int, arguments: tuple[Any, ...]) -> None:
        metadata = compiled.metadata
        parameters: list[Any] = []
        _flatten(tuple(compiled.src.signature.values()), arguments, parameters)
        count, encodings = len(parameters) + _SCRATCHES, iter(metadata.tensordesc_meta or ())
        # Each has eight bytes, of which the driver reads as many as the kernel takes.
        self._values = memoryview(memory := (ctypes.c_int64 * count)()).cast("B").cast("q")
        self._floats = self._values.cast("B").cast("f")
        first = ctypes.addressof(memory)
        self._table = memoryview(table := (c_uint64 * count)(*range(first, first + 8 * count, 8))).cast("B").cast("Q")
        self._pointers: list[tuple[int, int]] = []
        self._numbers: list[tuple[Any, int, int]] = []
        self._descriptors: list[tuple[int, int, bool, _Maps]] = []
        self._rows = [slot for slot, each in enumerate(parameters) if isinstance(each, Rows)]
        self._size = 0, 0  # the latest call's rows and programs
        for slot, each in enumerate(parameters):
            if isinstance(each, int):
                self._values[slot] = each
            elif isinstance(each, Pointer):
                self._pointers.append((slot, each.place))
            elif isinstance(each, Descriptor):
                has_rows = Rows in map(type, each.shape)
                self._descriptors.append((slot, each.base.place, has_rows, _Maps(each, next(encodings))))
            elif isinstance(each, Number):
                cells, index = (self._floats, 2 * slot) if each.dtype.is_floating_point else (self._values, slot)
                self._numbers.append((cells, index, each.place))
            else:
                self._floats[2 * slot] = each
        self._config = _config(metadata)
        self._cluster = metadata.num_ctas
        self._launch, self._given = _library().cuLaunchKernelEx, (byref(self._config), c_void_p(function), table, None)
        self._device, self._stream = driver.active.get_current_device(), driver.active.get_current_stream
        self._lock = Lock()

    def __call__(self, tensors: Sequence[Tensor], rows: int, programs: int) -> None:
        values, table = self._values, self._table
        with self._lock:
            if self._size != (rows, programs):
                self._size, self._config.grid[0] = (rows, programs), programs * self._cluster
                for slot in self._rows:
                    values[slot] = rows
            for slot, place in self._pointers:
                values[slot] = tensors[place].data_ptr()
            for slot, place, has_rows, maps in self._descriptors:
                table[slot] = maps[tensors[place].data_ptr(), has_rows and rows]
            for cells, slot, place in self._numbers:
                cells[slot] = tensors[place].item()
            self._config.stream = self._stream(self._device)
            status = self._launch(*self._given)
        if status:
            text = c_char_p(b"unknown error")
            _library().cuGetErrorString(status, byref(text))
            raise RuntimeError(f"CUDA error {status} on starting a kernel: {(text.value or b'').decode()}")


def _flatten(kinds: tuple[Any, ...], arguments: tuple[Any, ...], parameters: list[Any]) -> None:
    for kind, each in zip(kinds, arguments, strict=True):
        if isinstance(kind, tuple):
            _flatten(kind, each, parameters)
        elif isinstance(each, Descriptor):
            parameters += (each, *each.shape, *each.strides)
        elif kind != "constexpr":
            parameters.append(each)


def _config(metadata: Any) -> _Config:
    cluster = metadata.num_ctas
    asked: list[Any] = [(_CLUSTER, 0, (cluster, 1, 1)), (_SCHEDULING, 0, (_SPREAD,))] * (cluster > 1)
    asked += [(_OVERLAPS, 0, (1,))] * metadata.launch_pdl + [(_COOPERATIVE, 0, (1,))] * metadata.launch_cooperative_grid
    block = metadata.num_warps * metadata.target.warp_size, 1, 1
    attributes = (_Attribute * len(asked))(*asked)
    return _Config((0, 1, 1), block, metadata.shared, None, attributes, len(asked))
