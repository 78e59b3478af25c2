"""A definition meets its tensors: they give the operation its formats and its shape.

It reads only shapes, types and devices, so it serves fake tensors too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import torch
from torch import Tensor

from wavesmith.errors import Error
from wavesmith.formats import E2M1, FORMATS, I32, Format, find_format
from wavesmith.language.operation import Operation
from wavesmith.language.product import Product, Scaling
from wavesmith.language.reading import make_operation
from wavesmith.language.shapes import ALL, ELEMENT, Shape, arrange
from wavesmith.language.tensors import INT64
from wavesmith.targets import PTX_TARGETS, SM_90, Target, find_target
from wavesmith.torch.definition import Definition
from wavesmith.torch.factors import Factors, factors_of, is_per_expert

DTYPES = {fmt: getattr(torch, fmt.dtype.name) for fmt in FORMATS.values() if fmt is not E2M1}
FORMAT_OF = {dtype: fmt for fmt, dtype in DTYPES.items()} | {torch.bool: FORMATS["u8"]}
_STORED_ONLY = {"e2m1x2": torch.float4_e2m1fn_x2, "e8m0": torch.float8_e8m0fnu}


@cache
def target_of(device: torch.device) -> Target:
    """The chip whose code a device runs. The CPU follows NVIDIA's formats, which are the OCP ones."""
    if device.type not in ("cuda", "cpu", "meta"):
        raise Error(f"wavesmith runs on ROCm and NVIDIA GPUs and on the CPU, not on {device}; move the tensors")
    if device.type != "cuda" or not torch.cuda.is_available():  # tracing needs no GPU
        return SM_90
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return find_target(properties.gcnArchName)
    capability = 10 * properties.major + properties.minor
    usable = [target for target in PTX_TARGETS if int(target.name.removeprefix("sm_")) <= capability]
    if not usable:
        raise Error(f"the {properties.name} is sm_{capability}; wavesmith needs {PTX_TARGETS[0]} or later, or the CPU")
    return usable[-1]


@dataclass(frozen=True, eq=False)
class Call:
    """`tensors` are the definition's factors, and then its operands."""

    definition: Definition
    tensors: Sequence[Tensor]

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        return dict(zip(self.definition.operands, self.tensors[len(self.definition.factors) :], strict=True))

    @cached_property
    def factors(self) -> Factors:
        return factors_of(self.definition, self.tensors)

    @cached_property
    def device(self) -> torch.device:
        """A tensor of no dimensions may stay on the CPU, as in PyTorch's own operators."""
        placed = [tensor.device for tensor in self.tensors if tensor.dim() or tensor.device.type != "cpu"]
        if len(set(placed)) > 1:
            names = (*self.definition.factors, *self.definition.operands)
            where = ", ".join(f"{name} on {tensor.device}" for name, tensor in zip(names, self.tensors, strict=True))
            raise Error(f"the tensors must be on one device, but there are {where}; move them with .to()")
        return placed[0] if placed else self.tensors[0].device

    @property
    def target(self) -> Target:
        return target_of(self.device)

    @cached_property
    def operation(self) -> Operation:
        """Each operand is shaped to broadcast by now, so none is a row or a column to a pointwise program."""
        definition, declared = self.definition, self.definition.formats
        formats = tuple((name, self._format(name, each, declared.get(name))) for name, each in self.operands.items())
        dtypes = self._dtypes() if definition.products else ()
        first = FORMAT_OF.get(self.tensors[0].dtype, I32)
        followed = first if first.is_float and first.bits >= 16 else definition.arithmetic
        left_open = [
            followed if each.extent == ELEMENT else definition.arithmetic for each in definition.program.outputs
        ]
        pairs = zip(definition.out, left_open, strict=True)  # a sum or a loss is not rounded unasked
        out = tuple(fmt if name is None else find_format(name, self.target) for name, fmt in pairs)
        wide = tuple(name for name, each in self.operands.items() if each.dtype is torch.int64)
        return _operation(definition, self.target, formats, out, dtypes, wide)

    @property
    def named(self) -> Definition:
        """With the formats of results that it leaves open."""
        return _named(self.definition, self.operation)

    @cached_property
    def shape(self) -> Shape:
        """Of the elements that the expression is computed for."""
        definition, shapes = self.definition, [each.shape for each in self.tensors]
        product = self.operation.product if definition.scaled else definition.product  # fp4 has half the length
        return (_known_shape if are_known(shapes) else _shape)(definition, product, *shapes)

    @property
    def depth(self) -> int:
        """K."""
        assert self.operation.product
        return self.operation.product.depth(self.factors.a.shape, self.factors.w.shape)

    @cached_property
    def given(self) -> dict[str, Shape]:
        """The inputs' shapes."""
        return {name: tuple(self.operands[name].shape) for name in self.definition.inputs}

    @cached_property
    def pairs(self) -> int:
        """How many of them rope turns in each head."""
        rope = self.operation.rope
        return rope.pairs({name: self.given[name] for name in self.definition.tables}, self.shape) if rope else 0

    @property
    def group(self) -> int:
        """How many elements of a row share a scale."""
        return self.operation.group or self.shape[-1]

    def spread(self, scales: Tensor) -> Tensor:
        """Each element's own."""
        quantizer = self.operation.quantizer
        if quantizer and quantizer.extent.rows > 1 and len(self.shape) > 1:
            scales = scales.repeat_interleave(quantizer.extent.rows, -2)[..., : self.shape[-2], :]
        return scales.repeat_interleave(self.group, -1)[..., : self.shape[-1]]

    @cached_property
    def results(self) -> list[tuple[Shape, torch.dtype]]:
        _ = self.pairs  # the tables are checked
        results = self.operation.results
        shapes = [each.shape(self.shape, {} if self.definition.grouped else self.given) for each in results]
        if self.definition.grouped:  # experts take the place of batches
            experts = self.factors.w.shape[:1]
            pairs = zip(results, shapes, strict=True)
            shapes = [(*experts, *own) if each.is_vector and each.extent.rows == ALL else own for each, own in pairs]
        return [(own, _STORED_ONLY.get(e.label, DTYPES[e.fmt])) for e, own in zip(results, shapes, strict=True)]

    def allocate(self) -> list[Tensor]:
        """The results, each with its own strides."""
        made = []
        for tensor, (shape, dtype) in zip(self.operation.results, self.results, strict=True):
            if tensor.by_columns and len(shape) > 1:
                made.append(torch.empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype, device=self.device).mT)
            else:
                made.append(torch.empty(shape, dtype=dtype, device=self.device))
        return made

    def _dtypes(self) -> tuple[Format, ...]:
        """Of a and w. The other factors' types are checked."""
        product, factors, names = self.definition.product, self.factors, (self.definition.dtype or "").split(",")
        assert product
        if factors.up is not None and factors.up.dtype is not factors.w.dtype:
            kinds = f"{factors.w.dtype} and {factors.up.dtype}"
            raise Error(f"the two weights of a gate have one type, not {kinds}; convert one")
        if factors.ends is not None and factors.ends.dtype not in (torch.int32, torch.int64):
            raise Error(f"ends is a {factors.ends.dtype} tensor; give the running total of rows as int32 or int64")
        for factor, (_, scales) in zip((*product.factors, product.w), factors.matrices, strict=False):
            if factor.scaling and scales is not None:
                _check_scales(factor.name, factor.scaling, scales.dtype)
        return tuple(map(self._codes, "aw", self.tensors, (names[0], names[-1])))

    def _codes(self, name: str, tensor: Tensor, declared: str) -> Format:
        """Bytes hold fp4 if the operator says so."""
        is_declared = bool(declared) and declared_format(declared, self.target) is E2M1
        if tensor.dtype is torch.float4_e2m1fn_x2 and declared and not is_declared:
            raise Error(f"{name} is {E2M1}, but the operator was made for {declared}; leave out `dtype`")
        if tensor.dtype is torch.float4_e2m1fn_x2 or (is_declared and tensor.dtype is torch.uint8):
            return E2M1
        return self._format(name, tensor, declared)

    def _format(self, name: str, tensor: Tensor, declared: str | None) -> Format:
        is_label = tensor.dtype is torch.int64 and name in self.definition.inputs
        if not (is_label or tensor.dtype in FORMAT_OF) or tensor.layout is not torch.strided:
            kind = tensor.dtype if tensor.layout is torch.strided else tensor.layout
            formats = ", ".join(fmt.name for fmt in DTYPES)
            raise Error(f"{name} is a {kind} tensor; give a dense one in {formats}")
        fmt = FORMAT_OF.get(tensor.dtype, I32)
        if declared and fmt is not (wanted := declared_format(declared, self.target)):
            raise Error(f"{name} is {fmt}, but the operator was made for {wanted}; convert it, or declare {fmt}")
        return fmt


def declared_format(name: object, target: Target) -> Format:
    """An int64 is read as i32."""
    return I32 if name == INT64 else find_format(name, target)


def are_known(shapes: Sequence[Shape]) -> bool:
    """A symbolic size is no key for a cache. It stays symbolic even once a guard has fixed its value."""
    return {type(size) for shape in shapes for size in shape} <= {int}


def _check_scales(name: str, scaling: Scaling, dtype: torch.dtype) -> None:
    wanted = _STORED_ONLY.get(scaling.label, DTYPES[scaling.fmt])
    if dtype not in (wanted, DTYPES[scaling.fmt]):
        cause = f"{name}'s scales are {dtype}, but {scaling.name!r} scales are {wanted}"
        raise Error(f"{cause}; give what quantize={scaling.name!r} returns")


def _product_shape(product: Product, grouped: bool, shapes: Mapping[str, Shape]) -> Shape:
    """It checks the shapes of all the factors."""
    a, w = shapes["a"], shapes["w"]
    if shapes.get("up", w) != w:
        raise Error(f"the two weights of a gate have one shape, not {list(w)} and {list(shapes['up'])}")
    shape = product.shape(a, w, grouped)
    if grouped and shapes["ends"] != w[:1]:
        raise Error(f"w has {w[0]} experts, so ends has the shape [{w[0]}], not {list(shapes['ends'])}")
    for name, factor in (("a", product.a), ("w", product.w), ("up", product.w)):
        if f"{name}_scales" in shapes:
            product.scales_shape(factor, shapes[name], shapes[f"{name}_scales"], product.depth(a, w))
    return shape


def _shape(definition: Definition, product: Product | None, *shapes: Shape) -> Shape:
    factors = dict(zip(definition.factors, map(tuple, shapes), strict=False))
    given = dict(zip(definition.inputs, map(tuple, shapes[len(factors) :]), strict=False))
    shape = _product_shape(product, definition.grouped, factors) if product else None
    if shape and (of_experts := {name: own for name, own in given.items() if is_per_expert(definition, own)}):
        arrange(of_experts, (), (), (factors["w"][0], 1, shape[-1]))
        given = {name: own for name, own in given.items() if name not in of_experts}
    return arrange(given, (), (), shape, tables=definition.tables)[0]


_known_shape = lru_cache(maxsize=4096)(_shape)  # it would otherwise be a fifth of a backward pass's time


@lru_cache(maxsize=1024)
def _operation(
    definition: Definition,
    target: Target,
    formats: tuple[tuple[str, Format], ...],
    out: tuple[Format, ...],
    dtypes: tuple[Format, ...],
    wide: tuple[str, ...],
) -> Operation:
    results = out, definition.rounding, definition.quantizing, definition.amax
    product = definition.product and definition.product.with_dtypes(dtypes)
    roles = definition.rows, definition.cols, wide
    operation = make_operation(definition.program, target, dict(formats), *results, product, *roles)
    return replace(operation, grouped=definition.grouped)


@lru_cache(maxsize=1024)
def _named(definition: Definition, operation: Operation) -> Definition:
    return replace(definition, out=tuple(each.fmt.name for each in operation.program.outputs))
