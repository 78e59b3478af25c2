"""A definition meets its tensors: every check, the results' shapes and types, and the programs to run.

It reads only shapes, types and devices, so it serves fake tensors too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from wavesmith.errors import Error
from wavesmith.formats import BF16, E2M1, F16, F32, F64, FORMATS, I8, I32, Format, find_format
from wavesmith.language.graph import Node, Op, convert, leaf, rebuild
from wavesmith.language.precision import find_precision
from wavesmith.language.program import Output, Program
from wavesmith.language.quantize import QUANTIZERS, code_program, scale_program
from wavesmith.targets import PTX_TARGETS, SM_90, Target, find_target
from wavesmith.torch.definition import Definition

DTYPES = {fmt: getattr(torch, fmt.dtype.name) for fmt in FORMATS.values() if fmt is not E2M1}
FORMAT_OF = {dtype: fmt for fmt, dtype in DTYPES.items()} | {torch.bool: FORMATS["u8"]}
DTYPES[E2M1] = torch.float4_e2m1fn_x2

Shape = tuple[int, ...]


class Stages(NamedTuple):
    """`epilogue` gives each result, a quantised one in f32; with amax alone, the first comes again last, in f32."""

    epilogue: Program
    scale: Program | None = None
    code: Program | None = None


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
    """`tensors` are a and w for a linear, then the definition's operands."""

    definition: Definition
    tensors: Sequence[Tensor]

    @property
    def operands(self) -> dict[str, Tensor]:
        return dict(zip(self.definition.operands, self.tensors[2 * bool(self.definition.products) :], strict=True))

    @cached_property
    def device(self) -> torch.device:
        """A tensor of no dimensions may stay on the CPU, as in PyTorch's own operators."""
        placed = [tensor.device for tensor in self.tensors if tensor.dim() or tensor.device.type != "cpu"]
        if len(set(placed)) > 1:
            names = ("a", "w", *self.definition.operands)[-len(self.tensors) :]
            where = ", ".join(f"{name} on {tensor.device}" for name, tensor in zip(names, self.tensors, strict=True))
            raise Error(f"the tensors must be on one device, but there are {where}; move them with .to()")
        return placed[0] if placed else self.tensors[0].device

    @property
    def target(self) -> Target:
        return target_of(self.device)

    @cached_property
    def formats(self) -> dict[str, Format]:
        """Of the products and operands."""
        definition = self.definition
        formats = dict.fromkeys(definition.products, self._accumulator()) if definition.products else {}
        for name, tensor in self.operands.items():
            formats[name] = self._format(name, tensor, definition.formats.get(name))
        for name, fmt in formats.items():
            if fmt.is_float and definition.arithmetic is I32:
                raise Error(f"{name} is {fmt}, which i32 arithmetic cannot hold; use compute='f32'")
        return formats

    @cached_property
    def out(self) -> list[Format]:
        first = FORMAT_OF[self.tensors[0].dtype]
        followed = first if first.is_float and first.bits >= 16 else self.definition.arithmetic
        return [followed if name is None else find_format(name, self.target) for name in self.definition.out]

    @cached_property
    def shape(self) -> Shape:
        """Of the elements that the expression is computed for."""
        shapes = {name: tuple(self.operands[name].shape) for name in self.definition.inputs}
        if not self.definition.products:
            try:
                return tuple(torch.broadcast_shapes(*shapes.values()))
            except RuntimeError:
                listed = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items())
                raise Error(f"the inputs' shapes do not broadcast together: {listed}") from None
        shape = self._product_shape()
        for name, own in shapes.items():
            if len(own) > len(shape) or any(n != 1 and n != m for n, m in zip(own[::-1], shape[::-1], strict=False)):
                raise Error(f"{name} is {list(own)}, which does not broadcast to the result's {list(shape)}")
        return shape

    @property
    def group(self) -> int:
        """How many elements of a row share a scale."""
        return QUANTIZERS[str(self.definition.quantize)] or self.shape[-1]

    @cached_property
    def results(self) -> list[tuple[Shape, torch.dtype]]:
        """The results, then the scales, then the absolute maximum."""
        definition, shape, _ = self.definition, self.shape, self.formats
        results = [(shape, DTYPES[fmt]) for fmt in self.out]
        if definition.quantize:
            if not shape:
                raise Error("quantize shares scales along the last dimension, and these tensors have none; add one")
            *rows, columns = shape
            if self.out[0] is E2M1:
                results[0] = (*rows, (columns + 1) // 2), DTYPES[E2M1]
            groups = 1 if definition.quantize == "token" else (columns + self.group - 1) // self.group
            results.append(((*rows, groups), torch.float8_e8m0fnu if definition.quantize == "mx" else torch.float32))
        return [*results, *[((), torch.float32)] * definition.amax]

    @property
    def stages(self) -> Stages:
        return _stages(self.definition, tuple(self.formats.items()), tuple(self.out))

    def _format(self, name: str, tensor: Tensor, declared: str | None) -> Format:
        if tensor.dtype not in FORMAT_OF or tensor.layout is not torch.strided:
            kind = tensor.dtype if tensor.layout is torch.strided else tensor.layout
            formats = ", ".join(fmt.name for fmt in DTYPES if fmt is not E2M1)
            raise Error(f"{name} is a {kind} tensor; give a dense one in {formats}")
        fmt = FORMAT_OF[tensor.dtype]
        if declared and fmt is not (wanted := find_format(declared, self.target)):
            raise Error(f"{name} is {fmt}, but the operator was made for {wanted}; convert it, or declare {fmt}")
        return fmt

    def _accumulator(self) -> Format:
        a, w = (self._format(name, self.tensors[n], self.definition.dtype) for n, name in enumerate("aw"))
        if not (a.is_fp8 and w.is_fp8 and a.fnuz == w.fnuz) and (a is not w or a not in (F64, F32, F16, BF16, I8)):
            raise Error(f"a is {a} and w is {w}; a linear multiplies two of f16, bf16, f32, f64, i8 or 8-bit floats")
        return {I8: I32, F64: F64}.get(a, F32)

    def _product_shape(self) -> Shape:
        a, w = self.tensors[:2]
        if a.dim() < 1 or w.dim() != 2 or a.shape[-1] != w.shape[1]:
            raise Error(f"a linear computes a @ w.T from [..., K] and [N, K], not {list(a.shape)} and {list(w.shape)}")
        parts = len(self.definition.products)
        if w.shape[0] % parts:
            raise Error(f"w has {w.shape[0]} rows, but a gated linear needs as many for gate as for up: an even number")
        return (*a.shape[:-1], w.shape[0] // parts)


@lru_cache(maxsize=1024)
def _stages(definition: Definition, formats: tuple[tuple[str, Format], ...], out: tuple[Format, ...]) -> Stages:
    arithmetic, format_of = definition.arithmetic, dict(formats)
    inputs = tuple(leaf(Op.INPUT, name, format_of[name]) for name in (*definition.products, *definition.inputs))
    scalars = tuple(leaf(Op.SCALAR, name, format_of[name]) for name in definition.scalars)
    arriving: dict[Node, Node] = {leaf(each.op, each.attr, arithmetic): each for each in (*inputs, *scalars)}
    values = rebuild(definition.values, lambda old, new: convert(arriving[old], arithmetic) if old in arriving else new)
    outputs = [
        Output(value, fmt, definition.stochastic and (fmt.is_fp8 or fmt is BF16))
        for value, fmt in zip(values, out, strict=True)
    ]
    if definition.quantize:
        outputs[0] = Output(values[0], F32)
    elif definition.amax:
        outputs.append(Output(values[0], F32))
    precision = find_precision(definition.precision, arithmetic)
    epilogue = Program(definition.text, inputs, scalars, tuple(outputs), arithmetic, precision, definition.saturate)
    if not definition.quantize:
        return Stages(epilogue)
    return Stages(epilogue, scale_program(definition.quantize, out[0]), code_program(out[0], definition.stochastic))
