"""The operators that users make and call. Their __call__ is plain enough for torch.compile to trace."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from wavesmith.arrays import as_scalar, check_names, checked_seed, warn_of_idle_seed
from wavesmith.errors import Error, excerpt
from wavesmith.formats import find_format
from wavesmith.language.operation import SEED, Operation
from wavesmith.language.product import check_starts_anywhere
from wavesmith.language.program import Expression
from wavesmith.language.reading import Names, read_operation
from wavesmith.language.shapes import Shape, arrange
from wavesmith.language.split import split
from wavesmith.language.tensors import Variables, check_variables
from wavesmith.targets import SM_90
from wavesmith.torch import library, shortcut
from wavesmith.torch.call import DTYPES, FORMAT_OF, are_known, declared_format, target_of
from wavesmith.torch.definition import define, load
from wavesmith.torch.multiplicands import Matrix, Weights, product_of, read_factors

Words: TypeAlias = tuple[str, ...]
Results: TypeAlias = Tensor | tuple[Tensor, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Operator:
    """Its attributes, and the names of its classes, are stored in pickles."""

    tables: Words = ()
    variables: Variables = ()
    scaled: Words = ()  # the kinds of a's scales and of w's
    transposed: tuple[bool, bool] = (False, False)
    grouped: bool = False

    def __init__(self, expression: Expression, **said: Any) -> None:
        operation = read_operation(expression, SM_90, **said)
        definition = define(operation, said["out"], said["formats"], said.get("dtype"))
        self.text, self.inputs, self.scalars = definition.text, definition.inputs, definition.scalars
        self.products, self.stochastic = definition.products, definition.stochastic
        self.rows, self.cols, self.tables = operation.rows, operation.cols, operation.tables
        self.variables = operation.variables
        if product := operation.product:
            self.scaled = tuple(each.scaling.name for each in product.factors if each.scaling)
            self.transposed, self.grouped = (product.a.transposed, product.w.transposed), operation.grouped
        if operation.grouped:
            _check_grouped(operation)
        default = find_format(said["compute"], SM_90).name
        # Results that `out` leaves open are in the compute format, or follow the first tensor's.
        self._plain = replace(definition, out=tuple(name or default for name in definition.out)).serialised
        self._following = definition.serialised

    def __repr__(self) -> str:
        return f"wavesmith.torch.{'linear' if self.products else 'elementwise'}({self.text!r})"

    def number(self, name: str, value: Any, device: torch.device) -> Tensor:
        return _scalar(name, value, _type_of(self._plain, name, device), device)

    def _operands(self, given: Mapping[str, Any], *matrices: Tensor, apart: bool = False) -> list[Tensor]:
        """In the order of `Call`, each operand shaped to broadcast. `matrices` are the factors."""
        names = (*self.inputs, *self.scalars)
        check_names([name for name in given if name != SEED or SEED in names], names)
        for name in self.inputs:
            if not isinstance(given[name], (Tensor, Real)):
                raise Error(f"{name} must be a tensor or a number, not {type(given[name]).__name__}")
        operands = [given[name] for name in self.inputs]
        tensors = [*matrices, *(each for each in operands if isinstance(each, Tensor))]
        has_numbers = len(tensors) < len(matrices) + len(operands)
        device = _device(tensors) if has_numbers or self.scalars or self.stochastic or SEED in given else None
        if has_numbers:
            operands = [
                each if isinstance(each, Tensor) else self.number(name, each, device)
                for name, each in zip(self.inputs, operands, strict=True)
            ]
            tensors = [*matrices, *operands]
        if self.rows or self.cols or self.variables or (matrices and matrices[0].dim() == 1):
            product = 1 if apart else len(self.products), bool(self.scaled), self.grouped
            roles = self.inputs, self.rows, self.cols, self.tables, product, self.variables
            shapes = [each.shape for each in tensors]
            is_symbolic = torch.compiler.is_compiling() or not are_known(shapes)
            arranged = _arrange(*roles, *shapes) if is_symbolic else _arrange_cached(*roles, *shapes)
            operands = [t if t.shape == new else t.reshape(new) for t, new in zip(operands, arranged, strict=True)]
        operands += [self.number(name, given[name], device) for name in self.scalars]
        if self.stochastic:
            operands.append(_seed(given.get(SEED), device))
        elif SEED not in names and given.get(SEED) is not None:
            _seed(given[SEED], device)
            _warn_of_idle_seed()
        return [*matrices, *operands]


class ElementwiseOperator(Operator):
    def __call__(self, /, *inputs: Tensor, **operands: Any) -> Results:
        return self.apply(inputs, operands, follow=False)

    def apply(self, inputs: tuple[Tensor, ...], operands: Mapping[str, Any], follow: bool) -> Results:
        results = shortcut.from_user(self, inputs, operands, follow)
        results = results or library.elementwise(*self.prepare(inputs, operands, follow))
        return results[0] if len(results) == 1 else tuple(results)

    def prepare(self, leading: Any, operands: Mapping[str, Any], follow: bool) -> tuple[str, list[Tensor]]:
        """The arguments of torch.ops.wavesmith.elementwise."""
        if len(leading) > len(self.inputs) or any(name in operands for name in self.inputs[: len(leading)]):
            raise Error(f"{self.text} takes the inputs {', '.join(self.inputs)} once each, and its scalars by name")
        tensors = self._operands({**dict(zip(self.inputs, leading, strict=False)), **operands})
        return self._following if follow else self._plain, tensors


class LinearOperator(Operator):
    def __call__(self, a: Matrix, w: Weights, ends: Tensor | None = None, /, **operands: Any) -> Results:
        return self.apply(a, w, operands, False, ends)

    def apply(
        self, a: Matrix, w: Weights, operands: Mapping[str, Any], follow: bool, ends: Tensor | None = None
    ) -> Results:
        leading = (a, w) if ends is None else (a, w, ends)
        results = shortcut.from_user(self, leading, operands, follow)
        results = results or library.linear(*self.prepare(leading, operands, follow))
        return results[0] if len(results) == 1 else tuple(results)

    def prepare(self, leading: Any, operands: Mapping[str, Any], follow: bool) -> tuple[str, list[Tensor]]:
        """The arguments of torch.ops.wavesmith.linear."""
        a, w, ends = (*leading, None)[:3]
        if self.grouped and ends is None and "ends" in operands and "ends" not in (*self.inputs, *self.scalars):
            ends, operands = operands["ends"], {name: each for name, each in operands.items() if name != "ends"}
        is_plain = not (self.scaled or self.grouped or any(self.transposed)) and ends is None
        if is_plain and isinstance(a, Tensor) and isinstance(w, Tensor):
            factors, apart = [a, w], False
        else:
            factors, apart = read_factors(self.products, self.scaled, self.transposed, self.grouped, a, w, ends)
        kind = factors[0].device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and factors[0].dtype in _AUTOCAST_TYPES:
            dtype, follow = torch.get_autocast_dtype(kind), True
            factors = [each.to(dtype) if each.dtype in _AUTOCAST_TYPES else each for each in factors]
        definition = self._following if follow else self._plain
        tensors = self._operands(operands, *factors, apart=apart)
        return _with_two_weights(definition) if apart else definition, tensors


def _check_grouped(operation: Operation) -> None:
    for each in (*operation.factors[-2:-1], *operation.results):  # a's scales, or else a
        check_starts_anywhere(each.name, each.extent)
    split(operation)  # it refuses a total over all rows


def _device(tensors: list[Tensor]) -> torch.device:
    """A tensor of no dimensions may stay on the CPU."""
    placed = [each for each in tensors if each.dim()] or tensors
    return placed[0].device if placed else torch.device("cpu")


def _untraced(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_untraced
def _warn_of_idle_seed() -> None:
    warn_of_idle_seed(stacklevel=6)


@_untraced
def _type_of(definition: str, name: str, device: torch.device) -> torch.dtype:
    """What a number is rounded to. `fp8` depends on the device."""
    return _declared_type(definition, name, device)


@lru_cache(maxsize=4096)
def _declared_type(serialised: str, name: str, device: torch.device) -> torch.dtype:
    definition = load(serialised)
    return DTYPES[declared_format(definition.formats.get(name, definition.arithmetic), target_of(device))]


@_untraced
def _with_two_weights(definition: str) -> str:
    return _apart(definition)


@lru_cache(maxsize=1024)
def _apart(serialised: str) -> str:
    definition = load(serialised)
    if definition.interleaved:
        raise Error("gate_layout='interleaved' describes one w that holds both halves; leave it out for two weights")
    return replace(definition, apart=True).serialised


def _arrange(
    inputs: Words,
    rows: Words,
    cols: Words,
    tables: Words,
    product: tuple[int, bool, bool],
    variables: Variables,
    *shapes: Shape,
) -> list[Shape]:
    """`product` is how many parts one w gives, and whether it is scaled and grouped."""
    named = dict(zip(inputs, map(tuple, shapes[len(shapes) - len(inputs) :]), strict=True))
    whole = product_of(tuple(shapes[0]), tuple(shapes[1]), *product) if product[0] else None
    of_experts = {name: own for name, own in named.items() if product[2] and name in cols}
    others = {name: own for name, own in named.items() if name not in of_experts}
    shape, arranged = arrange(others, rows, cols, whole, by_largest=True, tables=tables)
    if of_experts:
        arranged = {**arranged, **arrange(of_experts, (), cols, (shapes[1][0], *shape))[1]}
    check_variables(variables, rows, cols, arranged, shape)
    return [arranged[name] for name in inputs]


_arrange_cached = lru_cache(maxsize=4096)(_arrange)  # it would otherwise be a fifth of a call's time


def _scalar(name: str, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise Error(f"the scalar {name} must hold one value, not {list(value.shape)}; or leave it out of `scalars`")
        value = value.to(dtype) if value.dtype is torch.int64 else value  # what torch.tensor(2) gives
        return value.reshape(()) if value.dim() else value
    is_fp8 = dtype.is_floating_point and dtype.itemsize == 1  # PyTorch's own conversions to these do not all saturate
    if torch.compiler.is_compiling():  # as a product, the number stays an input of the graph instead of a constant
        number = torch.ones((), dtype=torch.float64, device=device) * value
        if is_fp8:
            largest, not_finite = torch.finfo(dtype).max, number if dtype is torch.float8_e5m2 else torch.nan
            number = torch.where(number.isfinite(), number.clamp(-largest, largest), not_finite)
        return number.to(dtype)
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # the quick way, for a number in range
        number = torch.scalar_tensor(value, dtype=dtype, device="cpu")
        if (dtype.is_floating_point and not is_fp8) or number.item() == value:
            return number
    rounded = as_scalar(name, value, FORMAT_OF[dtype])
    return torch.scalar_tensor(rounded.item(), dtype=dtype, device="cpu")


def _seed(value: Any, device: torch.device) -> Tensor:
    if value is None:
        return torch.randint(-(2**31), 2**31, (), dtype=torch.int32, device=device)
    if not isinstance(value, Tensor):
        number = value if isinstance(value, int) else checked_seed(value)
        return torch.full((), (number + 2**31) % 2**32 - 2**31, dtype=torch.int32, device=device)
    if value.numel() != 1 or value.is_floating_point():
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
    scale_rounding: str | None = None,
    scale_layout: str = "rows",
    limit: float | None = None,
    amax: bool = False,
) -> ElementwiseOperator:
    """An operator for `expression`, called with its inputs and scalars by name.

    It returns one tensor, or a tuple: the results, then the scales of `quantize`, then `amax`.
    """
    return ElementwiseOperator(**locals())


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
    scale_rounding: str | None = None,
    scale_layout: str = "rows",
    limit: float | None = None,
    amax: bool = False,
    gate_layout: str = "halves",
    dtype: object = None,
    scaled: object = None,
    transposed: object = None,
    grouped: bool = False,
    accumulate: str = "standard",
) -> LinearOperator:
    """An operator for `expression` of x = a @ w.T, called as `op(a, w, name=...)`. It returns what `elementwise` does.

    An expression of `gate` and `up` instead of `x` is gated: half of w's rows give each, or w is a pair of weights.

    scaled: "group", "block", "mx", "nvfp4", or one for each, as in "group,block". a and w are then (codes, scales).
    transposed: "a", "w" or "a,w". That operand's slow axis is K.
    grouped: w is [E, N, K] and `cols` are [E, N]. In `op(a, w, ends)`, expert e has the rows before ends[e].
    accumulate: "fast" lets 8-bit floats be summed in as few bits as the matrix unit keeps.
    """
    return LinearOperator(**locals(), multiplies=True)
