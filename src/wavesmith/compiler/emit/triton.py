"""A program as a Triton function: the compiler's code as inline assembly, on tensors that broadcast together.

Triton hands a block of assembly `pack` elements of each tensor, in registers as full as their type allows.
"""

import keyword
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from wavesmith.compiler.emit.inline import Operand, inline
from wavesmith.compiler.emit.text import as_file, identifier, indented
from wavesmith.compiler.machine.ir import operation
from wavesmith.compiler.optimize.narrow import f32_from_fp8
from wavesmith.compiler.ptx.body import Body, word_bits, word_count
from wavesmith.compiler.ptx.expand import INDEX, SEED
from wavesmith.compiler.ptx.results import cheapest_results
from wavesmith.errors import Error, excerpt
from wavesmith.formats import BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, F64, I8, I32, U8, Format
from wavesmith.fragment import Register
from wavesmith.language.graph import Node, Op, bitcast, convert, leaf, rebuild
from wavesmith.language.program import Program
from wavesmith.targets import Feature, Target

WIDTHS = (1, 2, 4, 8, 16, 32)

_TYPES = {F64: "float64", F32: "float32", F16: "float16", BF16: "bfloat16", I32: "int32", I8: "int8", U8: "uint8"}
_FLOAT8_TYPES = {E4M3FN: "float8e4nv", E5M2: "float8e5", E4M3FNUZ: "float8e4b8", E5M2FNUZ: "float8e5b16"}
_PTX_CONSTRAINTS = {16: "h", 32: "r", 64: "d"}
_SPREAD_BYTES = (0x0C010C00, 0x0C030C02)  # v_perm_b32 selectors: bytes 0 and 1, or 2 and 3, each to a half of its own


def triton_function(
    program: Program, target: Target, name: str = "epilogue", width: int = 8, after_matrix: bool = True
) -> str:
    """A Python module that defines `name`. It takes the inputs, the scalars and, if it needs them, seed and index.

    width: the elements in one block of AMD assembly. PTX takes at most two.
    after_matrix: False promises that the calling kernel has no tl.dot, and saves the waits for one.
    """
    if keyword.iskeyword(identifier(name, "a Triton function")) or name in ("tl", "triton"):
        raise Error(f"{name!r} is reserved in Python or in this module; give the function another name")
    _check_width(program, width)
    width = width if target.is_amd else min(width, 2)
    names = _parameter_names(program)
    results = [_unused(f"result{number}", names) for number in range(len(program.outputs))]
    body = [f"{each} = {_received(each, value.fmt)}" for value, each in names.items()]
    if target.is_amd:
        body += _amdgpu(program, target, names, results, width, after_matrix)
    else:
        body += _ptx(program, target, names, results, width)
    returned = [
        f"{result}.to(tl.{triton_type(output.fmt, target)}, bitcast=True)"
        for result, output in zip(results, program.outputs, strict=True)
    ]
    return as_file(
        [
            *(f"# {line}" for line in _contract(program, target, names, width)),
            *("import triton", "import triton.language as tl", "", "", "@triton.jit"),
            f"def {name}({', '.join(names.values())}):",
            *indented([*body, f"return {', '.join(returned)}"]),
        ]
    )


def triton_type(fmt: Format, target: Target) -> str:
    """The name in triton.language of a format, or of its bits where Triton has no such type for the target."""
    has_it = target.is_amd or fmt is E5M2 or (fmt is E4M3FN and target.has(Feature.CVT_FP8))
    return _FLOAT8_TYPES[fmt] if fmt.is_fp8 and has_it else _TYPES.get(fmt, "uint8")


def least_width(program: Program) -> int:
    """Registers must be full. A fit may compute in pairs of f16."""
    formats = [program.arithmetic, *(each.fmt for each in (*program.inputs, *program.scalars))]
    formats += [output.fmt for output in program.outputs]
    return max(1 + bool(program.precision.tolerance), *(32 // fmt.bits for fmt in formats))


def _check_width(program: Program, width: int) -> None:
    least = least_width(program)
    if width not in WIDTHS or width < least:
        fitting = ", ".join(str(each) for each in WIDTHS if each >= least)
        raise Error(f"this Triton function takes a width of {fitting}, not {excerpt(width)}")


def _parameter_names(program: Program) -> dict[Node, str]:
    wanted = {value: value.attr for value in (*program.inputs, *program.scalars)}
    names: dict[Node, str] = {}
    for value, name in (wanted | ({SEED: "seed", INDEX: "index"} if program.stochastic else {})).items():
        names[value] = _unused(name if name.isascii() and name.isidentifier() else f"argument{len(names)}", names)
    return names


def _unused(name: str, taken: dict[Node, str]) -> str:
    while name == "tl" or name in taken.values():
        name += "_"
    return name


def _contract(program: Program, target: Target, names: dict[Node, str], width: int) -> list[str]:
    meanings = dict.fromkeys(program.scalars, "a scalar") | {INDEX: "a different number for each element"}
    meanings[SEED] = "a scalar, the seed of stochastic rounding"
    return [
        f"wavesmith: {program.text}",
        f"{target}, {program.arithmetic} arithmetic, precision {program.precision}",
        *(f"{name}: {value.fmt}, {meanings.get(value, 'a tensor')}" for value, name in names.items()),
        *(f"returns {output.fmt}, as tl.{triton_type(output.fmt, target)}" for output in program.outputs),
        f"The tensors broadcast together, to a multiple of {width} elements.",
    ]


def _storage(fmt: Format) -> str:
    return f"tl.{_TYPES.get(fmt, 'uint8')}"


def _received(name: str, fmt: Format) -> str:
    """An 8-bit float may come as its own type or as bits."""
    return f"tl.cast({name}, {_storage(fmt)}{', bitcast=True' * fmt.is_fp8})"


@dataclass
class _Assembly:
    """One use of tl.inline_asm_elementwise. Add every result before any argument."""

    pack: int
    results: dict[str, str] = field(default_factory=dict)  # each name's type
    arguments: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)

    def result(self, name: str, kind: str, constraint: str, count: int) -> list[str]:
        self.results[name] = kind
        return self._operands(constraint, count)

    def argument(self, value: str, constraint: str, count: int) -> list[str]:
        self.arguments.append(value)
        return self._operands(constraint, count)

    def _operands(self, constraint: str, count: int) -> list[str]:
        self.constraints += [constraint] * count
        return [f"${number}" for number in range(len(self.constraints) - count, len(self.constraints))]

    def source(self, lines: Sequence[str]) -> list[str]:
        parts = ['r"""', *lines, '""",', f'"{",".join(self.constraints)}",', f"[{', '.join(self.arguments)}],"]
        parts += [f"dtype=({', '.join(self.results.values())},),", "is_pure=True,", f"pack={self.pack},"]
        return [f"({', '.join(self.results)},) = tl.inline_asm_elementwise(", *indented(parts), ")"]


def _ptx(program: Program, target: Target, names: dict[Node, str], results: list[str], width: int) -> list[str]:
    """ptxas sees through the block, and shares its setup among all the copies."""
    block = _Assembly(width)

    def shape(fmt: Format, prefix: str = "") -> tuple[str, int]:
        return prefix + _PTX_CONSTRAINTS[word_bits(fmt, width)], word_count(fmt, width)

    formats = [output.fmt for output in program.outputs]
    outputs = [block.result(name, _storage(fmt), *shape(fmt, "=")) for name, fmt in zip(results, formats, strict=True)]
    words = {value: block.argument(name, *shape(value.fmt)) for value, name in names.items()}
    scalars = {value: (words[value][0], word_bits(value.fmt, width)) for value in names if value.uniform}
    body = Body(cheapest_results(program, target), scalars)
    return block.source(["{", *body.setup, *body.group(width, words, outputs), "}"])


def _amdgpu(
    program: Program, target: Target, names: dict[Node, str], results: list[str], width: int, after_matrix: bool
) -> list[str]:
    """LLVM has no AMD register for Triton's 8-bit vectors (Triton 3.9 then drops the block), so bytes cross wider."""
    aligned = target.plus(Feature.EVEN_TUPLES)  # so that no two f64 operands overlap
    shielded = target.has(Feature.MFMA) and not after_matrix
    code = inline(_with_wide_inputs(program), aligned, width, plain=True, shielded=shielded)
    fragment, block = code.fragment, _Assembly(width)
    places: dict[Register, str] = {}

    def place(registers: Sequence[Register], fmt: Format, operands: Sequence[str]) -> None:
        places.update(zip(registers[:: 2 if fmt is F64 else 1], operands, strict=False))

    halves: dict[Register, list[str]] = {}  # for each register of bytes, the two that they are spread to
    copies: dict[Register, str] = {}  # results whose register was half of an f64 on the way
    in_pairs = {register for each in code.body.operands if len(each.registers) > 1 for register in each.registers}
    for name, port in zip(results, fragment.outputs, strict=True):
        kind, count = _carrier(BF16 if port.fmt.bits == 8 else port.fmt, width)
        operands = block.result(name, kind, "=&v", count)
        if port.fmt.bits == 8:
            halves |= {register: operands[2 * n : 2 * n + 2] for n, register in enumerate(port.registers)}
        elif port.fmt is F64:
            place(port.registers, port.fmt, operands)
        else:
            for register, each in zip(port.registers, operands, strict=True):
                (copies if register in in_pairs else places)[register] = each
    scratch = [each.registers for each in code.body.operands if each.written and each.registers[0] not in places]
    for size, fmt in ((1, I32), (2, F64)):  # temporaries are results that nothing reads
        firsts = [registers[0] for registers in scratch if len(registers) == size]
        for start in range(0, len(firsts), width):
            operands = block.result(_unused(f"scratch{len(block.results)}", names), _storage(fmt), "=&v", width)
            places.update(zip(firsts[start:], operands, strict=False))

    for value, port in zip(names, (*fragment.inputs, *fragment.scalars), strict=False):
        kind, count = _carrier(port.fmt, width)
        argument = f"{names[value]}.to({kind}{', bitcast=True' * (value.fmt.bits > 8)})"
        place(port.registers, port.fmt, block.argument(argument, "v", count))
    if fragment.seed is not None and fragment.index is not None:
        places[fragment.seed] = block.argument(names[SEED], "s", width)[0]
        # The fragment counts up from its first element's index, but a block's elements need not be neighbours.
        places[fragment.index] = block.argument(f"{names[INDEX]} * {width}", "v", width)[0]

    body, extras = code.body, list[Operand]()

    def operand(name: str) -> Register:
        """One that the fragment does not know."""
        register = Register("v", len(extras), "triton")
        places[register] = name
        extras.append(Operand((register,), written=False))
        return register

    constants = [f"tl.full((), {bits:#010x}, tl.int32)" for bits in _SPREAD_BYTES if halves]
    selectors = [operand(block.argument(constant, "v", width)[0]) for constant in constants]
    spreads = [
        operation("v_perm_b32", operand(half), word, word, selector)
        for word, targets in halves.items()
        for half, selector in zip(targets, selectors, strict=True)
    ]
    moves = [operation("v_mov_b32", operand(name), register) for register, name in copies.items()]
    body = replace(body, code=[*body.code, *moves, *spreads], operands=(*body.operands, *extras))
    lines = body.lines([places[each.registers[0]] for each in body.operands])
    block.constraints += ["~{vcc}"] * code.body.clobbers_vcc
    bytewide = [name for name, output in zip(results, program.outputs, strict=True) if output.fmt.bits == 8]
    return [*block.source(lines), *(f"{name} = {name}.to(tl.int8)" for name in bytewide)]


def _carrier(fmt: Format, width: int) -> tuple[str, int]:
    """The type in which `width` elements cross into or out of AMD assembly, and how many operands they take."""
    return ("tl.int16", width // 2) if fmt.bits == 16 else (_storage(fmt), width)


def _with_wide_inputs(program: Program) -> Program:
    """Each 8-bit input or scalar as an i32 that holds its code."""
    wide = {each: leaf(each.op, each.attr, I32) for each in (*program.inputs, *program.scalars) if each.fmt.bits == 8}

    def unpack(original: Node, current: Node) -> Node:
        if original.op is not Op.CONVERT or (source := original.args[0]) not in wide:
            return current
        value = f32_from_fp8(source) if source.fmt.is_fp8 else bitcast(source, I32)
        (value,) = rebuild([value], lambda old, new: wide[source] if old.args == (source,) else new)
        return convert(value, original.fmt)

    return replace(
        program.rebuilt(unpack),
        inputs=tuple(wide.get(each, each) for each in program.inputs),
        scalars=tuple(wide.get(each, each) for each in program.scalars),
    )
