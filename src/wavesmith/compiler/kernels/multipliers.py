"""The instruction that multiplies, on each chip, and how it spreads its matrices over a wave's lanes.

Every product is 16 × 16: in the timing rows 32 × 32 is no faster, and a wave's block reads as much of LDS either way.

A lane's `row` is lane % 16, and its `group` lane // 16. W is the instruction's first matrix, so that a lane ends up
with one row of the result, and with `items` of its columns. Which k a lane holds does not matter, as long as both
factors and their scales agree. The emulator has its own copy of these layouts on purpose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from wavesmith.compiler.kernels import mac
from wavesmith.compiler.kernels.builder import Builder, Operand, Regs
from wavesmith.compiler.kernels.isa import WIDEST
from wavesmith.compiler.machine.families import Lanes, Product, Row, family_of
from wavesmith.compiler.machine.ir import Instruction
from wavesmith.errors import Error
from wavesmith.formats import BF16, E2M1, F16, F32, I8, Format, own_fp8
from wavesmith.language.product import SCALINGS, Scaling
from wavesmith.targets import AMD_TARGETS, Target

SIDE = 16
CHUNKS = (2, 4, 8)  # of 16 bytes, in a row of a tile
_F8F6F4_CODES = {"fp8": 0, "bf8": 1, "fp4": 4}


class Place(NamedTuple):
    """In one factor's tile."""

    row: int
    byte: int  # along K


@dataclass(frozen=True)
class Multiplier:
    """Matrix cores. An operand is what a lane holds of 16 rows of one factor, for one step along K."""

    target: Target
    product: Product
    formats: tuple[Format, Format]  # of A and W
    scaling: Scaling | None = None  # A's. W's has the same format, and the same length along K

    @cached_property
    def family(self) -> Row:
        return family_of(self.target)

    @property
    def groups(self) -> int:
        return self.target.wave // SIDE

    @property
    def items(self) -> int:
        return SIDE // self.groups

    @property
    def spread(self) -> int:
        """Over how many groups K is spread."""
        return 1 if self.family.lanes is Lanes.INTERLEAVED else self.groups

    @property
    def scales_sums(self) -> bool:
        """The VALU applies the scales, to the sum of each step."""
        return self.scaling is not None and self.scaling.fmt is F32

    @cached_property
    def step(self) -> int:
        """In elements of K: at least one instruction, one whole read, and one group of f32 scales."""
        group = self.scaling.extent.columns if self.scaling else 0
        return max(self.product.depth, self.spread * WIDEST * 8 // self.formats[0].bits, group)

    @property
    def issues(self) -> int:
        """Instructions in a step, for each accumulator."""
        return self.step // self.product.depth

    @property
    def depths(self) -> list[int]:
        """That a tile may have."""
        depths = (chunks * WIDEST * 8 // max(each.bits for each in self.formats) for chunks in CHUNKS)
        return [depth for depth in depths if depth >= self.step]

    def bytes_of(self, is_w: bool, depth: int) -> int:
        return depth * self.formats[is_w].bits // 8

    def column(self, group: int, item: int) -> int:
        """The row of W's operand whose product a lane holds."""
        if self.family.lanes is Lanes.INTERLEAVED:
            return item * self.groups + group
        if self.family.lanes is Lanes.RUNS_BY_HALF_WAVE and self.groups == 4:
            group = group >> 1 | (group & 1) << 1
        return group * self.items + item

    def holder(self, column: int) -> tuple[int, int]:
        """The group and the item: the inverse of `column`."""
        holders = ((group, item) for group in range(self.groups) for item in range(self.items))
        return next(holder for holder in holders if self.column(*holder) == column)

    def own(self, is_w: bool, lane: int, steps: int) -> Place:
        """Where a lane's first operand starts."""
        return Place(lane % SIDE, lane // SIDE % self.spread * WIDEST * (steps if self._joins_steps else 1))

    def operands(self, is_w: bool, rows: int, steps: int) -> list[list[Place]]:
        """Step by step: for each four registers of each operand, where they come from, past the lane's `own`."""
        size = self.bytes_of(is_w, self.step)
        stride = WIDEST if self._joins_steps else size
        return [
            [Place(row, step * stride + byte) for row in together for byte in range(0, size, self.spread * WIDEST)]
            for step in range(steps)
            for together in self._operand_rows(is_w, rows)
        ]

    def multiply(self, code: Builder, sums: Sequence[Regs], a: Regs, w: Regs, issue: int) -> None:
        """`sums` has the accumulators of each 16 rows of this operand of A."""
        self.multiply_onto(code, sums[0], sums[0], a, w, issue)

    def multiply_onto(self, code: Builder, result: Regs, addend: Operand, a: Regs, w: Regs, issue: int) -> None:
        w, a = (operand.split(operand.count // self.issues)[issue] for operand in (w, a))
        code.emit(self.product.opcode, result, w, a, addend, after=self.product.modifiers)

    def multiply_scaled(self, code: Builder, sums: Regs, a: Regs, w: Regs, scales: Sequence[Regs], step: int) -> None:
        """A's and W's `scales` have a byte for each step."""
        byte = f"op_sel:[{step},{step},0] op_sel_hi:[0,0,0]"
        code.emit(self.product.opcode, sums, w, a, sums, *reversed(scales), after=f"{byte} {self.product.modifiers}")

    @property
    def _joins_steps(self) -> bool:
        """A lane takes neighbouring blocks of fp4 in a tile's steps, so that one read fetches all their scales."""
        return set(self.formats) == {E2M1}

    def _operand_rows(self, is_w: bool, rows: int) -> list[list[int]]:
        return [[row] for row in range(0, rows, SIDE)]


@dataclass(frozen=True)
class VectorMultiplier(Multiplier):
    """The vector ALU. A lane reads each row that it needs for itself, and one block takes all its rows of A."""

    @property
    def spread(self) -> int:
        return 1

    def column(self, group: int, item: int) -> int:
        return item * self.groups + group

    def own(self, is_w: bool, lane: int, steps: int) -> Place:
        return Place(lane // SIDE if is_w else lane % SIDE, 0)

    def multiply(self, code: Builder, sums: Sequence[Regs], a: Regs, w: Regs, issue: int) -> None:
        tile = _tile(self.formats[0], tuple(sums), a, w)
        with code.scope():
            temporaries = [code.new("v", count)] if (count := mac.temporaries_needed(tile, self.target)) else []
            code.block(_block(tile, self.target, *temporaries), [a, w, *sums], [*sums, *temporaries])

    def _operand_rows(self, is_w: bool, rows: int) -> list[list[int]]:
        if is_w:
            return [[row + self.column(0, item) for item in range(self.items)] for row in range(0, rows, SIDE)]
        return [list(range(0, rows, SIDE))]


@lru_cache(maxsize=64)  # every step of a loop multiplies the same registers
def _tile(fmt: Format, totals: tuple[Regs, ...], a: Regs, w: Regs) -> mac.Tile:
    sides = totals, a.split(WIDEST // 4), w.split(WIDEST // 4)
    return mac.full_tile(fmt, *([[each.register for each in row] for row in side] for side in sides))


@lru_cache(maxsize=64)
def _block(tile: mac.Tile, target: Target, *temporaries: Regs) -> list[Instruction]:
    return mac.multiply_accumulate(tile, target, [each.register for regs in temporaries for each in regs])


def choose_multiplier(target: Target, dtypes: Sequence[Format], scaling: Scaling | None = None) -> Multiplier:
    products, (a, w) = family_of(target).products, dtypes
    if scaling and not _takes_scales(target, scaling):
        raise _no_scales(target, scaling)
    for fmt in dtypes:
        if fmt not in (usable := _formats(target, scaling)):
            able = [each.name for each in AMD_TARGETS if fmt in _formats(each, scaling)]
            others = f", or a chip that can: {', '.join(able)}" if able else ""
            raise Error(f"a GEMM for {target} cannot multiply {fmt}; use one of {', '.join(map(str, usable))}{others}")
    if not products:
        return VectorMultiplier(target, Product("", WIDEST * 8 // a.bits), (a, w))
    opcode, depth, modifiers = products[_product_name(a, scaling)]
    kinds = dict(zip((*own_fp8(target), E2M1), _F8F6F4_CODES, strict=True))
    names = {"a": kinds.get(a, ""), "w": kinds.get(w, "")}
    codes = {factor: _F8F6F4_CODES.get(name) for factor, name in names.items()}
    return Multiplier(target, Product(opcode.format(**names), depth, modifiers.format(**codes)), (a, w), scaling)


def _product_name(fmt: Format, scaling: Scaling | None) -> str:
    """Among a family's products."""
    if scaling and scaling.fmt is not F32:
        return scaling.name
    return "fp8" if fmt.is_fp8 else fmt.name


def _takes_scales(target: Target, scaling: Scaling) -> bool:
    """f32 scales need a product that the VALU can read."""
    family = family_of(target)
    return _product_name(I8, scaling) in family.products and family.accumulators == "v"


def _formats(target: Target, scaling: Scaling | None) -> list[Format]:
    """That the chip multiplies."""
    formats = [F16, BF16, I8, *own_fp8(target) * ("fp8" in family_of(target).products)]
    if scaling is None:
        return formats
    return [fmt for fmt in (*formats, E2M1) if scaling.takes(fmt) and _takes_scales(target, scaling)]


def _no_scales(target: Target, scaling: Scaling) -> Error:
    if able := ", ".join(each.name for each in AMD_TARGETS if _takes_scales(each, scaling)):
        has_groups = _takes_scales(target, SCALINGS["group"])
        other = ", or scaled='group' or 'block' with 8-bit codes" * has_groups
        return Error(f"a GEMM for {target} cannot apply {scaling.name!r} scales; use a chip that can: {able}{other}")
    chips = ", ".join(each.name for each in AMD_TARGETS if "mx" in family_of(each).products)
    return Error(f"no AMD kernel applies {scaling.name!r} scales; quantise with 'mx', for {chips}")
