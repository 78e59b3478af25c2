"""From a call straight to its plan, past PyTorch's dispatcher, where nothing could tell the difference."""

# ruff: noqa: SLF001 (PyTorch has no public names for these)

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled
from torch._C._functorch import peek_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from wavesmith.errors import Error

Route: TypeAlias = Callable[[Sequence[Any]], list[Tensor] | None]

_MOST_ROUTES = 4096
_PAIRS = tuple, list
_ROUTES: dict[object, Route] = {}
_is_on_gpu = attrgetter("is_cuda")


class Operator(Protocol):
    inputs: tuple[str, ...]
    scalars: tuple[str, ...]
    products: tuple[str, ...]
    scaled: tuple[str, ...]
    grouped: bool
    stochastic: bool

    def prepare(self, leading: Any, operands: Mapping[str, Any], follow: bool) -> tuple[str, list[Tensor]]: ...

    def number(self, name: str, value: Any, device: torch.device) -> Tensor: ...


@cache
def gpu() -> ModuleType:
    """The CPU path needs no Triton."""
    if not find_spec("triton"):
        raise Error("wavesmith needs Triton on a GPU; install the one that this PyTorch names, or use the CPU")
    return import_module("wavesmith.torch.gpu.plans")


def from_graph(definition: str, tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """The results of torch.ops.wavesmith's call, or None if the dispatcher must make them."""
    if is_compiling() or (layouts := _layouts(tensors)) is None:
        return None
    route = _ROUTES.get(key := (definition, *layouts))
    if route is None:
        if not all(isinstance(each, Tensor) for each in tensors):
            return None
        route = _keep(key, *gpu().planned(definition, tensors))
    return route(tensors)


def from_user(
    operator: Operator, leading: tuple[Any, ...], operands: Mapping[str, Any], follow: bool
) -> list[Tensor] | None:
    """The same for an operator's own call. Arguments that are laid out as earlier ones were are not checked again."""
    if is_compiling() or _is_any_autocast_enabled():
        return None
    nesting: list[int | None] = []
    has_pairs = operator.products and (operator.scaled or type(leading[1]) in _PAIRS)
    given = (*(_opened(leading, nesting) if has_pairs else leading), *operands.values())
    if (layouts := _layouts(given)) is None:
        return None
    route = _ROUTES.get(key := (operator, follow, *nesting, *operands, *layouts))
    if route is None:
        route = _keep(key, *_route(operator, leading, operands, follow, given) or (_no_shortcut, True))
    return route(given)


def _opened(items: Sequence[Any], nesting: list[int | None]) -> list[Any]:
    """What the pairs hold, in order. `nesting` gains each one's length, and None for each thing that is not one."""
    opened = []
    for each in items:
        if type(each) in _PAIRS:
            nesting.append(len(each))
            opened += _opened(each, nesting)
        else:
            nesting.append(None)
            opened.append(each)
    return opened


def _layouts(given: Sequence[Any]) -> list[object] | None:
    """None unless these are plain tensors and numbers, on a GPU, and nothing watches or differentiates them."""
    if (
        _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _profiler_enabled()
        or _is_tracing()
        or peek_interpreter_stack() is not None
        or forward_ad._current_level >= 0
    ):
        return None
    layouts: list[object] = []
    records, is_on_gpu = torch.is_grad_enabled(), False
    for each in given:
        kind = type(each)
        if kind is Tensor or kind is nn.Parameter:
            is_on_gpu = is_on_gpu or _is_on_gpu(each)
            if (records and each.requires_grad) or each.is_neg():
                return None
            try:
                address = each.data_ptr()
                layouts.append((each.shape, each.stride(), each.dtype, each.device, address % 16))
            except RuntimeError:  # it is sparse, nested or batched
                return None
            if not address:  # it is empty, or stands for other data
                return None
        elif kind is float or kind is int:
            layouts.append(kind)
        else:
            return None
    return layouts if is_on_gpu else None


def _no_shortcut(given: Sequence[Any]) -> None:
    return None


def _keep(key: object, route: Route, lasts: bool) -> Route:
    if len(_ROUTES) >= _MOST_ROUTES:
        _ROUTES.clear()
    if lasts:
        _ROUTES[key] = route
    return route


def _factors(operator: Operator, count: int, has_ends: bool) -> list[int | str]:
    """In the order of `Factors`: their places among `count` leading tensors, or their names."""
    matrices = range(count - has_ends)
    ordered = [*matrices[::2], *matrices[1::2]] if operator.scaled else matrices
    return [*ordered, *[count - 1 if has_ends else "ends"] * operator.grouped]


def _route(
    operator: Operator, leading: tuple[Any, ...], operands: Mapping[str, Any], follow: bool, given: Sequence[Any]
) -> tuple[Route, bool] | None:
    """A plan that reads only addresses can take each tensor in place of a view of it."""
    count = len(given) - len(operands)
    factors = _factors(operator, count, len(leading) > 2) if operator.products else []
    wanted = [*factors, *operator.inputs, *operator.scalars]
    names = [*(range(count) if operator.products else wanted[:count]), *operands]
    if operator.stochastic or len(names) != len(wanted) or set(names) != set(wanted):
        return None
    definition, tensors = operator.prepare(leading, operands, follow)
    order = [names.index(name) for name in wanted]
    numbers = [(place, str(wanted[place])) for place, n in enumerate(order) if not isinstance(given[n], Tensor)]
    pairs = [(given[n], each) for n, each in zip(order, tensors, strict=True) if isinstance(given[n], Tensor)]
    if any(own.data_ptr() != view.data_ptr() for own, view in pairs):
        return None
    plan, lasts = gpu().planned(definition, tensors)
    if not isinstance(plan, gpu().Pieces):
        return None
    if not numbers and order == sorted(order):
        return plan, lasts

    def route(given: Sequence[Any]) -> list[Tensor]:
        tensors = [given[n] for n in order]
        for place, name in numbers:
            tensors[place] = operator.number(name, tensors[place], plan.device)
        return plan(tensors)

    return route, lasts
