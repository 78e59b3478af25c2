"""A kernel as it is written: its instructions, and the registers still free.

Code is written with no thought for waits or hazards. The hazard pass adds them at the end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from wavesmith.compiler.machine import ir
from wavesmith.compiler.machine.families import family_of
from wavesmith.compiler.machine.ir import Cell, Instruction, Ref
from wavesmith.errors import Error
from wavesmith.fragment import Register
from wavesmith.targets import Feature, Target

_FIRST_BIT = {"v": 0, "a": 256, "s": 512}
SIMDS = 4  # that a workgroup is spread over


@dataclass(frozen=True)
class Regs:
    """Consecutive registers. Indexing and slicing give some of them."""

    file: str
    first: int
    count: int = 1

    def __getitem__(self, which: int | slice) -> "Regs":
        chosen = range(self.first, self.first + self.count)[which]
        return Regs(self.file, chosen) if isinstance(chosen, int) else Regs(self.file, chosen.start, len(chosen))

    def __iter__(self) -> Iterator["Regs"]:
        return (Regs(self.file, self.first + at) for at in range(self.count))

    def split(self, size: int) -> list["Regs"]:
        return [Regs(self.file, self.first + at, min(size, self.count - at)) for at in range(0, self.count, size)]

    @property
    def register(self) -> Register:
        return Register(self.file, self.first)

    @property
    def ref(self) -> Ref:
        return _ref(self.file, self.first, self.count)

    @property
    def mask(self) -> int:
        """One bit for each register, among those of all files."""
        return (1 << self.count) - 1 << _FIRST_BIT[self.file] + self.first


Operand: TypeAlias = Regs | Ref | int | str


@cache
def _ref(file: str, first: int, count: int) -> Ref:
    return Ref(Register(file, first), halves=2 * count)


def _source(operand: Operand) -> Ref | str:
    if isinstance(operand, int):
        return hex(operand) if operand > 4096 else str(operand)
    return operand.ref if isinstance(operand, Regs) else operand


def _cells(regs: Iterable[Regs]) -> list[Cell]:
    return [cell for each in regs for cell in each.ref.cells()]


class OutOfRegisters(Error):
    """A plan needs more registers than a wave has. A more frugal one may fit."""


class Builder:
    def __init__(self, target: Target, waves: int) -> None:
        """A workgroup's `waves` are all resident at once, so those on one SIMD share its VGPRs."""
        self.target, self.family, self.waves = target, family_of(target), waves
        self.waves_on_a_simd = -(-waves // SIMDS)
        self._share = share = self.family.simd_vgprs * 64 // target.wave // self.waves_on_a_simd
        self.sizes = {file: min(target.file_size(file), share) for file in "va"} | {"s": target.sgprs}
        self.arithmetic_target = target  # that the epilogue is compiled for: perhaps the chip, less a feature
        self.instructions: list[Instruction] = []
        self.vcc, self.exec = (Regs(mask.file, 0, target.wave // 32) for mask in (ir.VCC, ir.EXEC))
        self.taken = 0
        self.used = dict.fromkeys("vas", 0)
        self.lds_bytes = 0  # that the code after a GEMM's loop needs
        self._labels = 0

    def resident_groups(self, spared: int = 0) -> int:
        """How many workgroups a SIMD has room for, with the VGPRs that are used so far, less `spared`."""
        pooled = self.used["a"] * self.target.has(Feature.EVEN_TUPLES)
        return self._share // max(self.used["v"] - spared + pooled, self.used["a"])

    def new(self, file: str, count: int = 1, align: int = 0) -> Regs:
        """The lowest free registers. A tuple is aligned as every chip and instruction accepts."""
        lowest = Regs(file, 0, count).mask
        for first in range(0, self.sizes[file] - count + 1, align or min(1 << (count - 1).bit_length(), 4)):
            if not lowest << first & self.taken:
                return self.claim(Regs(file, first, count))
        owner = f"each of {self.waves} waves" if self.sizes[file] < self.target.file_size(file) else "a wave"
        raise OutOfRegisters(f"more than the {self.sizes[file]} {file.upper()}GPRs of {owner}")

    def staged(self, count: int = 1) -> Regs:
        """VGPRs that compiled code can be moved onto: its pairs stay even, and VOPD's operands in their banks."""
        return self.new("v", count, align=4 if count > 2 or self.target.has(Feature.VOPD) else 2)

    def claim(self, regs: Regs) -> Regs:
        self.taken |= regs.mask
        self.used[regs.file] = max(self.used[regs.file], regs.first + regs.count)
        if regs.file == "a" and self.target.has(Feature.EVEN_TUPLES):  # the two files share one pool
            self.sizes["v"] = min(self.sizes["v"], (self._share - self.used["a"]) // 8 * 8)
        return regs

    def free(self, *regs: Regs) -> None:
        for each in regs:
            self.taken &= ~each.mask

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Afterwards, the same registers are free as before."""
        taken = self.taken
        yield
        self.taken = taken

    def emit(self, opcode: str, *operands: Operand, results: int = 1, after: str = "") -> None:
        """The first `results` operands are written, and the others read. Text names what needs no tracking."""
        sources = list(map(_source, operands))
        written = [each for each in sources[:results] if isinstance(each, Ref)]
        dst, carry = (*written, None, None)[:2]
        instruction = Instruction(opcode, dst, tuple(sources[len(written) :]), modifiers=after, carry=carry)
        self.instructions.append(instruction.linked())

    def value(self, opcode: str, *sources: Operand) -> Regs:
        """One instruction's 32-bit result, in a new register."""
        result = self.new(opcode[0])
        self.emit(opcode, result, *sources)
        return result

    def block(self, code: Sequence[Instruction], reads: Iterable[Regs], writes: Iterable[Regs]) -> None:
        """VALU code from elsewhere. One wait, at its start, serves all of it."""
        self.instructions += [ir.later(ir.ANY_VALU, _cells(reads), _cells(writes)), *code]

    def captured(self, write: Callable[[], object]) -> list[Instruction]:
        """What `write` emits, kept out of the kernel so that it can be placed later."""
        start = len(self.instructions)
        write()
        captured = self.instructions[start:]
        del self.instructions[start:]
        return captured

    def need(self, *regs: Regs) -> None:
        """Wait here, once, for loads that would else be waited for one by one."""
        self.instructions.append(ir.later("text", _cells(regs)))

    def comment(self, text: str) -> None:
        self.instructions.append(ir.text(f"// {text}"))

    def label(self, name: str) -> None:
        self.instructions.append(ir.label(name))

    def new_label(self, stem: str) -> str:
        self._labels += 1
        return f".L{stem}{self._labels}"

    def branch(self, condition: str, label: str) -> None:
        """`condition` is scc0, scc1, vccz, vccnz or execz."""
        self.emit(f"s_cbranch_{condition}", label)

    @contextmanager
    def skipped_if(self, condition: str, stem: str = "skip") -> Iterator[None]:
        label = self.new_label(stem)
        self.branch(condition, label)
        yield
        self.label(label)

    def end(self) -> None:
        self.emit("s_endpgm")
