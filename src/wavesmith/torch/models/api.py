"""`optimize` and `explain`. PyTorch's compiler takes seconds to import, so that waits for their first use."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import count
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from wavesmith.errors import Error
from wavesmith.torch.models.report import Explanation, Note
from wavesmith.torch.shortcut import gpu

Model = TypeVar("Model", bound=Callable[..., Any])

_NAME = "wavesmith"
_NUMBERS = count(1)


def optimize(model: Model, **options: Any) -> Model:
    """Compiles a module in place and returns it, or returns a compiled function. The options are torch.compile's."""
    if "backend" in options:
        raise Error("optimize is itself a backend of torch.compile; leave `backend` out")
    if torch.cuda.is_initialized() and find_spec("triton"):  # a model on the CPU needs none
        gpu().look_ahead()
    _backend()  # torch.compile too imports Inductor now, and not in the first call
    compiled = torch.compile(_caller(model), backend=backend, **options)
    if not isinstance(model, nn.Module):
        return wraps(model)(lambda *args, **named: compiled(*args, **named))  # type: ignore[return-value]
    model._compiled_call_impl = compiled  # noqa: SLF001 (as nn.Module.compile does)
    return model


def explain(model: Callable[..., Any], /, *args: Any, **named: Any) -> Explanation:
    """Calls the model once, and lists what `optimize` fuses in that call and its backward pass, and what it leaves."""
    graphs: list[list[Note]] = []
    token = _backend().EXPLAINED.set(graphs)
    try:
        torch.compile(_caller(model), backend=_backend().interpret_graph)(*args, **named)
    finally:
        _backend().EXPLAINED.reset(token)
    notes = [note for each in graphs for note in each]
    return Explanation(tuple(n for n in notes if not n.reason), tuple(n for n in notes if n.reason), len(graphs))


def backend(module: Any, inputs: Any, **options: Any) -> Callable[..., Any]:
    """What torch.compile(backend="wavesmith") calls."""
    return _backend().compile_graph(module, inputs, **options)


def register() -> None:
    """An installed wavesmith is found through its entry point, at no cost. A bare checkout has to say its name."""
    if not entry_points(group="torch_dynamo_backends", name=_NAME):
        import_module("torch._dynamo").register_backend(backend, _NAME)


def _backend() -> ModuleType:
    return import_module("wavesmith.torch.models.backend")


def _caller(model: Any) -> Callable[..., Any]:
    """PyTorch traces none of its own modules from the top, and limits the compilations of each code object. So every
    model is called from a function with code of its own."""
    if not callable(model):
        raise Error(f"a model is an nn.Module or a function, not {type(model).__name__}")

    def call_module(*args: Any, **named: Any) -> Any:
        return model._call_impl(*args, **named)  # noqa: SLF001

    def call_function(*args: Any, **named: Any) -> Any:
        return model(*args, **named)

    call = call_module if isinstance(model, nn.Module) else call_function
    call.__code__ = call.__code__.replace(co_name=f"model_{next(_NUMBERS)}")
    return call
