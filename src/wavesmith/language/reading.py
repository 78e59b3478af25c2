"""All that a user says about a fused operation is read and checked here. A back end adds only the limits of its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from wavesmith.errors import Error, checked_flag, excerpt, unknown
from wavesmith.formats import BOOL, E2M1, E4M3FN, I32, Format, find_format
from wavesmith.language.axes import above, by_role
from wavesmith.language.graph import Node, Op, convert, leaf, unconverted
from wavesmith.language.operation import SEED, Operation
from wavesmith.language.product import Product, read_product
from wavesmith.language.program import (
    Expression,
    Program,
    check_rounding,
    make_program,
    rounding_of,
    split_formats,
    split_names,
)
from wavesmith.language.quantize import Largest, Quantizing, make_quantizer, read_quantizing
from wavesmith.language.shapes import ELEMENT, WHOLE
from wavesmith.targets import Target

Names: TypeAlias = str | Iterable[str]


def read_operation(
    expression: Expression,
    target: Target,
    *,
    multiplies: bool = False,
    dtype: object = None,
    gate_layout: object = "halves",
    scaled: object = None,
    transposed: object = None,
    grouped: object = False,
    accumulate: object = "standard",
    out: object = None,
    rows: Names = (),
    cols: Names = (),
    quantize: object = None,
    scale_rounding: object = None,
    scale_layout: object = "rows",
    limit: object = None,
    amax: object = False,
    **meaning: Any,
) -> Operation:
    """`meaning` holds further arguments of `make_program`. A result that `out` leaves open is in the compute format,
    or fp8 if it is quantised. A product with no `dtype` is in the compute format until `make_operation` gives it one.
    """
    kind = read_quantizing(quantize, scale_rounding, scale_layout, limit)
    amax = checked_flag("amax", amax)
    dtypes = [] if dtype is None else [find_format(name, target) for name in split_formats(dtype)]
    names, compute = split_formats(out), meaning.get("compute", "f32")

    def format_of(number: int) -> Format:
        name = names[min(number, len(names) - 1)]
        return find_format(
            name if name is not None else kind.default_format if kind and not number else compute, target
        )

    # Only a quantiser packs to fp4.
    packs = [E4M3FN if kind and fmt is E2M1 else fmt for fmt in map(format_of, range(len(names)))]
    rows, cols, declared = split_names(rows), split_names(cols), meaning.get("formats")
    wide = tuple(name for name, fmt in declared.items() if is_int64(fmt)) if isinstance(declared, Mapping) else ()
    if wide and declared:
        meaning["formats"] = {**declared, **dict.fromkeys(wide, I32)}
    program = make_program(expression, target, out=packs, extent_of=by_role(rows, cols), **meaning)
    products = _products(program, meaning.get("formats") or ()) if multiplies else ()
    _check_roles(program, products, rows, cols)
    if program.stochastic and SEED in [each.attr for each in (*program.inputs, *program.scalars)]:
        raise Error(f"with stochastic rounding, {SEED!r} names the seed; give the expression's {SEED} another name")
    formats = list(map(format_of, range(len(program.outputs))))
    kinds = gate_layout, scaled, transposed, accumulate
    product = read_product(products, *kinds).with_dtypes(dtypes) if multiplies else None
    operation = make_operation(program, target, {}, formats, program.rounding, kind, amax, product, rows, cols, wide)
    check_rounding(program.rounding, formats)
    return replace(operation, grouped=checked_flag("grouped", grouped))


def make_operation(
    program: Program,
    target: Target,
    formats: Mapping[str, Format],
    out: Sequence[Format],
    rounding: str,
    quantize: Quantizing | None,
    amax: bool,
    product: Product | None,
    rows: tuple[str, ...] = (),
    cols: tuple[str, ...] = (),
    wide: tuple[str, ...] = (),
) -> Operation:
    """The part of reading that depends on formats. PyTorch learns them only from its tensors, and so repeats it."""
    products = product.names if product else ()
    if product and product.dtypes:
        if program.arithmetic is I32 and (sums := product.accumulator) is not I32:
            cause = f"the product of {product.dtypes[0]} matrices is {sums}, which i32 arithmetic cannot hold"
            raise Error(f"{cause}; use compute='{sums}'")
        formats = {**formats, **dict.fromkeys(products, product.accumulator)}
    program = with_formats(program, formats)
    if (quantize or amax) and program.arithmetic is I32:
        raise Error("quantize and amax need float arithmetic; use compute='f32'")
    if E2M1 in out[1:]:
        raise Error("only the first result is quantised, so only it can be fp4; write out='fp4,bf16'")
    if (quantize or amax) and program.outputs[0].extent != ELEMENT:
        raise Error("quantize and amax measure the first result, and that is a vector here; put the matrix first")
    _check_labels(program, wide)
    outputs = tuple(
        replace(
            output,
            value=_unrounded(output.value, products),
            fmt=fmt,
            rounding=rounding_of(fmt, rounding) if output.extent == ELEMENT else "nearest",
        )
        for output, fmt in zip(program.outputs, out, strict=True)
    )
    quantizer = make_quantizer(quantize, outputs[0], program.precision) if quantize else None
    largest = Largest(outputs[0].value, WHOLE) if amax else None
    operation = Operation(target, replace(program, outputs=outputs), rows, cols, product, quantizer, largest, wide=wide)
    _check_tables(operation)
    return operation


def with_formats(program: Program, formats: Mapping[str, Format]) -> Program:
    """The same program, for operands that arrive in other formats."""
    arithmetic = program.arithmetic
    leaves = {
        old: leaf(old.op, old.attr, formats.get(old.attr, old.fmt)) for old in (*program.inputs, *program.scalars)
    }
    for each in leaves.values():
        if each.fmt.is_float and arithmetic is I32:
            raise Error(f"{each.attr} is {each.fmt}, which i32 arithmetic cannot hold; use compute='f32'")

    def change(old: Node, new: Node) -> Node:
        arriving = old.args[0] if old.op is Op.CONVERT and old.fmt is arithmetic else old
        return convert(leaves[arriving], arithmetic) if arriving in leaves else new

    return replace(program.with_leaves(leaves), outputs=program.rebuilt(change).outputs)


def _unrounded(value: Node, products: Sequence[str]) -> Node:
    """A bare product is packed from the accumulator itself: f32 would round a large i32."""
    source = unconverted(value)
    return source if source.op is Op.INPUT and source.attr in products else value


def _products(program: Program, with_own_format: Iterable[str]) -> tuple[str, ...]:
    inputs = [each.attr for each in program.inputs]
    products = ("x",) if "x" in inputs else ("gate", "up")
    if not set(products) <= set(inputs):
        named = excerpt(", ".join(each.attr for each in (*program.inputs, *program.scalars)))
        raise Error(f"an epilogue names the product as x, or as gate and up, and not as a scalar; this one has {named}")
    for name in with_own_format:
        if name in products:
            raise Error(f"{name} is the accumulator, which has its own format; `dtype` names that of a and w")
    return products


def _check_roles(program: Program, products: tuple[str, ...], rows: tuple[str, ...], cols: tuple[str, ...]) -> None:
    inputs, scalars = ([each.attr for each in leaves] for leaves in (program.inputs, program.scalars))
    roles = dict.fromkeys(products, "the product") | dict.fromkeys(scalars, "a scalar")
    for role, names in (("a row vector", rows), ("a column vector", cols)):
        for name in names:
            if name in roles:
                raise Error(f"{excerpt(name)} is both {roles[name]} and {role}; give it one role")
            if name not in inputs:
                raise unknown(role.removeprefix("a "), name, [each for each in inputs if each not in products])
            roles[name] = role


def is_int64(name: object) -> bool:
    text = name.__name__ if isinstance(name, type) else str(name)
    return text.strip().lower().rpartition(".")[2] in ("i64", "int64", "long")


def _check_labels(program: Program, wide: Sequence[str]) -> None:
    """An int64 is saturated to i32, which no comparison with an index can tell."""
    for each in above(program.roots, lambda value: value.fmt is BOOL):
        if each.op in (Op.INPUT, Op.SCALAR) and each.attr in wide:
            cause = f"{each.attr} is an i64 (torch.int64), which can only be compared, as in column() == {each.attr}"
            raise Error(f"{cause}; convert it to int32")


def _check_tables(operation: Operation) -> None:
    for name in operation.tables:
        if name in (*operation.rows, *operation.cols, *operation.products):
            raise Error(
                f"{name} is a table of rope, [..., M, pairs], so it is no product, and in neither rows nor cols"
            )
