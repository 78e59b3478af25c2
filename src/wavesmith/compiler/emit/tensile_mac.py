"""Classic Tensile's multiply-accumulate macro, `MAC_{TT0}x{TT1}_X{m}`: its names and register layouts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from wavesmith.compiler.emit.text import as_file, indented
from wavesmith.compiler.kernels.mac import WIDE_ACCUMULATORS, Tile, multiply_accumulate, temporaries_needed
from wavesmith.compiler.kernels.mac_rounds import Item
from wavesmith.compiler.machine.ir import Instruction, cells_written, operation, valu_or_store
from wavesmith.compiler.machine.printing import print_lines, spans
from wavesmith.compiler.machine.waits import with_waits
from wavesmith.errors import Error, excerpt, unknown
from wavesmith.formats import BF16, F16, F32, F64, I8, Format, find_format
from wavesmith.fragment import Register
from wavesmith.registers import read_registers, show_registers
from wavesmith.targets import Feature, Target, find_target

ACCUMULATORS = "vgprValuC"
TEMPORARIES = "vgprMacTmp"
_TILE = re.compile(r"[\[(]? ?(\d{1,9}) ?[x×*, ] ?(\d{1,9}) ?[\])]?")


@dataclass(frozen=True)
class DataType:
    name: str
    spellings: str  # Tensile's own come first
    fmt: Format
    words: int = 1  # of an element that has its registers to itself
    is_complex: bool = False
    depth: int = 1  # steps of k in one element
    dot_layout: int = 1  # the widest


DATA_TYPES = (
    DataType("f16", "h half fp16 float16", F16, dot_layout=2),
    DataType("bf16", "b bfloat16", BF16, dot_layout=2),
    DataType("f32", "s single fp32 float32 float", F32),
    DataType("f64", "d double fp64 float64", F64, words=2),
    DataType("complex64", "c complexsingle complex c64 f32c cf32", F32, words=2, is_complex=True),
    DataType("complex128", "z complexdouble c128 f64c cf64", F64, words=4, is_complex=True),
    DataType("i8", "int8", I8, dot_layout=4),
    DataType("i8x4", "4xi8 int8x4", I8, depth=4),
)


def mac(
    target: str,
    *,
    tile: str | Sequence[int],
    dtype: str = "f16",
    accumulate: str | None = None,
    inner_unroll: int = 1,
    dot_layout: int = 1,
    buffer: int = 0,
    swap: bool = False,
    tail: bool = False,
    setprio: bool = True,
    conjugate: str = "",
    vector_width: int = 4,
    temporaries: object = None,
    wave: int | None = None,
    macro: bool = True,
) -> str:
    """The macro that adds `inner_unroll` outer products of ValuA and ValuB, from local-read `buffer`, to ValuC.

    `tile` is ThreadTile, as "4x6" or (4, 6). `accumulate` is f32 for 16-bit floats unless "f16" is asked for. `swap`
    makes A follow the tile's second index. `tail` gives the one-step `_OneIUI` macro. `conjugate` is "a", "b" or "ab".
    `vector_width` is how many i8 one local read leaves in a register. `temporaries` names VGPRs, all or the first, for
    the chips that must convert their factors. With `macro=False`, only the body: what a Tensile component returns.
    """
    chip, kind = find_target(target, wave), _data_type(dtype)
    if not chip.is_amd:
        raise Error(f"Tensile's blocks are AMD assembly, and {chip} is an NVIDIA chip; name one such as gfx906")
    for name, flag in {"swap": swap, "tail": tail, "setprio": setprio, "macro": macro}.items():
        if flag not in (False, True):
            raise Error(f"{name} is True or False, not {excerpt(flag)}")
    layout = Layout(
        kind,
        _accumulator(kind, accumulate, chip),
        _sizes(tile),
        _count("inner_unroll", inner_unroll, 1),
        _count("dot_layout", dot_layout, 1),
        _count("buffer", buffer, 0),
        bool(swap),
        min(_count("vector_width", vector_width, 1), 4),
    )
    layout.check(chip)
    numbers = layout.tile(bool(tail), _conjugates(kind, conjugate))
    scratch = _temporaries(temporaries, temporaries_needed(numbers, chip))
    lines = [*_summary(layout, numbers, scratch, chip), *_body(layout, numbers, scratch, chip, bool(setprio))]
    if macro:
        name = f"MAC_{layout.sizes[0]}x{layout.sizes[1]}_X{layout.buffer}{'_OneIUI' if tail else ''}"
        lines = [f".macro {name}", *lines, ".endm"]
    return as_file(lines)


@dataclass(frozen=True)
class Layout:
    """Where Tensile keeps a thread's tile. Side 0 follows the first index of C, and side 1 the second."""

    kind: DataType
    accumulator: Format
    sizes: tuple[int, int]
    inner_unroll: int
    dot_layout: int
    buffer: int
    swap: bool
    vector_width: int

    @property
    def blocks(self) -> int:
        """How many symbols each side has in a buffer."""
        return max(self.inner_unroll, self.dot_layout)

    @property
    def widens_in_place(self) -> bool:
        """For these Tensile reserves a register for each element, though it loads them packed."""
        return self.kind.fmt in (BF16, I8) and self.dot_layout == self.kind.depth == 1

    def symbol(self, side: int, block: int) -> str:
        return f"vgprValu{'AB'[side ^ self.swap]}_X{self.buffer}_I{block}"

    def block_words(self, side: int) -> int:
        sharing = self.dot_layout if self.dot_layout > 1 else 2 if self.kind.fmt is F16 else 1
        return -(-self.sizes[side] // sharing) * self.kind.words

    @property
    def column_words(self) -> int:
        """A column of f16 accumulators is padded to whole registers."""
        return -(-self.sizes[0] // 2) if self.accumulator is F16 else self.sizes[0] * self.kind.words

    def parities(self) -> dict[str, int]:
        """Tensile starts C, A and B at even registers, and lays their blocks end to end."""
        return {ACCUMULATORS: 0, TEMPORARIES: 0} | {
            self.symbol(side, block): (self.buffer * self.blocks + block) * self.block_words(side) % 2
            for side in (0, 1)
            for block in range(self.blocks)
        }

    def check(self, target: Target) -> None:
        kind = self.kind
        if self.dot_layout not in (1, kind.dot_layout):
            allowed = " or ".join(map(str, sorted({1, kind.dot_layout})))
            raise Error(f"{kind.name} takes a dot layout of {allowed}, not {self.dot_layout}")
        if self.dot_layout > 1 and self.accumulator is F16:
            raise Error("dot layout 2 needs f32 accumulation; leave out one of the two")
        if self.dot_layout > 1 and self.inner_unroll not in (1, self.dot_layout):
            raise Error(
                f"dot layout {self.dot_layout} takes {self.dot_layout} steps of k at once, so the inner unroll is "
                f"{self.dot_layout}, not {self.inner_unroll}"
            )
        if self.vector_width == 3:
            raise Error("vector_width is a power of two, not 3")
        words = self.column_words * self.sizes[1] + self.blocks * (self.block_words(0) + self.block_words(1))
        if words > target.vgprs:
            raise Error(
                f"a {self.sizes[0]}x{self.sizes[1]} {kind.name} tile with an inner unroll of {self.blocks} needs "
                f"{words} VGPRs, and {target} has {target.vgprs}; choose a smaller tile or unroll"
            )

    def tile(self, tail: bool, conjugates: tuple[bool, bool] | None) -> Tile:
        rows, cols = map(range, self.sizes)
        blocks = range(1 if tail else self.inner_unroll)
        a, b = ([self._factors(side, e, blocks) for e in elements] for side, elements in enumerate((rows, cols)))
        c = [[self._accumulator(i, j) for j in cols] for i in rows]
        if conjugates and self.swap:
            conjugates = conjugates[1], conjugates[0]
        tile = Tile(self.kind.fmt, self.accumulator, c, a, b, conjugates)
        if not self.widens_in_place:
            return tile
        placed = ((item, e) for side in (a, b) for e, items in enumerate(side) for item in items)
        return replace(tile, homes={item: item.register._replace(number=e) for item, e in placed})

    def _accumulator(self, i: int, j: int) -> Item:
        word, part = divmod(i, 2) if self.accumulator is F16 else (i * self.kind.words, 0)
        return Item(Register("v", word + j * self.column_words, ACCUMULATORS), part)

    def _factors(self, side: int, element: int, blocks: range) -> list[Item]:
        """One element's factors, in the order of k."""
        if self.dot_layout > 1:
            word, block = divmod(element, self.dot_layout)
            return [Item(Register("v", word, self.symbol(side, block)), k) for k in range(self.dot_layout)]
        sharing = {F16: 2, BF16: 2, I8: self.vector_width if self.kind.depth == 1 else 1}.get(self.kind.fmt, 1)
        word, part = divmod(element, sharing)
        registers = [Register("v", word * self.kind.words, self.symbol(side, block)) for block in blocks]
        return [Item(register, part + k) for register in registers for k in range(self.kind.depth)]


def _summary(layout: Layout, tile: Tile, scratch: Sequence[Register], target: Target) -> list[str]:
    rows, cols = layout.sizes
    what = f"{rows}x{cols} {layout.kind.name} into {tile.accumulator}, {len(tile.a[0])} step(s) of k"
    lines = [f"// wavesmith for {target}, wave{target.wave}: {what}"]
    if tile.homes:
        lines.append("// May overwrite this buffer of ValuA and ValuB.")
    if scratch:
        lines.append(f"// Overwrites {show_registers(scratch)}.")
    for symbol in dict.fromkeys(register.symbol for register in scratch if register.symbol):
        count = 1 + max(register.number for register in scratch if register.symbol == symbol)
        lines += [f".ifndef {symbol}", f'.error "set {symbol} to the first of {count} free VGPRs"', ".endif"]
    return lines


def _body(layout: Layout, tile: Tile, scratch: Sequence[Register], target: Target, setprio: bool) -> list[str]:
    """Packed f32 needs aligned pairs. The assembler knows the symbols' values, so it picks the code."""

    def block(parities: dict[str, int]) -> list[Instruction]:
        code = multiply_accumulate(tile, target, scratch, parities)
        if setprio:
            first = 1 + next(n for n, each in enumerate(code) if each.dst and each.dst.register.symbol == ACCUMULATORS)
            code = [*code[:first], operation("s_setprio", None, "1"), *code[first:], operation("s_setprio", None, "0")]
        return with_waits([*code, *valu_or_store(cells_written(code))], target)

    def printed(code: list[Instruction]) -> list[str]:
        return indented(print_lines(code, target, notes_at=None), "  ")

    parities = layout.parities()
    paired = block(parities)
    aligned = anywhere = printed(paired)
    if target.has(Feature.PK_F32):
        anywhere = printed(block({}))
    if aligned == anywhere:
        return anywhere
    used = {first.symbol for first, _ in spans(paired)}
    as_expected = " && ".join(f"({symbol} & 1) == {parity}" for symbol, parity in parities.items() if symbol in used)
    return [f".if {as_expected}", *aligned, ".else", *anywhere, ".endif"]


def _data_type(name: object) -> DataType:
    text = name.__name__ if isinstance(name, type) else str(name)
    spelling = re.sub(r"^(torch|np|numpy)\.|[\s_-]", "", text.strip().lower())
    for kind in DATA_TYPES:
        if spelling == kind.name or spelling in kind.spellings.split():
            return kind
    raise unknown("type for a multiply-accumulate block", text, [kind.name for kind in DATA_TYPES])


def _accumulator(kind: DataType, name: object, target: Target) -> Format:
    wide = WIDE_ACCUMULATORS[kind.fmt]
    if name is None or (kind.is_complex and _data_type(name) is kind):
        return wide
    letters = {"h": "f16", "s": "f32", "d": "f64", "i": "i32"}
    fmt = find_format(letters.get(str(name).strip().lower(), name), target)
    allowed = (wide, F16) if kind.fmt is F16 else (wide,)
    if fmt not in allowed:
        raise Error(f"{kind.name} accumulates in {' or '.join(map(str, allowed))}, not {fmt}")
    return fmt


def _sizes(tile: object) -> tuple[int, int]:
    found = _TILE.fullmatch(" ".join(tile.lower().split())) if isinstance(tile, str) else None
    sizes = list(map(int, found.groups())) if found else tile
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise Error(f"a tile is two sizes, as in 4x6, not {excerpt(tile)}")
    return _count("a tile's size", sizes[0], 1), _count("a tile's size", sizes[1], 1)


def _count(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= 256:
        raise Error(f"{name} is a whole number from {least} to 256, not {excerpt(value)}")
    return int(value)


def _conjugates(kind: DataType, given: object) -> tuple[bool, bool] | None:
    sides = re.sub(r"[\s,+]", "", str(given or "").lower()).replace("both", "ab").replace("none", "")
    if not set(sides) <= {"a", "b"}:
        raise Error(f"conjugate is 'a', 'b' or 'ab', not {excerpt(given)}")
    if sides and not kind.is_complex:
        raise Error(f"{kind.name} has no conjugate; leave it out, or use complex64 or complex128")
    return ("a" in sides, "b" in sides) if kind.is_complex else None


def _temporaries(given: object, count: int) -> list[Register]:
    registers = [Register("v", 0, TEMPORARIES)] if given is None else read_registers(given, "v")
    if len(registers) == 1:
        registers = [registers[0].shifted(n) for n in range(count)]
    for register in registers:
        if register.file != "v" or not (register.symbol or 0 <= register.number < 256):
            raise Error(f"temporaries are VGPRs from v0 to v255, and {register} is not; this block needs {count}")
        if register.symbol.startswith("vgprValu"):
            raise Error(f"{register} belongs to the tile; name free VGPRs as temporaries")
    return list(dict.fromkeys(registers))[:count]
