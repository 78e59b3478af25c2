"""The operators that users make and call. Their __call__ is plain enough for torch.compile to trace."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from wavesmith.errors import Error, excerpt, unknown
from wavesmith.formats import find_format
from wavesmith.language.program import Expression, split_names
from wavesmith.targets import SM_90
from wavesmith.torch import library
from wavesmith.torch.call import DTYPES
from wavesmith.torch.definition import SEED, Definition, define, with_matrices

Names: TypeAlias = str | Iterable[str]
Results: TypeAlias = Tensor | tuple[Tensor, ...]

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Operator:
    def __init__(self, definition: Definition, compute: object, rows: Names, cols: Names) -> None:
        self.text, self.inputs, self.scalars = definition.text, definition.inputs, definition.scalars
        self.products, self.stochastic = definition.products, definition.stochastic
        self.rows, self.cols = split_names(rows), split_names(cols)
        for kind, names in (("row", self.rows), ("column", self.cols)):
            for name in names:
                if name not in self.inputs:
                    raise unknown(f"{kind} vector", name, self.inputs)
        if both := [name for name in self.rows if name in self.cols]:
            raise Error(f"{both[0]} is in both rows and cols; leave it out of both to give a whole matrix")
        default = find_format(compute, SM_90).name
        # Results that `out` leaves open are in the compute format, or follow the first tensor's.
        self._plain = replace(definition, out=tuple(name or default for name in definition.out)).serialised
        self._following = definition.serialised
        self._scalar_types = {
            name: DTYPES[find_format(definition.formats.get(name, definition.arithmetic), SM_90)]
            for name in definition.scalars
        }

    def __repr__(self) -> str:
        return f"wavesmith.torch.{'linear' if self.products else 'elementwise'}({self.text!r})"

    def _operands(self, given: Mapping[str, Any], like: Tensor | None) -> list[Tensor]:
        """In the operator's order, each shaped to broadcast. `like` has the result's leading dimensions."""
        names = (*self.inputs, *self.scalars)
        for name in given:
            if name not in names and not (name == SEED and self.stochastic):
                raise unknown("operand", name, names)
        for name in names:
            if name not in given:
                raise Error(f"{name} is missing: {self.text} takes {', '.join(names)}")
            if name in self.inputs and not isinstance(given[name], Tensor):
                raise Error(f"{name} must be a tensor, not {type(given[name]).__name__}; declare a number in `scalars`")
        if like is None:
            like = given[self.inputs[0]]
            for name in self.inputs:
                if given[name].dim() >= like.dim() and name not in self.rows and name not in self.cols:
                    like = given[name]
        operands = [self._shaped(name, given[name], like) for name in self.inputs]
        operands += [_scalar(name, given[name], self._scalar_types[name], like.device) for name in self.scalars]
        return [*operands, _seed(given.get(SEED), like.device)] if self.stochastic else operands

    def _shaped(self, name: str, tensor: Tensor, like: Tensor) -> Tensor:
        if name in self.rows:
            leading = like.shape[:-1]
            if tensor.shape == leading or (tensor.dim() == 1 and tensor.shape[0] == leading.numel()):
                return tensor.reshape(*leading, 1)
            if tensor.shape != (*leading, 1):
                raise Error(
                    f"{name} has one value for each row, so it must be {list(leading)}, not {list(tensor.shape)}"
                )
        elif name in self.cols and (tensor.dim() == 0 or tensor.numel() != tensor.shape[-1]):
            raise Error(f"{name} has one value for each column, so it must be a vector, not {list(tensor.shape)}")
        return tensor


class ElementwiseOperator(Operator):
    def __call__(self, /, *inputs: Tensor, **operands: Any) -> Results:
        return self.apply(inputs, operands, follow=False)

    def apply(self, inputs: tuple[Tensor, ...], operands: Mapping[str, Any], follow: bool) -> Results:
        if len(inputs) > len(self.inputs) or any(name in operands for name in self.inputs[: len(inputs)]):
            raise Error(f"{self.text} takes the inputs {', '.join(self.inputs)} once each, and its scalars by name")
        tensors = self._operands({**dict(zip(self.inputs, inputs, strict=False)), **operands}, None)
        results = library.elementwise(self._following if follow else self._plain, tensors)
        return results[0] if len(results) == 1 else tuple(results)


class LinearOperator(Operator):
    def __call__(self, a: Tensor, w: Tensor, /, **operands: Any) -> Results:
        return self.apply(a, w, operands, follow=False)

    def apply(self, a: Tensor, w: Tensor, operands: Mapping[str, Any], follow: bool) -> Results:
        if not (isinstance(a, Tensor) and isinstance(w, Tensor)):
            raise Error(f"a and w must be tensors, not {type(a).__name__} and {type(w).__name__}")
        kind = a.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and a.dtype in _AUTOCAST_TYPES:
            dtype, follow = torch.get_autocast_dtype(kind), True
            a, w = a.to(dtype), w.to(dtype) if w.dtype in _AUTOCAST_TYPES else w
        results = library.linear(self._following if follow else self._plain, [a, w, *self._operands(operands, a)])
        return results[0] if len(results) == 1 else tuple(results)


def _scalar(name: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise Error(f"the scalar {name} must hold one value, not {list(value.shape)}; or leave it out of `scalars`")
        value = value.to(dtype) if value.dtype is torch.int64 else value  # what torch.tensor(2) gives
        return value.reshape(()) if value.dim() else value
    if torch.compiler.is_compiling():  # as a product, the number stays an input of the graph instead of a constant
        return (torch.ones((), dtype=torch.float64, device=device) * value).to(dtype)
    try:
        number = torch.scalar_tensor(value, dtype=dtype, device="cpu")
        if dtype.is_floating_point or number.item() == value:
            return number
    except (TypeError, RuntimeError, OverflowError):
        pass
    raise Error(f"the scalar {name} must be a number that {dtype} holds, or a tensor; got {excerpt(value)}")


def _seed(value: Any, device: torch.device) -> Tensor:
    if value is None:
        return torch.randint(-(2**31), 2**31, (), dtype=torch.int32, device=device)
    if isinstance(value, int):
        return torch.full((), (value + 2**31) % 2**32 - 2**31, dtype=torch.int32, device=device)
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_floating_point():
        raise Error(f"a seed is a whole number, or a tensor that holds one; got {excerpt(value)}")
    return value.reshape(()).to(torch.int32)


def elementwise(
    expression: Expression,
    *,
    out: object = None,
    scalars: Names = (),
    rows: Names = (),
    cols: Names = (),
    formats: Mapping[str, object] | None = None,
    compute: object = "f32",
    precision: object = "standard",
    rounding: str = "nearest",
    saturate: str = "both",
    quantize: str | None = None,
    amax: bool = False,
) -> ElementwiseOperator:
    """An operator for `expression`, called with its inputs and scalars by name.

    It returns one tensor, or a tuple: the results, then the scales of `quantize`, then `amax`.
    """
    meaning = {"formats": formats, "precision": precision, "rounding": rounding, "saturate": saturate}
    definition = define(expression, False, out, scalars, compute, quantize, amax, meaning)
    return ElementwiseOperator(definition, compute, rows, cols)


def linear(
    expression: Expression,
    *,
    out: object = None,
    scalars: Names = (),
    rows: Names = (),
    cols: Names = (),
    formats: Mapping[str, object] | None = None,
    compute: object = "f32",
    precision: object = "standard",
    rounding: str = "nearest",
    saturate: str = "both",
    quantize: str | None = None,
    amax: bool = False,
    gate_layout: str = "halves",
    dtype: object = None,
) -> LinearOperator:
    """An operator for `expression` of x = a @ w.T, called as `op(a, w, name=...)`. It returns what `elementwise` does.

    An expression of `gate` and `up` instead of `x` is gated: half of w's rows give each.
    """
    meaning = {"formats": formats, "precision": precision, "rounding": rounding, "saturate": saturate}
    definition = define(expression, True, out, scalars, compute, quantize, amax, meaning)
    return LinearOperator(with_matrices(definition, gate_layout, dtype), compute, rows, cols)
