"""The two torch.library operators. Each takes a definition as text, and its tensors in the order of `Call`."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from wavesmith.torch import cpu, shortcut
from wavesmith.torch.autograd import dispatched, recorded
from wavesmith.torch.call import Call
from wavesmith.torch.definition import load


def _allocate(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return Call(load(definition), tensors).allocate()


def _run_on_cpu(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return cpu.run(Call(load(definition), tensors))


def _run_on_gpu(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return shortcut.gpu().run(definition, tensors)


def _with_shortcut(operator: Any) -> None:
    """Every graph calls this object, also one from Inductor's cache or from a file. It calls `_op` in turn."""
    dispatch = operator._op  # noqa: SLF001

    @wraps(dispatch)
    def call(*given: Any, **named: Any) -> list[Tensor]:
        is_usual = len(given) == 2 and not named and isinstance(given[1], (list, tuple))
        return (is_usual and shortcut.from_graph(*given)) or dispatch(*given, **named)

    operator._op = call  # noqa: SLF001


def _register(name: str) -> Callable[[str, list[Tensor]], list[Tensor]]:
    qualified = f"wavesmith::{name}"
    torch.library.define(qualified, "(str definition, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    operator = getattr(torch.ops.wavesmith, name).default
    _with_shortcut(operator)
    torch.library.impl(qualified, "default", _run_on_cpu)
    torch.library.impl(qualified, "cuda", _run_on_gpu)
    torch.library.impl(qualified, "Autograd", partial(dispatched, operator))
    torch.library.register_fake(qualified, _allocate)

    def call(definition: str, tensors: list[Tensor]) -> list[Tensor]:
        """A compiler must see the operator whole. Without one, the dispatcher's first pass is saved."""
        return (
            operator(definition, tensors) if torch.compiler.is_compiling() else recorded(operator, definition, tensors)
        )

    return call


elementwise, linear = _register("elementwise"), _register("linear")
