"""A Python function to a source graph, by calling it on stand-ins for its parameters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from wavesmith.errors import Error, excerpt
from wavesmith.language import libraries, terms
from wavesmith.language.build import READING, Scope
from wavesmith.language.composites import COMPOSITES
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.graph import Node, describe
from wavesmith.language.libraries import meanings
from wavesmith.language.libraries.pytorch import Tensor
from wavesmith.language.terms import Operand, Term, as_term


class Traced:
    """A value of the expression being traced. PyTorch's and NumPy's functions, and their methods, take it too."""

    def __init__(self, term: Term) -> None:
        self._term = term

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = libraries.attribute(self._term, name)
        return partial(_called, found) if isinstance(found, libraries.Foreign) else found

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **keywords: object) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            raise Error(f"{name}.{method} {libraries.COMBINES}")
        library = "numpy" if getattr(np, name, None) is ufunc else "scipy.special"
        return _called(libraries.resolve(f"{library}.{name}"), *args, **keywords)

    def __array_function__(self, function: Any, types: object, args: Sequence[object], keywords: Mapping) -> Any:
        return _called(libraries.resolve(f"{function.__module__}.{function.__name__}"), *args, **keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[object] = (), keywords: Mapping | None = None
    ) -> Any:
        from torch.overrides import resolve_name

        return _called(libraries.resolve(resolve_name(function) or function.__name__), *args, **keywords or {})

    def __pos__(self) -> "Traced":
        return self

    def __neg__(self) -> "Traced":
        return Traced(-self._term)

    def __abs__(self) -> "Traced":
        return _called(abs, self)

    def __round__(self, decimals: int = 0) -> "Traced":
        return _called(meanings.rounded, self, decimals)

    def __floor__(self) -> "Traced":
        return _called(terms.call, "floor", self)

    def __ceil__(self) -> "Traced":
        return _called(terms.call, "ceil", self)

    def __invert__(self) -> "Traced":
        return _called(_logical, "~", self)

    def __bool__(self) -> NoReturn:
        raise Error("Python cannot branch on a traced value; use ws.where(condition, a, b), ws.min or ws.max")

    def __float__(self) -> NoReturn:
        raise Error("a traced value is not a number yet; use wavesmith's functions, such as ws.exp for math.exp")


def _logical(symbol: str, *operands: Operand) -> Operand:
    """`and`, `or` and `not` cannot be traced, so on floats, which have no bits to combine, these stand for them."""
    if symbol != "^" and all(each.scope.arithmetic.is_float for each in operands if isinstance(each, Term)):
        return meanings.LOGIC[symbol](*operands)
    return meanings.logical(symbol, *operands)


def _operator(apply: Callable[..., Operand], symbol: str, reflected: bool = False) -> Callable[[Traced, Any], Traced]:
    return lambda self, other: _called(apply, symbol, *((other, self) if reflected else (self, other)))


for _apply, _names in ((terms.binary, terms.ARITHMETIC), (_logical, {"&": "and", "|": "or", "^": "xor"})):
    for _symbol, _method in _names.items():
        setattr(Traced, f"__{_method}__", _operator(_apply, _symbol))
        setattr(Traced, f"__r{_method}__", _operator(_apply, _symbol, reflected=True))
for _relation in terms.RELATIONS:
    setattr(Traced, f"__{_relation}__", _operator(terms.binary, _relation))


def _called(function: Callable[..., Any], /, *args: object, **keywords: object) -> Any:
    result = function(*map(_unwrapped, args), **{key: _unwrapped(value) for key, value in keywords.items()})
    return Traced(result) if isinstance(result, Term) else result


def _unwrapped(value: Any) -> object:
    """A term for a stand-in, and a plain number for an array of no dimensions."""
    if isinstance(value, Traced):
        return value._term  # noqa: SLF001
    if isinstance(value, Real | type) or not hasattr(value, "item"):
        return value
    if value.ndim or getattr(value, "requires_grad", False):
        raise Error(f"a traced function works on its parameters and on numbers; make {excerpt(value)} a parameter")
    number = value.item()
    return number if isinstance(number, bool) else Tensor(number)


def traced_function(name: str) -> Callable[..., Traced]:
    """What `ws.gelu` and its kin are."""

    def function(*args: object, **keywords: object) -> Traced:
        if name in COMPOSITES and READING.get(None) is None:
            raise Error(f"ws.{name} works inside a traced function that is given to ws.elementwise or ws.gemm")
        if name not in COMPOSITES and not any(isinstance(arg, Traced) for arg in (*args, *keywords.values())):
            raise Error(f"ws.{name} works inside a traced function, as in ws.compile(lambda x: ws.{name}(x), ...)")
        return _called(terms.call, name, *args, **keywords)

    function.__name__ = function.__qualname__ = name
    if name in FUNCTIONS:
        function.__doc__ = FUNCTIONS[name].summary
        function.__signature__ = inspect.signature(FUNCTIONS[name].reference)  # type: ignore[attr-defined]
    elif name in COMPOSITES:
        function.__doc__ = COMPOSITES[name].define.__doc__
    return function


def trace(function: Callable[..., Any], scope: Scope) -> tuple[str, tuple[Node, ...]]:
    """A description on one line, and the results. A parameter with a default keeps it, unless it is declared."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise Error(f"cannot read the parameters of {excerpt(function)}; wrap it, as in lambda x: f(x)") from None
    args, keywords = [], {}
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise Error("a traced function names each of its inputs, as in lambda x, bias: ws.gelu(x + bias)")
        if parameter.default is parameter.empty or parameter.name in (*scope.scalars, *scope.formats):
            stand_in = Traced(Term(scope, scope.name(parameter.name)))
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(stand_in)
            else:
                keywords[parameter.name] = stand_in
    try:
        returned = function(*args, **keywords)
    except (TypeError, AttributeError) as problem:
        raise Error(f"cannot trace the function: {problem}. Use + - * / ** and functions such as ws.gelu") from problem
    parts = returned if isinstance(returned, tuple | list) and returned else [returned]
    values = tuple(scope.value(as_term(_unwrapped(part), scope).node) for part in parts)
    return ", ".join(describe(value, depth=6) for value in values).replace("…", "...")[:400], values
