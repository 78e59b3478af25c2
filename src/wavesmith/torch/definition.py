"""What an operator computes, before any tensor is seen. As text it travels in PyTorch's graphs and exports."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from wavesmith.errors import Error
from wavesmith.formats import BOOL, E2M1, E4M3FN, FORMATS, I32, Format, find_format
from wavesmith.language.graph import Node, Op, const, leaf, node, rebuild, walk
from wavesmith.language.products import GATE_LAYOUTS, product_names
from wavesmith.language.program import ARITHMETIC, Expression, choose, make_program, split_names
from wavesmith.language.quantize import QUANTIZERS, check_quantizer
from wavesmith.targets import SM_90

VERSION = 1
SEED = "seed"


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
    stochastic: bool = False
    saturate: str = "both"
    quantize: str | None = None
    amax: bool = False
    interleaved: bool = False
    dtype: str | None = None

    @property
    def arithmetic(self) -> Format:
        return self.values[0].fmt

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensors that the operator takes after a and w, in order."""
        return (*self.inputs, *self.scalars, *[SEED] * self.stochastic)

    @cached_property
    def serialised(self) -> str:
        places = {value: place for place, value in enumerate(walk(self.values))}
        steps = [[each.op.name, each.fmt.name, each.attr, *(places[arg] for arg in each.args)] for each in places]
        stored = asdict(replace(self, values=())) | {"values": [places[value] for value in self.values]}
        return json.dumps({"version": VERSION, "steps": steps, **stored}, separators=(",", ":"))


@lru_cache(maxsize=1024)
def load(serialised: str) -> Definition:
    stored: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(serialised).items()
    }
    if (version := stored.pop("version", None)) != VERSION:
        raise Error(f"this operator was saved in format {version}, and wavesmith reads {VERSION}; export it again")
    nodes: list[Node] = []
    for op, name, attr, *args in stored.pop("steps"):
        fmt = FORMATS.get(name, BOOL)
        if args:
            nodes.append(node(Op[op], *(nodes[place] for place in args), fmt=fmt, attr=attr))
        else:
            nodes.append(const(attr, fmt) if Op[op] is Op.CONST else leaf(Op[op], attr, fmt))
    stored["values"] = tuple(nodes[place] for place in stored["values"])
    return Definition(**stored)


def define(
    expression: Expression,
    is_linear: bool,
    out: object,
    scalars: str | Iterable[str],
    compute: object,
    quantize: str | None,
    amax: bool,
    meaning: Mapping[str, Any],
) -> Definition:
    """Check all that can be checked without tensors. `meaning` holds further arguments of `make_program`."""
    quantize = None if quantize is None else choose("quantize", quantize, tuple(QUANTIZERS))
    names = [_name(each) for each in (out.split(",") if isinstance(out, str) else _listed(out))]
    scalars = split_names(scalars)
    checked = [E4M3FN if quantize and find_format(name or "fp8", SM_90) is E2M1 else name or compute for name in names]
    program = make_program(
        expression,
        SM_90,
        out="fp8" if quantize and out is None else checked,
        scalars=scalars,
        compute=ARITHMETIC.get(find_format(compute, SM_90), compute),
        **meaning,
    )
    formats = meaning["formats"] or {}
    names *= len(program.outputs) // len(names)
    if quantize:
        names[0] = names[0] or "fp8"
        check_quantizer(quantize, [find_format(name or compute, SM_90) for name in names])
    inputs = [value.attr for value in program.inputs]
    products = product_names(inputs, scalars, formats) if is_linear else ()
    if program.stochastic and SEED in (*inputs, *scalars):
        raise Error(f"with stochastic rounding, {SEED!r} names the seed; give the expression's {SEED} another name")
    if (quantize or amax) and program.arithmetic is I32:
        raise Error("quantize and amax need float arithmetic; use compute='f32'")
    return Definition(
        text=program.text,
        values=_in_arithmetic_format([output.value for output in program.outputs], program.arithmetic),
        out=tuple(names),
        inputs=tuple(name for name in inputs if name not in products),
        scalars=scalars,
        products=products,
        formats={name: str(_name(fmt)) for name, fmt in formats.items()},
        precision=program.precision.tolerance or program.precision.name,
        stochastic=program.stochastic,
        saturate=program.saturate,
        quantize=quantize,
        amax=bool(amax),
    )


def with_matrices(definition: Definition, gate_layout: str, dtype: object) -> Definition:
    interleaved = choose("gate_layout", gate_layout, GATE_LAYOUTS) == "interleaved"
    return replace(definition, interleaved=interleaved and len(definition.products) > 1, dtype=_name(dtype))


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _name(fmt: object) -> str | None:
    if fmt is None:
        return None
    found = E2M1 if fmt is torch.float4_e2m1fn_x2 else find_format(fmt, SM_90)
    return fmt if isinstance(fmt, str) else found.name


def _in_arithmetic_format(values: list[Node], arithmetic: Format) -> tuple[Node, ...]:
    def plain(original: Node, current: Node) -> Node:
        is_unpack = current.op is Op.CONVERT and current.args[0].op in (Op.INPUT, Op.SCALAR)
        return leaf(current.args[0].op, current.args[0].attr, arithmetic) if is_unpack else current

    return rebuild(values, plain)
