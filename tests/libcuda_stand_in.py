"""Triton's real CUDA launcher over a driver that only records what it is given."""

import ctypes
import re
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import local
from typing import NamedTuple

import pytest
import torch
from triton import knobs
from triton.backends.nvidia import driver as nvidia
from triton_stand_in import StandIn

needs_no_driver = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
_FOLDER = TemporaryDirectory()


class Launched(NamedTuple):
    config: tuple[int, ...]  # as the C file lists it
    parameters: tuple[bytes, ...]  # each as long as the kernel's binary declares it


@cache
def library():
    """Once it is loaded, everything in this process that asks for libcuda.so.1 gets it."""
    folder, header = Path(_FOLDER.name), Path(nvidia.include_dirs[0], "cuda.h").read_text()
    names = set(re.findall(r"\bcu[A-Z]\w+", header))
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    sources = [Path(__file__).with_suffix(".c"), folder / "rest.c"]
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["cc", *sources, *options, "-o", folder / "libcuda.so.1"], check=True)
    knobs.nvidia.libcuda_path = str(folder)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


class Recording(StandIn):
    """Each thread has its own `stream` and list of `launched`. A launch returns `status`."""

    launcher_cls = nvidia.CudaLauncher

    def __init__(self, target, **options):
        super().__init__(target, **options)
        self.status, self.own, self._callback = 0, local(), _CALLBACK(self._record)
        ctypes.c_void_p.in_dll(library(), "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        vars(self.utils).update(vars(_utils()) | vars(self.utils), unload_module=lambda module: None)

    @property
    def launched(self):
        return vars(self.own).setdefault("launched", [])

    @property
    def encodings(self):
        return ctypes.c_longlong.in_dll(library(), "encodings").value

    def get_current_device(self):
        return 1000  # Triton keeps its kernels by device, each with its launcher

    def get_current_stream(self, device):
        return getattr(self.own, "stream", 0)

    def load_binary(self, name, binary, shared, device):
        self.loaded.append(binary)
        _SIZES.append(_parameter_sizes(binary))
        return 1, len(_SIZES) - 1, 0, 0, 1024

    def _record(self, function, config, parameters):
        sizes = _SIZES[function or 0]
        places = (ctypes.c_void_p * len(sizes)).from_address(parameters)
        said = tuple((ctypes.c_longlong * 16).from_address(config))
        self.launched.append(Launched(said, tuple(map(ctypes.string_at, places, sizes))))
        return self.status


_SIZES = []  # by function


@cache
def _utils():
    return nvidia.CudaUtils()


def _parameter_sizes(cubin):
    """From the binary's own table, where each parameter has a record of 12 bytes: index, ordinal, offset, size."""
    records = re.findall(rb"\x04\x17\x0c\x00\x00{4}(..)..(....)", cubin, re.DOTALL)
    sizes = {int.from_bytes(ordinal, "little"): int.from_bytes(rest, "little") >> 18 for ordinal, rest in records}
    return [sizes[ordinal] for ordinal in range(len(sizes))]
