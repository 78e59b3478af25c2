"""What every printed form does to text: check names, split off comments, and put chips with equal code together."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from wavesmith.errors import Error, excerpt
from wavesmith.targets import Target

Code = TypeVar("Code", bound=Hashable)

_VGPR = r"(?:v\d+|v\[[^]]*\]|%\d+)(?:\.[lh])?"
_PLAIN = r"(?!neg\(|-[vs%])[^,|]+"  # the 32-bit encodings have no modifiers
_SHORT_COMPARE = re.compile(rf"(v_cmp_\w+?)(?:_e32)? vcc(?:_lo)?, ({_PLAIN}, {_VGPR})")
_SHORT_SELECT = re.compile(rf"(v_cndmask_b32)(?:_e32)? ({_VGPR}, {_PLAIN}, {_VGPR}), vcc(?:_lo)?")


def identifier(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,199}", name, re.ASCII):
        raise Error(f"{excerpt(name)} cannot name {what}; use up to 200 letters, digits and _, and no digit first")
    return name


def split_note(line: str) -> tuple[str, str]:
    """An instruction, and the comment after it."""
    code, _, note = line.partition("//")
    return code.strip(), note.strip()


def instructions(text: str) -> list[str]:
    return [code for code, _ in map(split_note, text.splitlines()) if code]


def with_implicit_vcc(instruction: str) -> str:
    """The 32-bit encodings need not name VCC, and then assemble in both wave sizes."""
    found = _SHORT_COMPARE.fullmatch(instruction) or _SHORT_SELECT.fullmatch(instruction)
    return f"{found[1]}_e32 {found[2]}" if found else instruction


def indented(lines: Iterable[str], by: str = "    ") -> list[str]:
    return [by + line if line and not line.startswith("#") else line for line in lines]


def as_file(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def by_code(targets: Iterable[Target], code_for: Callable[[Target], Code]) -> dict[Code, list[Target]]:
    """Each distinct piece of code, with the chips that get it."""
    groups: dict[Code, list[Target]] = {}
    for target in targets:
        groups.setdefault(code_for(target), []).append(target)
    return groups
