"""The two torch.library operators. Each takes a definition as text, and its tensors in the order of `Call`."""

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from typing import Any, TypeAlias

import torch
from torch import Tensor

from wavesmith.torch import cpu, shortcut
from wavesmith.torch.autograd import dispatched, recorded
from wavesmith.torch.call import Call
from wavesmith.torch.definition import load

Operator: TypeAlias = Callable[[str, list[Tensor]], list[Tensor]]


def _allocate(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return Call(load(definition), tensors).allocate()


def _run_on_cpu(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return cpu.run(Call(load(definition), tensors))


def _run_on_gpu(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return shortcut.gpu().run(definition, tensors)


def _by_shards(function: Operator) -> Operator:
    """PyTorch takes a second to import DTensor, so it is looked for only where a program has done that."""

    def call(definition: str, tensors: list[Tensor]) -> list[Tensor]:
        kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        if not any(isinstance(each, kind) for each in tensors):
            return function(definition, tensors)
        return import_module("wavesmith.torch.sharding").run(_either, definition, tensors)

    return call


def _either(definition: str, tensors: list[Tensor]) -> list[Tensor]:
    return (linear if load(definition).products else elementwise)(definition, tensors)


def _intercept(operator: Any) -> None:
    """Every graph calls this object, also one from Inductor's cache or from a file. It calls `_op` in turn."""
    dispatch = operator._op  # noqa: SLF001
    long_way = _by_shards(dispatch)  # in inference mode, no kernel of ours would see a DTensor

    @wraps(dispatch)
    def call(*given: Any, **named: Any) -> list[Tensor]:
        if len(given) == 2 and not named and isinstance(given[1], (list, tuple)):
            return shortcut.from_graph(*given) or long_way(*given)
        return dispatch(*given, **named)

    operator._op = call  # noqa: SLF001


def _register(name: str) -> Operator:
    qualified = f"wavesmith::{name}"
    torch.library.define(qualified, "(str definition, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    operator = getattr(torch.ops.wavesmith, name).default
    _intercept(operator)  # first, since it changes the operator's hash
    torch.library.impl(qualified, "default", _run_on_cpu)
    torch.library.impl(qualified, "cuda", _run_on_gpu)
    torch.library.impl(qualified, "Autograd", _by_shards(partial(dispatched, operator)))
    torch.library.register_fake(qualified, _allocate)
    eagerly = _by_shards(partial(recorded, operator))

    def call(definition: str, tensors: list[Tensor]) -> list[Tensor]:
        """A compiler must see the operator whole. Without one, the dispatcher's first pass is saved."""
        return operator(definition, tensors) if torch.compiler.is_compiling() else eagerly(definition, tensors)

    return call


elementwise, linear = _register("elementwise"), _register("linear")
