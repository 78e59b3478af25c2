"""A Triton driver for machines with no GPU. Kernels compile as they would for the chip, and launch on CPU tensors."""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from wavesmith.judge.checker import check_listing
from wavesmith.judge.emulator.launch import launch
from wavesmith.judge.listing import assemble
from wavesmith.targets import TARGETS

HOPPER_SHARED_BYTES = 227 * 1024


class StandIn:
    """AMD kernels pass through the checker and run in the emulator. NVIDIA's only compile. `loaded` lists them."""

    def __init__(self, target, multiprocessors=2):
        self.target, self.loaded = target, []
        shared = target.lds_bytes if target.is_amd else HOPPER_SHARED_BYTES
        properties = {"max_shared_mem": shared, "multiprocessor_count": multiprocessors}
        self.utils = SimpleNamespace(get_device_properties=lambda device: properties, load_binary=self.load_binary)

    def get_current_target(self):
        if self.target.is_amd:
            return GPUTarget("hip", self.target.name, self.target.wave)
        return GPUTarget("cuda", int(self.target.name.removeprefix("sm_")), 32)

    def get_current_device(self):
        return list(TARGETS).index(self.target.name)  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def load_binary(self, name, binary, shared, device):
        return name, name, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        files = get_cache_manager(metadata.hash).get_group(f"{metadata.name[:150]}.json")
        text = next(Path(path) for name, path in files.items() if name.endswith((".amdgcn", ".ptx"))).read_text()
        self.loaded.append(text)
        if not self.target.is_amd:
            return lambda *arguments: None
        listing = assemble(text, self.target)
        findings = check_listing(listing)
        assert not findings, "\n".join(map(str, findings))

        def start(x, y, z, *arguments):
            given = flattened(tuple(source.signature.values()), arguments[-len(source.signature) :])
            named = {f"argument {n}": value for n, value in enumerate([*given, None, None])}  # Triton's two scratches
            threads = metadata.num_warps * self.target.wave
            races = launch(listing, named, (x, y, z), threads, lds=metadata.shared)
            assert not races, races[0].message

        return start


def flattened(kind, value):
    if isinstance(kind, tuple):
        return [each for pair in zip(kind, value, strict=True) for each in flattened(*pair)]
    if kind.startswith("*"):
        return [memory_of(value)]
    return [] if kind == "constexpr" else [{"i32": np.int32, "i64": np.int64, "fp32": np.float32}[kind](value)]


def memory_of(tensor):
    """The bytes from its first element to its last, so that the emulator sees any access outside them."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return np.frombuffer((ctypes.c_uint8 * length).from_address(tensor.data_ptr()), np.uint8) if length else None


@contextmanager
def standing_in(target, kind=StandIn, **options):
    before, stand_in = driver._active, kind(target, **options)
    driver.set_active(stand_in)
    try:
        yield stand_in
    finally:
        driver.set_active(before)


@contextmanager
def operators_on(target, **options):
    """CPU tensors take the path of a GPU that is `target`. Nothing is timed, and kernels get tensors for pointers."""
    from wavesmith.torch import call, cpu, shortcut
    from wavesmith.torch.gpu import arguments, plans

    with (
        standing_in(target, **options) as stand_in,
        patch.object(call, "target_of", lambda device: target),
        patch.object(cpu, "run", lambda call: plans.run(call.definition.serialised, call.tensors)),
        patch.object(arguments, "Tensor", SimpleNamespace(data_ptr=lambda tensor: tensor)),
        patch.object(plans, "_PLANS", {}),
        patch.object(plans, "_FAMILIES", {}),
        patch.object(shortcut, "_ROUTES", {}),
        patch.object(shortcut, "_is_on_gpu", lambda tensor: True),
        patch("torch.cuda.is_current_stream_capturing", lambda: True),
        patch("torch.cuda.get_device_name", lambda device: target.name),
    ):
        yield stand_in
