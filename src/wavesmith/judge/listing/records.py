"""What a listing holds. All of it is read from `Listing.text`, so that text and a target are enough to save."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from wavesmith.judge.families import Facts, facts_of
from wavesmith.source import where
from wavesmith.targets import Target

RAW = ".long"  # the opcode given to data that lies among instructions


@dataclass(frozen=True, slots=True)
class Operand:
    """A register range, a constant or a name, with the modifiers written around it."""

    text: str  # without modifiers: "v[0:1]", "vcc_lo", "0x3f800000", "-0.5", "off", a branch's label
    file: str = ""  # "v", "a", "s" or "ttmp" for numbered registers
    first: int = 0
    count: int = 0
    half: str = ""  # "l" or "h" on a true16 register
    neg: bool = False
    abs: bool = False
    sext: bool = False
    label: str = ""  # the label that a literal was worked out from; `text` holds the number


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str  # without the encoding's suffix
    suffix: str  # "e32", "e64", "sdwa", "dpp", "e64_dpp" or ""
    operands: tuple[Operand, ...]
    modifiers: dict[str, str]  # {"op_sel": "[0,1]", "clamp": "", "vmcnt": "0"}
    text: str
    line: int  # in the user's own file; for a macro's instructions, the line that uses the macro
    size: int  # bytes
    dual: "Instruction | None" = None  # the Y half of a VOPD pair; both opcodes keep their v_dual_ prefix
    address: int = 0
    file: str = ""  # "" for text that came with no name
    macro: str = ""  # where in a macro's body it is written, as "file:line"
    immediate: int = 0  # the encoding's low 16 bits: all the fields of a wait, an s_nop or a hwreg()

    @property
    def place(self) -> str:
        return where(self.file, self.line)

    @property
    def branch_address(self) -> int:
        """Where a branch that counts words goes."""
        return self.address + 4 + 4 * ((self.immediate ^ 0x8000) - 0x8000)


@dataclass(frozen=True)
class Section:
    name: str
    address: int
    content: bytes


@dataclass(frozen=True)
class Kernel:
    name: str
    entry: int  # the index of its first instruction
    descriptor: dict[str, int]  # every .amdhsa_ value, defaults included, without the prefix: {"next_free_vgpr": 8}
    metadata: dict[str, Any]  # its item of amdhsa.kernels, keys as written (".args"); empty if there is none


@dataclass(frozen=True)
class Listing:
    target: Target
    instructions: tuple[Instruction, ...]  # by rising address; the first code section starts at 0
    labels: dict[str, int]  # the index of the instruction that follows
    text: str  # as LLVM printed it
    kernels: dict[str, Kernel] = field(default_factory=dict)
    addresses: dict[str, int] = field(default_factory=dict)  # of every label, in code or data
    sections: tuple[Section, ...] = ()  # of data; debugging sections are left out
    xnack: bool = False  # .amdgcn_target lets memory instructions be replayed after a page fault
    xnack_on: bool = False  # it even demands that
    compiled: bool = False  # LLVM's code generator wrote it
    may_be_empty: bool = False  # having no instruction is no sign of a mistake

    @cached_property
    def facts(self) -> Facts:
        return facts_of(self.target)

    def index_at(self, address: int) -> int:
        """The first instruction at or after `address`. Alignment leaves gaps, which the assembler fills with s_nop."""
        return bisect_left(self._starts, address)

    def branch_target(self, instruction: Instruction) -> int:
        """Where a branch or s_call goes, as an index."""
        operand = instruction.operands[-1]
        if operand.text in self.labels:
            return self.labels[operand.text]
        return self.index_at(instruction.branch_address)

    @cached_property
    def _starts(self) -> list[int]:
        return [instruction.address for instruction in self.instructions]
