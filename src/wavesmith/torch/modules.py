"""The operators as nn.Modules. Unless `out` says otherwise, a module's result has the type of its input."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wavesmith.errors import Error, checked_flag, excerpt, unknown
from wavesmith.language.program import Expression
from wavesmith.torch.operators import ElementwiseOperator, LinearOperator, Operator, Results, elementwise, linear


class _Fused(nn.Module):
    """Holds some of an operator's operands as parameters. The others are given to `forward`."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self._operator = operator
        self._held: list[str] = []

    def _hold(self, name: str, value: Tensor) -> None:
        names = (*self._operator.inputs, *self._operator.scalars)
        if name not in names:
            raise unknown("parameter", name, names)
        if hasattr(self, name):
            raise Error(f"{name} is already an attribute of the module; give the operand another name")
        self.register_parameter(name, value if isinstance(value, nn.Parameter) else nn.Parameter(value))
        self._held.append(name)

    def _with_held(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in self._held}, **operands}


def _tensor(name: str, value: Any, shape: tuple[int, ...] = (), **placement: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float):
        raise Error(f"the parameter {name} starts as a number or a tensor, not {excerpt(value)}")
    return torch.full(shape, float(value), **placement)


def _check_options(options: Mapping[str, Any], *takers: Callable[..., Any]) -> None:
    parameters = [each for taker in takers for each in inspect.signature(taker).parameters.values()]
    known = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    for name in options:
        if name not in known:
            raise unknown("option", name, known)


def _check_bias(wanted: bool, learns: bool, operator: Operator) -> None:
    if learns and not wanted:
        raise Error(f"bias=False, but {operator.text} names bias, which creates that parameter; drop one of the two")
    if wanted and not learns:
        is_named = "bias" in (*operator.inputs, *operator.scalars)
        way_out = "give its first value in `parameters`" if is_named else "name it there, as in 'silu(x + bias)'"
        raise Error(f"bias=True, but {operator.text} has no bias for each column; {way_out}")


def _linear_of(expression: Expression, experts: object, options: Mapping[str, Any]) -> LinearOperator:
    if experts is not None and (not isinstance(experts, int) or isinstance(experts, bool) or experts < 1):
        raise Error(f"experts is how many there are, such as 8; got {excerpt(experts)}")
    options = {"grouped": experts is not None, **options}
    operator = linear(expression, **options)
    if operator.scaled:
        raise Error("wt.Linear learns its weight, and codes cannot be learnt; for `scaled`, call wt.linear")
    if operator.grouped != (experts is not None):
        raise Error("wt.Linear holds a weight for each expert; in place of `grouped`, give their number: experts=8")
    if operator.grouped and "bias" in operator.inputs and "bias" not in (*operator.rows, *operator.cols):
        return linear(expression, **{**options, "cols": (*operator.cols, "bias")})
    return operator


class Elementwise(_Fused):
    """`wavesmith.torch.elementwise` as a module. `parameters` gives the first values of operands that it learns."""

    _operator: ElementwiseOperator

    def __init__(self, expression: Expression, *, parameters: Mapping[str, Any] | None = None, **options: Any) -> None:
        _check_options(options, elementwise, Elementwise)
        super().__init__(elementwise(expression, **options))
        for name, value in (parameters or {}).items():
            self._hold(name, _tensor(name, value))

    def forward(self, /, *inputs: Tensor, **operands: Any) -> Results:
        free = [name for name in self._operator.inputs if name not in self._held and name not in operands]
        if len(inputs) > len(free):
            raise Error(f"{self._operator.text} takes {len(free)} more input(s), not {len(inputs)}")
        return self._operator.apply((), self._with_held({**dict(zip(free, inputs, strict=False)), **operands}), True)

    def extra_repr(self) -> str:
        return repr(self._operator.text)


class Linear(_Fused):
    """nn.Linear with a fused expression. It learns `weight`, `bias` if the expression names it, and `parameters`.

    Both start as nn.Linear's do, whose state it loads. A gated weight has 2 * out_features rows. In `parameters`, a
    number fills a column vector, or is the value of a scalar. `bias`, if given, must agree with the expression.
    With `experts`, each has its own weight, bias and `cols`, and `forward` takes their ends after its input.
    """

    _operator: LinearOperator

    def __init__(
        self,
        in_features: int,
        out_features: int,
        expression: Expression,
        *,
        bias: bool | None = None,
        experts: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        _check_options(options, linear, Linear)
        operator = _linear_of(expression, experts, options)
        super().__init__(operator)
        self.in_features, self.out_features = in_features, out_features
        placement = {"device": device, "dtype": dtype}
        bound = in_features**-0.5 if in_features else 0
        rows = len(operator.products) * out_features
        leading = () if experts is None else (experts,)
        shape = (in_features, rows) if operator.transposed[1] else (rows, in_features)
        self.weight = nn.Parameter(torch.empty(*leading, *shape, **placement).uniform_(-bound, bound))
        parameters = dict(parameters or {})
        if "bias" in operator.inputs and "bias" not in (*operator.rows, *parameters):
            parameters["bias"] = torch.empty(*leading, out_features, **placement).uniform_(-bound, bound)
        if bias is not None:
            _check_bias(checked_flag("bias", bias), "bias" in parameters, operator)
        for name, value in parameters.items():
            own = () if name in operator.scalars else (*leading * (name in operator.cols), out_features)
            self._hold(name, _tensor(name, value, own, **placement))

    def forward(self, a: Tensor, ends: Tensor | None = None, /, **operands: Any) -> Results:
        return self._operator.apply(a, self.weight, self._with_held(operands), True, ends)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self._operator.text!r}"
