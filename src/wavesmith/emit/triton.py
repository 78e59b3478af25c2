"""A program as a Triton function: the compiler's code as inline assembly, on tensors that broadcast together."""

import keyword
from collections.abc import Sequence
from typing import NamedTuple

from wavesmith.errors import Error, excerpt
from wavesmith.formats import BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, F64, I8, I32, U8, Format
from wavesmith.language.graph import Node
from wavesmith.language.program import Program
from wavesmith.ptx.body import Body, word_bits, word_count
from wavesmith.ptx.expand import INDEX, SEED
from wavesmith.ptx.results import cheapest_results
from wavesmith.targets import Feature, Target

_TYPES = {F64: "float64", F32: "float32", F16: "float16", BF16: "bfloat16", I32: "int32", I8: "int8", U8: "uint8"}
_FLOAT8_TYPES = {E4M3FN: "float8e4nv", E5M2: "float8e5", E4M3FNUZ: "float8e4b8", E5M2FNUZ: "float8e5b16"}
_PTX_CONSTRAINTS = {16: "h", 32: "r", 64: "d"}


class _Call(NamedTuple):
    """One use of tl.inline_asm_elementwise."""

    results: Sequence[str]
    types: Sequence[str]
    lines: Sequence[str]
    constraints: Sequence[str]
    arguments: Sequence[str]
    pack: int

    def source(self) -> list[str]:
        return [
            f"{', '.join(self.results)}, = tl.inline_asm_elementwise(",
            '    r"""',
            *(f"    {line}" for line in self.lines),
            '    """,',
            f'    "{",".join(self.constraints)}",',
            f"    [{', '.join(self.arguments)}],",
            f"    dtype=({', '.join(self.types)},),",
            "    is_pure=True,",
            f"    pack={self.pack},",
            ")",
        ]


def triton_function(program: Program, target: Target, name: str = "epilogue", packs: bool = True) -> str:
    """A Python module that defines `name`. It takes the inputs, the scalars and, if it needs them, seed and index.

    Triton wants a tensor's size to be a multiple of the elements in one block of assembly. Without `packs` that is
    one, which serves programs of 32-bit formats only.
    """
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name in ("tl", "triton"):
        raise Error(f"{excerpt(name)} cannot name a Triton function; use a Python identifier such as 'epilogue'")
    names = _parameter_names(program)
    results = [_unused(f"result{number}", names) for number in range(len(program.outputs))]
    body = [f"{names[value]} = {_received(names[value], value.fmt)}" for value in names]
    body += _ptx(program, target, names, results, 2 if packs else 1)
    returned = [_returned(result, output.fmt, target) for result, output in zip(results, program.outputs, strict=True)]
    lines = [
        *(f"# {line}" for line in _contract(program, target, names)),
        "import triton",
        "import triton.language as tl",
        "",
        "",
        "@triton.jit",
        f"def {name}({', '.join(names.values())}):",
        *(f"    {line}" for line in (*body, f"return {', '.join(returned)}")),
    ]
    return "\n".join(lines) + "\n"


def triton_type(fmt: Format, target: Target) -> str:
    """The name in triton.language of a format, or of its bits where Triton has no such type for the target."""
    has_it = target.is_amd or fmt is E5M2 or (fmt is E4M3FN and target.has(Feature.CVT_FP8))
    return _FLOAT8_TYPES[fmt] if fmt.is_fp8 and has_it else _TYPES.get(fmt, "uint8")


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


def _contract(program: Program, target: Target, names: dict[Node, str]) -> list[str]:
    meanings = dict.fromkeys(program.scalars, "a scalar") | {INDEX: "a different number for each element"}
    meanings[SEED] = "a scalar, the seed of stochastic rounding"
    return [
        f"wavesmith: {program.text}",
        f"{target}, {program.arithmetic} arithmetic, precision {program.precision}",
        *(f"{name}: {value.fmt}, {meanings.get(value, 'a tensor')}" for value, name in names.items()),
        *(f"returns {output.fmt}, as tl.{triton_type(output.fmt, target)}" for output in program.outputs),
    ]


def _carrier(fmt: Format) -> str:
    """The type in which a format crosses into and out of assembly."""
    return f"tl.{_TYPES.get(fmt, 'uint8')}"


def _received(name: str, fmt: Format) -> str:
    return f"tl.cast({name}, {_carrier(fmt)}{', bitcast=True' * fmt.is_fp8})"


def _returned(result: str, fmt: Format, target: Target) -> str:
    return f"{result}.to(tl.{triton_type(fmt, target)}, bitcast=True)" if fmt.is_fp8 else result


def _ptx(program: Program, target: Target, names: dict[Node, str], results: list[str], width: int) -> list[str]:
    """Two elements at a time, as they lie in an accumulator. ptxas shares the setup among all the copies."""
    constraints: list[str] = []

    def operands(fmt: Format, prefix: str = "") -> list[str]:
        first = len(constraints)
        constraints.extend([prefix + _PTX_CONSTRAINTS[word_bits(fmt, width)]] * word_count(fmt, width))
        return [f"${number}" for number in range(first, len(constraints))]

    outputs = [operands(output.fmt, "=") for output in program.outputs]
    words = {value: operands(value.fmt) for value in names}
    scalars = {value: (words[value][0], word_bits(value.fmt, width)) for value in names if value.uniform}
    body = Body(cheapest_results(program, target), scalars)
    lines = ["{", *body.setup, *body.group(width, words, outputs), "}"]
    types = [_carrier(output.fmt) for output in program.outputs]
    return _Call(results, types, lines, constraints, list(names.values()), width).source()
