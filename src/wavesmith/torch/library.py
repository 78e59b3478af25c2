"""The two torch.library operators. Each takes a definition as text, and its tensors in the order of `Call`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wavesmith.torch import cpu, gradients
from wavesmith.torch.call import Call
from wavesmith.torch.definition import load


def _allocate(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    call = Call(load(definition), tensors)
    return [torch.empty(shape, dtype=dtype, device=call.device) for shape, dtype in call.results]


def _run_on_cpu(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return cpu.run(Call(load(definition), tensors))


def _run_on_gpu(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    from wavesmith.torch import gpu  # the CPU path needs no Triton

    return gpu.run(definition, tensors)


for _name in ("wavesmith::elementwise", "wavesmith::linear"):
    torch.library.define(_name, "(str definition, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(_name, "default", _run_on_cpu)
    torch.library.impl(_name, "cuda", _run_on_gpu)
    torch.library.register_fake(_name, _allocate)
    torch.library.register_autograd(_name, gradients.backward, setup_context=gradients.remember)

elementwise = torch.ops.wavesmith.elementwise.default
linear = torch.ops.wavesmith.linear.default
