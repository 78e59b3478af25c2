"""What a user calls a kernel: one launch or several, in one code object, with the workspace that lies between them.

Every launch takes the same arguments: the operation's, and then the workspace's tensors.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from wavesmith.compiler.kernels import abi
from wavesmith.compiler.kernels.abi import Argument, Built, OffsetOf
from wavesmith.compiler.kernels.views import slots
from wavesmith.compiler.machine.ir import Instruction
from wavesmith.compiler.machine.opcodes import Unit
from wavesmith.compiler.machine.printing import print_lines
from wavesmith.language.operation import Operation
from wavesmith.language.shapes import ALL, ELEMENT
from wavesmith.language.tensors import Tensor
from wavesmith.targets import Feature, Target

_S_NOP, _S_CODE_END = 0xBF800000, 0xBF9F0000
_STRIDES = (".stride", ".k_stride", ".batch_stride")


@dataclass(frozen=True)
class Step:
    built: Built
    names: Mapping[str, str] = field(default_factory=dict)  # the chain's name for its tensors, where that is another

    def argument(self, name: str) -> str:
        suffix = next((each for each in _STRIDES if name.endswith(each) and name not in self.names), "")
        tensor = name.removesuffix(suffix)
        return self.names.get(tensor, tensor) + suffix


@dataclass(frozen=True)
class Scratch:
    """A tensor that one launch writes and a later one reads. What it holds at first does not matter."""

    tensor: Tensor
    grouped: bool = False  # `batch` counts the experts, which share the rows

    def shape(self, m: int, n: int, batch: int) -> tuple[int, int, int]:
        """Its batch stride is that between layers."""
        rows, columns = stored_shape(self.tensor, m, n)
        if self._has_slots:
            rows = slots(m, self.tensor.extent.rows, batch)
        return (batch if self._has_batches else 1) * self.tensor.layers, rows, columns

    def describe(self) -> str:
        (rows, columns), layers = _counts(self.tensor.extent), self.tensor.layers
        batches = _times("E" if self.grouped else "batch", layers) if self._has_batches else layers
        shape = f"[{batches}, {_slots(self.tensor.extent.rows) if self._has_slots else rows}, {columns}]"
        return shape + ", summed" * (bool(self.tensor.like) and not self.grouped)

    @property
    def _has_batches(self) -> bool:
        return not self.grouped or self.tensor.extent.rows == ALL

    @property
    def _has_slots(self) -> bool:
        """Each expert has its own partial sums of columns."""
        return self.grouped and self.tensor.extent.rows > 1


def stored_shape(tensor: Tensor, m: int, n: int) -> tuple[int, int]:
    rows, columns = (-(-size // own) if own else 1 for size, own in zip((m, n), tensor.extent, strict=True))
    return rows, columns


@dataclass(frozen=True)
class Chain:
    operation: Operation  # as the user asked for it
    steps: tuple[Step, ...]
    workspace: tuple[Scratch, ...] = ()

    @property
    def launches(self) -> list[Built]:
        return [step.built for step in self.steps]

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        return abi.lay_out(self.operation, [each.tensor for each in self.workspace])

    def workspace_bytes(self, m: int, n: int, batch: int) -> int:
        return sum(math.prod(each.shape(m, n, batch)) * each.tensor.size for each in self.workspace)

    @cached_property
    def asm(self) -> str:
        target, size = self.operation.target, max(each.offset + each.size for each in self.arguments.values())
        lines = [*self._header(), f'.amdgcn_target "amdgcn-amd-amdhsa--{target}"', ".amdhsa_code_object_version 5"]
        lines.append(".text")
        for number, step in enumerate(self.steps):
            lines += self._function(step, f"_{number}" if number else "")
        lines += [*_padding(target), '.section .rodata,"a",@progbits']
        for built in self.launches:
            fields = (f"    .amdhsa_{key} {value}" for key, value in abi.descriptor(built, size).items())
            lines += [".p2align 6", f".amdhsa_kernel {built.name}", *fields, ".end_amdhsa_kernel"]
        lines += [".amdgpu_metadata", "---", "amdhsa.version: [1, 2]", f"amdhsa.target: amdgcn-amd-amdhsa--{target}"]
        lines.append("amdhsa.kernels:")
        for built in self.launches:
            fields = (f"    .{key}: {value}" for key, value in abi.metadata(built, size).items())
            lines += [
                f'  - .name: !str "{built.name}"',
                *fields,
                "    .args:",
                *map(_declared, self.arguments.values()),
            ]
        return "\n".join([*lines, "...", ".end_amdgpu_metadata", ""])

    def _function(self, step: Step, suffix: str) -> list[str]:
        """`suffix` keeps its labels apart from the others'."""

        def linked(instruction: Instruction) -> Instruction:
            unit, sources = instruction.row.unit, instruction.sources
            if unit in (Unit.LABEL, Unit.BRANCH) and str(sources[0]).startswith(".L"):
                return replace(instruction, sources=(f"{sources[0]}{suffix}",))
            if sources and isinstance(sources[-1], OffsetOf):
                name = step.argument(sources[-1])  # a vector that is taken as one row has no stride, and needs none
                offset = (self.arguments.get(name) or self.arguments[name.replace(".stride", ".batch_stride")]).offset
                return replace(instruction, sources=(*sources[:-1], str(offset)))
            return instruction

        instructions = list(map(linked, step.built.instructions))
        printed = zip(instructions, print_lines(instructions, self.operation.target), strict=True)
        body = [line if each.opcode == "label" else f"    {line}" for each, line in printed]
        symbol, end = f'"{step.built.name}"', f".Lend{suffix}"  # quoted, since it may be a word of the assembler's own
        opening = [f".protected {symbol}", f".globl {symbol}", ".p2align 8", f".type {symbol},@function"]
        return [*opening, f"{symbol}:", *body, f"{end}:", f".size {symbol}, {end} - {symbol}"]

    def _read_late(self) -> list[str]:
        """The matrices that a launch reads after an earlier one has stored a result."""
        results = {each.name for each in self.operation.outputs if not each.is_vector}
        read: set[str] = set()
        has_stored = False
        for step in self.steps:
            own = step.built.operation
            if has_stored:
                read.update(step.argument(each.name) for each in own.inputs.values())
            has_stored |= any(step.argument(each.name) in results for each in own.outputs)
        return [each.name for each in self.operation.inputs.values() if each.name in read and each.extent == ELEMENT]

    def _header(self) -> list[str]:
        operation, program, target = self.operation, self.operation.program, self.operation.target
        rows = [("target", f"{target}, wave{target.wave}")]
        for built in self.launches:
            if product := built.operation.product:
                plan = f"tile {'x'.join(map(str, built.tile))}, {built.stages} stage{'s' * (built.stages > 1)} in LDS"
                ranges = f", K in {product.split} ranges" * (product.split > 1)
                rows.append(("product", f"{product.describe()}; {plan}{ranges}"))
        rows.append(("precision", f"{program.precision}, in {program.arithmetic} arithmetic"))
        rows += [("rounding", program.rounding)] if program.rounding in ("away", "zero") else []
        rows += [("quantize", operation.quantizer.name)] if operation.quantizer else []
        for built in self.launches:
            (x, y), z = _counts(built.tile), _times("E" if operation.grouped else "batch", built.layers)
            if built.teams:
                x = f"ceil(M / (t * {built.teams.strip}))" if built.teams.strip > 1 else "ceil(M / t)"
            if built.operation.grouped and built.tile[0]:
                x, z = _slots(built.tile[0]), str(built.layers)
            name = f"{built.name}: " if len(self.steps) > 1 else ""
            rows.append(("launch", f"{name}({x}, {y}, {z}) workgroups of {built.threads} threads, no dynamic LDS"))
            rows += [("", built.teams.describe())] if built.teams else []
        rows += [("argument", f"{each.offset:>4}  {each.type:<10}{each.name}") for each in self.arguments.values()]
        rows += [("workspace", f"{each.tensor.name} is {each.describe()}") for each in self.workspace]
        assumptions = dict.fromkeys(each for built in self.launches for each in built.assumptions)
        rows += [("assumes", assumption) for assumption in assumptions]
        rows += [("assumes", f"no result overlaps {name}, since a later launch reads it") for name in self._read_late()]
        rows += [("amax", "set it to 0 before the launch")] if operation.amax else []
        return [f"// wavesmith: {program.text}", *(f"// {name:<11}{text}" for name, text in rows)]


def _counts(extent: tuple[int, ...]) -> list[str]:
    """How many such parts lie along each axis."""
    return [{0: "1", 1: axis}.get(own, f"ceil({axis} / {own})") for axis, own in zip("MN", extent, strict=False)]


def _slots(rows: int) -> str:
    return f"floor(M / {rows}) + E"


def _times(name: str, count: int) -> str:
    return f"{name} * {count}" if count > 1 else name


def _declared(argument: Argument) -> str:
    kind = "global_buffer, .address_space: global" if argument.type.endswith("*") else "by_value"
    place = f".offset: {argument.offset}, .size: {argument.size}"
    return f"      - {{.name: !str {json.dumps(argument.name)}, {place}, .value_kind: {kind}}}"


def _padding(target: Target) -> list[str]:
    """Instructions are fetched ahead, past the end of the code."""
    if target.has(Feature.WAVE32):
        return [f".p2alignl 7, {_S_CODE_END:#x}", f".fill 96, 4, {_S_CODE_END:#x}"]
    return [f".p2alignl 6, {_S_NOP:#x}", f".fill 256, 4, {_S_NOP:#x}"] * target.has(Feature.EVEN_TUPLES)
