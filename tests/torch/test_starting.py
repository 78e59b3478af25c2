"""A kernel that is started directly gives NVIDIA's driver the bytes that Triton's own launcher gives it."""

from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from libcuda_stand_in import Recording, needs_no_driver
from triton import knobs
from triton_stand_in import operators_on

import wavesmith.torch as wt
from wavesmith.targets import SM_90
from wavesmith.torch.gpu import libcuda
from wavesmith.torch.gpu.arguments import Descriptor, Number, Pointer, Rows
from wavesmith.torch.gpu.compiled import Kernel, kernel_for

pytestmark = needs_no_driver


@triton.jit
def probe(nested, matrix, scale, width: tl.constexpr):
    out, sizes, count, half = nested
    rows, one, wide, _ = sizes
    places = out + tl.arange(0, width)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(places, matrix.load([rows, one]) * scale + wide + count + half)


def probed(tensors, rows=48):
    out, matrix = (Pointer.to(place, tensors[place], torch.float32) for place in range(2))
    nested = out, (Rows(rows), 1, -(2**40), None), Number(3, torch.int32), 0.5
    return nested, Descriptor(matrix, [Rows(rows), 32], [32, 1], [16, 32], offset=128), Number(2, torch.float32), 16


def tensors_of_probe(number=0):
    return [torch.empty(16), torch.empty(49, 32), torch.tensor(number + 0.1), torch.tensor(-number, dtype=torch.int32)]


def by_triton(kernel, arguments):
    with patch.object(libcuda, "can_start", lambda compiled: False):
        return Kernel(kernel._compiled).bound(arguments)


@pytest.fixture
def gpu():
    with operators_on(SM_90, kind=Recording, multiprocessors=132) as recording:
        yield recording


@pytest.mark.parametrize(
    "options", [{}, {"launch_pdl": True, "launch_cooperative_grid": True, "num_ctas": 2, "num_warps": 8}], ids=str
)
def test_every_kind_of_argument_arrives_as_through_triton(gpu, options):
    calls = [tensors_of_probe(number) for number in range(3)]
    arguments = probed(calls[0])
    kernel = kernel_for(probe, arguments, **options)
    ours, theirs = kernel.bound(arguments), by_triton(kernel, arguments)
    assert isinstance(ours, libcuda.DirectStart)
    for number, tensors in enumerate(calls * 2):
        gpu.own.stream = number << 40
        ours(tensors, 40 + number % 3, 5 + number % 2), theirs(tensors, 40 + number % 3, 5 + number % 2)
    assert gpu.launched[::2] == gpu.launched[1::2] and len(set(gpu.launched)) == 6
    assert [len(each) for each in gpu.launched[0].parameters] == [8, 4, 8, 4, 4, 128, 4, 4, 8, 8, 4, 8, 8]


def test_an_operators_kernels_arrive_as_through_triton(gpu, monkeypatch):
    def both(kernel, arguments):
        with patch.object(Kernel, "bound", bound):
            ours, theirs = kernel.bound(arguments), by_triton(kernel, arguments)
        assert isinstance(ours, libcuda.DirectStart)
        return lambda *given: (ours(*given), theirs(*given))

    bound, op = Kernel.bound, wt.linear("gelu(x + bias)", out="fp8", cols="bias", precision=2e-3)
    monkeypatch.setattr(Kernel, "bound", both)
    for _ in range(2):
        op(*torch.empty(2, 2048, 1024, dtype=torch.bfloat16), bias=torch.empty(2048))
    assert gpu.launched and gpu.launched[::2] == gpu.launched[1::2]


def test_a_descriptor_is_encoded_once_for_each_address(gpu, monkeypatch):
    monkeypatch.setattr(libcuda, "_MOST_MAPS", 3)
    calls = [tensors_of_probe() for _ in range(4)]
    start, before = kernel_for(probe, probed(calls[0])).bound(probed(calls[0])), gpu.encodings
    for tensors in calls[:3] * 2:
        start(tensors, 48, 1)
    assert gpu.encodings - before == 3
    start(calls[3], 48, 1), start(calls[0], 48, 1)
    assert gpu.encodings - before == 5 and gpu.launched[-1] == gpu.launched[0]


def test_a_refused_launch_is_an_error(gpu):
    tensors, gpu.status = tensors_of_probe(), 700
    with pytest.raises(RuntimeError, match=r"CUDA error 700 .* refused by the stand-in"):
        kernel_for(probe, probed(tensors)).bound(probed(tensors))(tensors, 48, 1)


def test_a_tool_that_watches_launches_sees_them(gpu, monkeypatch):
    tensors, seen = tensors_of_probe(), []
    monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [lambda launch: seen.append(launch.get()["name"])])
    kernel_for(probe, probed(tensors)).bound(probed(tensors))(tensors, 48, 1)
    assert seen == ["probe"]


def test_a_kernel_serves_every_size_but_not_every_address(gpu):
    tensors = tensors_of_probe()
    (kernel,) = {kernel_for(probe, probed(tensors, rows)) for rows in (1, 16, 17)}
    assert kernel_for(probe, probed([torch.empty(17)[1:], *tensors[1:]])) is not kernel
