"""The values that a whole kernel is tried on. Equal requests give equal samples."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from wavesmith.arrays import as_format
from wavesmith.formats import Format
from wavesmith.judge.verify.draws import cast
from wavesmith.judge.verify.products import EXPERTS, hard_factors, ordinary_factors
from wavesmith.judge.verify.settings import few_settings, inputs_beside
from wavesmith.language.axes import exponentials
from wavesmith.language.graph import Node, Op, const, walk
from wavesmith.language.operation import Operation
from wavesmith.language.program import Program
from wavesmith.language.shapes import COLUMN, ELEMENT, ROW, Shape
from wavesmith.language.tensors import Tensor

Sample: TypeAlias = tuple[list[Any], dict[str, np.ndarray]]  # what a product takes by position; the named values

_ROWS, _COLUMNS = 16, 32  # of each launch that tries values, not addresses: about one workgroup
_HARD_ROWS, _HARD_ELEMENTS = 8, 1 << 17  # all those rows are tried, whatever M is, unless they would hold more
_SPARSE_TERMS = 64


def whole_heads(operation: Operation, n: int) -> int:
    """The least number of columns from `n` up that the operation takes."""
    rope = operation.rope
    return n if rope is None or (rope.columns is not None and n >= rope.columns) else n + -n % rope.head


def kernel_samples(operation: Operation, m: int, n: int, k: int, least_k: int = 0) -> Iterator[Sample]:
    """Ordinary values at the size given. Then a small launch of hard values for each setting of the scalars."""
    yield sample(operation, m, n, k)
    if m and n and k < least_k:
        yield sample(operation, min(m, _ROWS), whole_heads(operation, min(n, _COLUMNS)), least_k)
    if m and n:
        with np.errstate(all="ignore"):
            later = [] if operation.program.is_pointwise else list(_row_samples(operation, m, n, k))
            later += _hard_samples(operation, min(m, _ROWS), whole_heads(operation, min(n, _COLUMNS)), min(k, 1))
        yield from later


def sample(operation: Operation, m: int, n: int, k: int) -> Sample:
    """The product is exact in any order, and of order 1."""
    random = np.random.default_rng(0)

    def operand(fmt: Format, shape: Shape) -> np.ndarray:
        values = random.standard_normal(shape) if fmt.is_float else random.integers(max(int(fmt.min), -100), 101, shape)
        return as_format("an operand", values, fmt)

    factors = ordinary_factors(operation, m, n, k, random) if operation.products else []
    values = {name: operand(operation.inputs[name].fmt, shape) for name, shape in _shapes(operation, m, n).items()}
    return factors, values | {each.attr: operand(each.fmt, ()) for each in operation.program.scalars}


def _shapes(operation: Operation, m: int, n: int, pairs_in_four: int = 2) -> dict[str, Shape]:
    """`pairs_in_four` features of a head are turned."""
    shapes = {ELEMENT: (m, n), ROW: (m, 1), COLUMN: (EXPERTS, 1, n) if operation.grouped else (1, n)}
    table = m, operation.rope.head * pairs_in_four // 4 if operation.rope else 0
    return {name: table if name in operation.tables else shapes[e.extent] for name, e in operation.inputs.items()}


def _row_samples(operation: Operation, m: int, n: int, k: int) -> Iterator[Sample]:
    """Small whole numbers, whose sums are exact in any order: one term too few or too many shows, however long the row.

    Rows of one sign show padding in a maximum. A second launch has the rows that formulas get wrong. In a third, few
    terms count, so that a long sum has a short one's bound: a partial sum that was stored narrow shows there.
    """
    rng = np.random.default_rng(1)

    def whole(tensor: Tensor, shape: Shape) -> np.ndarray:
        if tensor.extent == ROW and not tensor.fmt.is_float:  # labels, with the one that PyTorch ignores
            return np.resize([n - 1, 0, -100, *rng.integers(n, size=m)], shape)
        signs = np.resize([1, -1, 1], (shape[0], 1)) if tensor.extent == ELEMENT else 1
        return rng.integers(1, 4, shape) * signs

    def launch(rows: int, replaced: Mapping[str, np.ndarray]) -> Sample:
        values = {name: whole(operation.inputs[name], own) for name, own in _shapes(operation, rows, n, 1).items()}
        values = {name: cast(each, operation.inputs[name].fmt) for name, each in {**values, **replaced}.items()}
        factors = ordinary_factors(operation, rows, n, k, rng, one_signed=True) if operation.products else []
        return factors, values | {each.attr: cast(0.75, each.fmt) for each in operation.program.scalars}

    yield launch(m, {})
    matrices = [name for name, e in operation.inputs.items() if e.extent == ELEMENT and name not in operation.tables]
    rows = min(max(m, _HARD_ELEMENTS // n), _HARD_ROWS)
    if matrices:
        yield launch(rows, {matrices[0]: _hard_rows(n, rng)[:rows]})
    if matrices and n > _SPARSE_TERMS and not operation.products:
        places = np.stack([rng.choice(n, _SPARSE_TERMS, replace=False) for _ in range(rows)])
        is_masked = any(map(exponentials, walk(operation.program.roots)))
        rest = dict.fromkeys(matrices, 0.0) | {matrices[0]: -np.inf if is_masked else 0.0}
        yield launch(rows, {name: _sparse_rows(n, places, each, rng) for name, each in rest.items()})


def _sparse_rows(n: int, places: np.ndarray, rest: float, rng: np.random.Generator) -> np.ndarray:
    """The terms fit bf16, and are opposite in pairs: their mean is exactly 0, so a norm's other terms stay 0.

    One pair outweighs the rest, so that the errors of the partial sums do not average out.
    """
    sizes = rng.integers(16, 256, (len(places), _SPARSE_TERMS // 2)) / 128
    sizes[:, 0] = rng.integers(128, 256, len(places)) / 16
    rows = np.full((len(places), n), rest)
    np.put_along_axis(rows, places, np.concatenate([sizes, -sizes], -1), -1)
    return rows


def _hard_rows(n: int, rng: np.random.Generator) -> np.ndarray:
    noise, columns = rng.standard_normal(n), np.arange(n)
    return np.stack(
        [
            np.where(columns < n - 1 - n // 8, -np.inf, noise),  # masked, from the start
            10_000 + rng.integers(-2, 3, n),  # a mean far above the spread
            np.full(n, -np.inf),
            np.zeros(n),
            noise - 200,  # every exponential underflows
            np.linspace(-300, 300, n),  # the maximum rises all the way
            np.where(columns % 3, noise, -np.inf),
            np.where(columns == n // 2, np.nan, noise),
        ]
    )


def _one_element(program: Program) -> Program:
    """A pointwise stand-in, with the same inputs, constants and functions."""

    def change(_: Node, value: Node) -> Node:
        if value.op is Op.INDEX:
            return const(1, value.fmt)
        return value.args[0] if value.op in (Op.REDUCE, Op.ROPE) else value

    return program.rebuilt(change)


def _hard_samples(operation: Operation, m: int, n: int, k: int) -> Iterator[Sample]:
    program, rng = _one_element(operation.program), np.random.default_rng(0)
    settings = few_settings(program, rng)
    count = len(next(iter(settings.values()))) if settings else 2
    drawn = inputs_beside(program, settings, (count, _ROWS * _COLUMNS), rng)
    first = program.inputs[0].attr
    is_shared = bool(operation.quantizer or operation.amax) or not operation.program.is_pointwise
    for turn in range(count):
        # Values that share a scale or a sum must be of like size, or the greatest hides the rest.
        order = np.abs(drawn[first][turn].astype(np.float64)).argsort(kind="stable") if is_shared else ...
        values = {
            name: drawn[name][turn][order].reshape(_ROWS, _COLUMNS)[: shape[-2], np.arange(shape[-1]) % _COLUMNS]
            for name, shape in _shapes(operation, m, n).items()
        }
        if is_shared:  # one NaN or inf in a vector would leave every row unproved
            values = {
                name: np.where(np.isfinite(each), each, np.ones_like(each)) if each.size < m * n else each
                for name, each in values.items()
            }
        factors = hard_factors(operation, m, n, k, rng) if operation.products else []
        yield factors, values | {name: each[turn, ...] for name, each in settings.items()}
