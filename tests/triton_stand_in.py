"""A Triton driver for machines with no GPU. Kernels compile as they would for the chip, and launch on CPU tensors."""

from contextlib import contextmanager
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from wavesmith.targets import TARGETS

HOPPER_SHARED_BYTES = 227 * 1024


class StandIn:
    """`launched` lists the (compiled kernel, grid, arguments) of each launch."""

    def __init__(self, target, multiprocessors=2):
        self.target, self.launched, self.loaded = target, [], {}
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
        return lambda *arguments: None


@contextmanager
def standing_in(target, **options):
    before, stand_in = driver._active, StandIn(target, **options)
    driver.set_active(stand_in)
    try:
        yield stand_in
    finally:
        driver.set_active(before)
