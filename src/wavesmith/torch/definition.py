"""An operation whose formats wait for its tensors and their device. As text it travels in graphs and exports."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from wavesmith.errors import Error
from wavesmith.formats import BOOL, FORMATS, Format, find_format
from wavesmith.language.axes import Fold, find_rope
from wavesmith.language.graph import Node, Op, const, leaf, node, walk
from wavesmith.language.operation import SEED, Operation
from wavesmith.language.precision import find_precision
from wavesmith.language.product import GATE_LAYOUTS, Product, read_product
from wavesmith.language.program import Output, Program, split_formats
from wavesmith.language.quantize import Quantizing
from wavesmith.language.reading import is_int64, with_formats
from wavesmith.language.shapes import ELEMENT, Extent, Rope
from wavesmith.language.tensors import INT64
from wavesmith.targets import SM_90
from wavesmith.torch.factors import factor_names

VERSIONS = (1, 2, 3, 4)
_IN_VERSION_1 = ("nearest", "stochastic")  # the roundings that it can name, with a flag
_OF_VERSION_3 = ("rows", "cols", "extents", "magnified", "scales_up", "scales_by_columns", "limit")
_OF_VERSION_4 = ("scaled", "grouped", "apart", "fast")
_RECORDS = {Op.REDUCE: Fold, Op.ROPE: Rope}  # the attrs that JSON makes lists of


@dataclass(frozen=True, eq=False)
class Definition:
    """Formats stay names, since `fp8` depends on the device. Every leaf of `values` is in the arithmetic format."""

    text: str
    values: tuple[Node, ...]
    out: tuple[str | None, ...]  # None: the format of the first tensor
    inputs: tuple[str, ...]  # the tensors that the caller gives
    scalars: tuple[str, ...] = ()
    products: tuple[str, ...] = ()  # the inputs that a linear makes itself: x, or gate and up
    formats: Mapping[str, str] = field(default_factory=dict)
    precision: str | float = "standard"
    rounding: str = "nearest"
    saturate: str = "both"
    quantize: str | None = None
    amax: bool = False
    interleaved: bool = False
    dtype: str | None = None  # of a and w, or of each with a comma between
    rows: tuple[str, ...] = ()  # operands are shaped to broadcast, so only a program that is not pointwise needs these
    cols: tuple[str, ...] = ()
    extents: tuple[Extent, ...] = ()  # of the results, if any is a vector
    magnified: bool = False  # every result keeps a relative error
    scales_up: bool = False
    scales_by_columns: bool = False
    limit: float | None = None
    scaled: str | None = None  # the kind of scales of a and of w, with a comma between
    grouped: bool = False
    apart: bool = False  # as in `Product`
    fast: bool = False

    @cached_property
    def product(self) -> Product | None:
        if not self.products:
            return None
        layout = GATE_LAYOUTS[self.interleaved]
        return replace(read_product(self.products, layout, self.scaled), apart=self.apart, fast=self.fast)

    @cached_property
    def factors(self) -> tuple[str, ...]:
        """The names of the tensors that the operator takes first."""
        return factor_names(self)

    @property
    def quantizing(self) -> Quantizing | None:
        return Quantizing(self.quantize, self.scales_up, self.scales_by_columns, self.limit) if self.quantize else None

    @cached_property
    def tables(self) -> tuple[str, ...]:
        return find_rope(self.values)[1]

    @property
    def arithmetic(self) -> Format:
        return self.values[0].fmt

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensors that the operator takes after its factors, in order."""
        return (*self.inputs, *self.scalars, *[SEED] * self.stochastic)

    @cached_property
    def program(self) -> Program:
        arithmetic = self.arithmetic
        inputs = tuple(leaf(Op.INPUT, name, arithmetic) for name in (*self.products, *self.inputs))
        scalars = tuple(leaf(Op.SCALAR, name, arithmetic) for name in self.scalars)
        results = zip(self.values, self.extents or [ELEMENT] * len(self.values), strict=True)
        outputs = tuple(Output(value, arithmetic, extent=own, magnified=self.magnified) for value, own in results)
        precision = find_precision(self.precision, arithmetic)
        return Program(self.text, inputs, scalars, outputs, arithmetic, precision, self.saturate)

    @cached_property
    def serialised(self) -> str:
        places = {value: place for place, value in enumerate(walk(self.values))}
        steps = [[each.op.name, each.fmt.name, each.attr, *(places[arg] for arg in each.args)] for each in places]
        stored = asdict(replace(self, values=())) | {"values": [places[value] for value in self.values]}
        if any(stored[name] for name in _OF_VERSION_4):
            return json.dumps({"version": 4, "steps": steps, **stored}, separators=(",", ":"))
        stored = {name: value for name, value in stored.items() if name not in _OF_VERSION_4}
        needs_3 = not self.program.is_pointwise or INT64 in self.formats.values()
        if needs_3 or any(stored[name] for name in _OF_VERSION_3):
            return json.dumps({"version": 3, "steps": steps, **stored}, separators=(",", ":"))
        stored = {name: value for name, value in stored.items() if name not in _OF_VERSION_3}
        if self.rounding in _IN_VERSION_1:
            flagged = (("stochastic", self.stochastic) if item[0] == "rounding" else item for item in stored.items())
            stored = dict(flagged)
        version = 2 if "rounding" in stored else 1
        return json.dumps({"version": version, "steps": steps, **stored}, separators=(",", ":"))


@lru_cache(maxsize=1024)
def load(serialised: str) -> Definition:
    stored: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(serialised).items()
    }
    if (version := stored.pop("version", None)) not in VERSIONS:
        raise Error(f"this operator was saved in format {version}, and wavesmith reads 1 to 4; export it again")
    if stored.pop("stochastic", False):
        stored["rounding"] = "stochastic"
    nodes: list[Node] = []
    for op, name, attr, *args in stored.pop("steps"):
        fmt = FORMATS.get(name, BOOL)
        if args:
            attr = _RECORDS[Op[op]](*attr) if Op[op] in _RECORDS else attr
            nodes.append(node(Op[op], *(nodes[place] for place in args), fmt=fmt, attr=attr))
        else:
            nodes.append(const(attr, fmt) if Op[op] is Op.CONST else leaf(Op[op], attr, fmt))
    stored["values"] = tuple(nodes[place] for place in stored["values"])
    stored["extents"] = tuple(Extent(*each) for each in stored.get("extents", ()))
    return Definition(**stored)


def define(operation: Operation, out: object, formats: Mapping[str, object] | None, dtype: object) -> Definition:
    """The arguments are those that the operation was read from."""
    program, quantizer, product = operation.program, operation.quantizer, operation.product
    scalings = [each.scaling.name for each in product.factors if each.scaling] if product else []
    names = [_name(each) for each in split_formats(out)]
    names *= len(program.outputs) // len(names)
    if quantizer:
        names[0] = names[0] or quantizer.asked.default_format
    extents, has_roles = tuple(output.extent for output in program.outputs), not program.is_pointwise
    plain = with_formats(program, {each.attr: program.arithmetic for each in (*program.inputs, *program.scalars)})
    return Definition(
        text=program.text,
        values=tuple(output.value for output in plain.outputs),
        out=tuple(names),
        inputs=tuple(operation.inputs),
        scalars=tuple(each.attr for each in program.scalars),
        products=operation.products,
        formats={name: INT64 if is_int64(fmt) else str(_name(fmt)) for name, fmt in (formats or {}).items()},
        precision=program.precision.tolerance or program.precision.name,
        rounding=program.rounding,
        saturate=program.saturate,
        quantize=quantizer.name if quantizer else None,
        amax=bool(operation.amax),
        interleaved=operation.interleaved,
        dtype=None if dtype is None else ",".join(str(_name(each)) for each in split_formats(dtype)),
        rows=operation.rows if has_roles else (),
        cols=operation.cols if has_roles else (),
        extents=() if set(extents) == {ELEMENT} else extents,
        magnified=program.outputs[0].magnified,
        scales_up=bool(quantizer and quantizer.up),
        scales_by_columns=bool(quantizer and quantizer.asked.by_columns),
        limit=quantizer.asked.limit if quantizer else None,
        scaled=",".join(scalings) or None,
        grouped=operation.grouped,
        fast=bool(product and product.fast),
    )


def _name(fmt: object) -> str | None:
    return fmt if isinstance(fmt, str | None) else find_format(fmt, SM_90).name
