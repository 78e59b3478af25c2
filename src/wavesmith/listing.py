"""LLVM's listing as records. The emulator and the checker read these, never the compiler's own structures."""

import re
from dataclasses import dataclass
from functools import lru_cache

from wavesmith import toolchain
from wavesmith.targets import Target


@dataclass(frozen=True, slots=True)
class Operand:
    """A register range, a constant or a name, with the modifiers written around it."""

    text: str  # without modifiers: "v[0:1]", "vcc_lo", "0x3f800000", "-0.5", "off", a label
    file: str = ""  # "v", "a", "s" or "ttmp" for numbered registers
    first: int = 0
    count: int = 0
    half: str = ""  # "l" or "h" on a true16 register
    neg: bool = False
    abs: bool = False
    sext: bool = False


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str  # without the encoding's suffix
    suffix: str  # "e32", "e64", "sdwa", "dpp", "e64_dpp" or ""
    operands: tuple[Operand, ...]
    modifiers: dict[str, str]  # {"op_sel": "[0,1]", "clamp": "", "vmcnt": "0"}
    text: str
    line: int  # in the user's own file
    size: int  # bytes
    dual: "Instruction | None" = None  # the Y half of a VOPD pair; both opcodes keep their v_dual_ prefix


@dataclass(frozen=True)
class Listing:
    target: Target
    instructions: tuple[Instruction, ...]
    labels: dict[str, int]  # the index of the instruction that follows
    text: str  # as LLVM printed it


_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)(?:\.([lh]))?|\[(\d+):(\d+)\])")
_WORD = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\))+,?")
_SUFFIX = re.compile(r"_(e64_dpp|e32|e64|sdwa|dpp)$")
_COUNTER = re.compile(r"(\w+cnt|depctr_\w+)\((\w+)\)")


def assemble(source: str, target: Target) -> Listing:
    return read_listing(toolchain.print_listing(source, target), target)


def read_listing(text: str, target: Target) -> Listing:
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    line = 0
    for row in text.splitlines():
        code, _, comment = (part.strip() for part in row.partition(";"))
        if code.startswith(".loc\t"):
            line = int(code.split()[2])
        elif code.endswith(":"):
            labels[code[:-1]] = len(instructions)
        elif comment.startswith("encoding:"):
            size = comment.count(",") + 1
            first, _, second = code.partition(" :: ")
            dual = Instruction(*_fields(second), second, line, 0) if second else None
            instructions.append(Instruction(*_fields(first), code, line, size, dual))
    return Listing(target, tuple(instructions), labels, text)


def _fields(code: str) -> tuple[str, str, tuple[Operand, ...], dict[str, str]]:
    mnemonic, *words = _WORD.findall(code)
    suffix = _SUFFIX.search(mnemonic)
    operands: list[Operand] = []
    modifiers: dict[str, str] = {}
    expects_operand = True
    for word in words:
        if counter := _COUNTER.fullmatch(word):
            modifiers[counter[1]] = counter[2]
        elif expects_operand:
            operands.append(_operand(word.rstrip(",")))
        else:
            name, _, value = word.partition(":")
            modifiers[name] = value
        expects_operand = word.endswith(",")
    return _SUFFIX.sub("", mnemonic), suffix[1] if suffix else "", tuple(operands), modifiers


@lru_cache(maxsize=4096)
def _operand(text: str) -> Operand:
    neg = text.startswith("neg(") or (text.startswith("-") and not text[1:2].isdigit())
    if neg:
        text = text[4:-1] if text.startswith("neg(") else text[1:]
    sext, absolute = text.startswith("sext("), text.startswith("|")
    text = text[5:-1] if sext else text.strip("|")
    register = _REGISTER.fullmatch(text)
    if register is None:
        return Operand(text, neg=neg, abs=absolute, sext=sext)
    file, single, half, first, last = register.groups()
    start, count = (int(single), 1) if single else (int(first), int(last) - int(first) + 1)
    return Operand(text, file, start, count, half or "", neg, absolute, sext)
