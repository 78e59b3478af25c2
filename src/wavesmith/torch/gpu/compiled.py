"""Kernels as Triton compiled them, each kept for all the arguments that it serves, and the way to start one."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy, deepcopy
from functools import cache
from hashlib import sha256
from pathlib import Path
from threading import Thread
from typing import Any, TypeAlias

from torch import Tensor
from triton.compiler import make_backend
from triton.runtime import OutOfResources, driver
from triton.runtime.cache import get_cache_manager, triton_key

from wavesmith.torch.gpu import libcuda
from wavesmith.torch.gpu.arguments import Descriptor, constant, example, filler, specialisation

# It takes a call's tensors, rows and programs. It uses the current stream of the kernel's device, which is current.
Start: TypeAlias = Callable[[Sequence[Tensor], int, int], None]

# Triton would spend a second assembling PTX that is yet to be revised. These options give ptxas an empty kernel.
_EMPTY = ".version 8.0 .target sm_90a .address_size 64 .entry nothing(){}".replace(" ", "\t")  # a space would split it
_NO_BINARY = f"--input-as-string {_EMPTY} --entry nothing"


class Kernel:
    """Loaded on the current device."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self.metadata = compiled, compiled.metadata
        self._function: int | None = None
        if libcuda.can_start(compiled):
            self._function, self.n_regs, self.n_spills = libcuda.load(
                compiled, properties_of_device()["max_shared_mem"]
            )
        else:
            compiled[1, 1, 1]  # loads it
            self.n_regs, self.n_spills = compiled.n_regs, compiled.n_spills

    def bound(self, arguments: tuple[Any, ...]) -> Start:
        """To the arguments that it was asked for with."""
        if self._function is not None:
            return libcuda.DirectStart(self._compiled, self._function, arguments)
        fill = filler(arguments)
        assert fill
        return lambda tensors, rows, programs: self._compiled[programs, 1, 1](*fill(tensors, rows))


_KERNELS: dict[Hashable, Kernel | tuple[int, int, str]] = {}  # or what it lacks


def kernel_for(
    function: Any, arguments: tuple[Any, ...], revise: Callable[[str], str] | None = None, **options: Any
) -> Kernel:
    """It raises OutOfResources if the chip is too small. Triton's own search for a kernel takes much longer.

    `revise` changes the PTX. Only such a kernel's descriptors may copy several blocks at once.
    """
    pairs = zip(function.params, arguments, strict=True)
    kinds = [constant(each) if parameter.is_constexpr else specialisation(each) for parameter, each in pairs]
    key = (driver.active, driver.active.get_current_device(), function.fn, revise, *kinds, *options.items())
    found = _KERNELS.get(key)
    if found is None:
        look_ahead().join()
        options |= {"ptx_options": _NO_BINARY} if revise else {}
        try:
            compiled = function.warmup(*example(arguments), grid=(1,), **options)
            found = Kernel(_revised(compiled, revise, arguments) if revise else compiled)
        except OutOfResources as refusal:
            # Triton's frames are in a cycle with the error, and would keep their callers' tensors until a collection.
            refusal.with_traceback(None)
            found = refusal.required, refusal.limit, refusal.name
        _KERNELS[key] = found
    if isinstance(found, tuple):
        raise OutOfResources(*found)
    return found


@cache
def look_ahead() -> Thread:
    """Before its first kernel Triton hashes its own library, which can overlap our planning and its C compiler."""
    thread = Thread(target=triton_key, name="wavesmith")
    thread.start()
    return thread


def _revised(compiled: Any, revise: Callable[[str], str], arguments: tuple[Any, ...]) -> Any:
    ptx, target = revise(compiled.asm["ptx"]), compiled.metadata.target
    store, name = get_cache_manager(compiled.hash), f"{sha256(ptx.encode()).hexdigest()}.revised"
    if not (path := store.get_file(name)):
        backend = make_backend(target)
        path = store.put(
            backend.make_cubin(ptx, {}, backend.parse_options({"enable_fp_fusion": True}), target.arch), name
        )
    changed = copy(compiled)
    changed.kernel = Path(path).read_bytes()
    descriptors = [each for each in arguments if isinstance(each, Descriptor)]
    encodings = deepcopy(compiled.metadata.tensordesc_meta)
    for descriptor, encoding in zip(descriptors, encodings, strict=True):
        encoding["block_size"][-2] *= descriptor.blocks
    changed.metadata = compiled.metadata._replace(tensordesc_meta=encodings)
    return changed


def properties_of_device() -> dict[str, int]:
    return _properties(driver.active, driver.active.get_current_device())


@cache
def _properties(active: Any, device: int) -> dict[str, int]:
    """Among them are clock rates, which take a millisecond to read."""
    return dict(active.utils.get_device_properties(device))
