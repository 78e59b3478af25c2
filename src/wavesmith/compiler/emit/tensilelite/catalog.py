"""TensileLite's activations and data types, as rows. Source: its Activation.py, Activation.hpp and DataType.py."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from wavesmith.errors import Error, choose, excerpt, unknown
from wavesmith.formats import BF16, F16, F32, F64, I8, I32, Format, find_format
from wavesmith.language.program import Program, make_program
from wavesmith.targets import AMD_TARGETS, Target

NUMBERINGS = ("current", "old")
SETS = ("all", "hipblaslt_all")
PARAMETERS = ("alpha", "beta")


class DataType(NamedTuple):
    char: str
    name: str
    number: int  # only those below 9 are the same in every release
    fmt: Format
    device: str


DATA_TYPES = (
    DataType("S", "single", 0, F32, "float"),
    DataType("D", "double", 1, F64, "double"),
    DataType("H", "half", 4, F16, "tensile_half"),
    DataType("I", "int32", 6, I32, "int32_t"),
    DataType("B", "bfloat16", 7, BF16, "tensile_bfloat16"),
    DataType("I8", "int8", 8, I8, "int8_t"),
)


@dataclass(frozen=True)
class Activation:
    name: str
    expression: str
    types: str
    current: int | None
    old: int | None
    in_hipblaslt: tuple[str, ...] = ()  # under these numberings
    is_gradient: bool = False
    saturating: str = ""  # where it keeps its own result within i8

    @property
    def title(self) -> str:
        return self.name.capitalize()

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for name in PARAMETERS if re.search(rf"\b{name}\b", self.expression))

    def number(self, numbering: str) -> int | None:
        return self.current if numbering == "current" else self.old

    def program(self, kind: DataType, target: Target, precision: object, saturate: bool = False) -> Program:
        text = (self.saturating if saturate else "") or self.expression
        return make_program(text, target, compute=kind.fmt, scalars=self.parameters, precision=precision)


NONE = Activation("none", "x", "H S D B I I8", 0, 0, NUMBERINGS)
ACTIVATIONS = (
    NONE,
    Activation("abs", "abs(x)", "H S D B I", 1, 1, saturating="abs(clamp(x, -127, 127))"),
    Activation("clippedrelu", "clipped_relu(x, alpha, beta)", "H S D I", 2, 2),
    Activation("gelu", "gelu(x)", "H S", 3, 3, NUMBERINGS),
    Activation("leakyrelu", "leaky_relu(x, alpha)", "H S D I", 4, 4),
    Activation("relu", "relu(x)", "H S D I", 5, 5, NUMBERINGS, saturating="clamp(x, 0, 127)"),
    Activation("sigmoid", "sigmoid(x)", "H S", 6, 6, ("current",)),
    Activation("tanh", "beta * tanh(alpha * x)", "H S", 7, 7),
    Activation("dgelu", "dgelu(x)", "S", 8, 8, NUMBERINGS, is_gradient=True),
    Activation("drelu", "drelu(x)", "S", 9, None, ("current",), is_gradient=True),
    Activation("geluscaling", "gelu(x) * alpha", "H S", 10, 9),
    Activation("silu", "silu(x)", "H S", 11, 10, ("current",)),
    Activation("swish", "swish(x, alpha)", "H S", 12, None),
    Activation("clamp", "clamp(x, alpha, beta)", "H S D I", 13, None, ("current",)),
)
EXP = Activation("exp", "exp(x)", "H S", None, None)  # the host's tests ask for it by name, and no set holds it
BY_NAME = {each.name: each for each in (*ACTIVATIONS, EXP)}
_DIRECTIONS = {"normal": False, "0": False, "gradonly": True, "1": True, "both": None, "2": None}
_BY_SPELLING = {name.replace("_", ""): name for name in (*(each.name for each in ACTIVATIONS), *SETS)}


def find_data_type(given: object) -> DataType:
    """By TensileLite's character, name or DataType object, or by any name of the format."""
    text = str(given.toChar() if hasattr(given, "toChar") else given).strip().lower()
    for kind in DATA_TYPES:
        if text in (kind.char.lower(), kind.name):
            return kind
    try:
        fmt = find_format(given, AMD_TARGETS[-1])
        return next(kind for kind in DATA_TYPES if kind.fmt is fmt)
    except (Error, StopIteration):
        choices = ", ".join(f"{kind.fmt} ({kind.char})" for kind in DATA_TYPES)
        raise Error(f"TensileLite computes no activation in {excerpt(text)}; choose from {choices}") from None


def find_name(given: object, with_exp: bool = False) -> str:
    """An activation's or a set's name, in any letter case and with or without separators."""
    spelling = "".join(letter for letter in str(given).lower() if letter not in "_- ")
    if with_exp and spelling == EXP.name:
        return spelling
    if spelling not in _BY_SPELLING:
        raise unknown("activation", given, _BY_SPELLING.values())
    return _BY_SPELLING[spelling]


def find_numbering(given: object) -> str:
    return choose("numbering", given, NUMBERINGS)


def find_direction(given: object) -> bool | None:
    """From an ActivationType.Export, its name or its number: whether it means gradients. None is both."""
    direction = str(getattr(given, "name", given)).lower()
    if direction not in _DIRECTIONS:
        raise Error(f"exportType is NORMAL, GRADONLY or BOTH, not {excerpt(given)}")
    return _DIRECTIONS[direction]


def find_one(given: object, kind: DataType, numbering: str) -> Activation:
    name = find_name(given, with_exp=True)
    if name in SETS:
        raise Error(f"this takes one activation, not {name}; for a set, use getRoutines and getDispatch")
    return members(name, kind, None, numbering)[0]


def members(name: str, kind: DataType, gradient: bool | None, numbering: str) -> list[Activation]:
    """What `name` stands for, in the order of the numbers. A `gradient` of None takes both directions."""
    if name in SETS:
        return [
            each
            for each in ACTIVATIONS
            if kind.char in each.types.split()
            and each.number(numbering) is not None
            and gradient in (None, each.is_gradient)
            and (name == "all" or numbering in each.in_hipblaslt)
        ]
    one = BY_NAME[name]
    if kind.char not in one.types.split():
        types = ", ".join(str(each.fmt) for each in DATA_TYPES if each.char in one.types.split())
        raise Error(f"TensileLite has no {name} in {kind.fmt}; compute in {types}")
    if one.number(numbering) is None and one is not EXP:
        raise Error(f"the {numbering} numbering has no {name}; use the current one")
    if gradient and not one.is_gradient:
        raise Error(f"{name} is not a gradient; name dgelu, drelu or all, or drop the gradient option")
    return [one]


def nonempty_members(name: str, kind: DataType, gradient: bool | None, numbering: str) -> list[Activation]:
    found = members(name, kind, gradient, numbering)
    if not found:
        raise Error(f"TensileLite has no gradient in {kind.fmt}; compute in f32")
    return found
