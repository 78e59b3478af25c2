"""Reductions across the lanes of a wave and the waves of a workgroup. Every lane ends with the same bits.

Each function starts and ends with all lanes on.
"""

from collections.abc import Sequence
from typing import NamedTuple

from wavesmith.compiler.kernels import isa
from wavesmith.compiler.kernels.builder import Builder, Regs
from wavesmith.compiler.machine.families import Swap
from wavesmith.compiler.machine.opcodes import integer_opcode
from wavesmith.formats import F32, I32, Format
from wavesmith.language.plan import identity_of
from wavesmith.targets import Feature

_ROW = 16  # lanes that DPP reaches
# A mirror stands for an exchange once the nearer lanes agree.
_NEAR = {1: "quad_perm:[1,0,3,2]", 2: "quad_perm:[2,3,0,1]", 4: "row_half_mirror", 8: "row_ror:8"}
_BROADCASTS = ("row_bcast:15 row_mask:0xa", "row_bcast:31 row_mask:0xc")  # they leave the total in the last lane
_SAME_PLACES = (0x76543210, 0xFEDCBA98)  # the selectors of v_permlanex16_b32
_ALL_ONES = -1  # a NaN, in a float's high word
_SWAP_BYTES = 4 * 1024  # the start of LDS, where Swap.LDS has a word for each thread
_SLOT_BYTES = 8


class Partial(NamedTuple):
    """A lane's part of one reduction."""

    kind: str  # "sum", "max", "min" or "absmax". The last is of sizes, whose bits are ordered as they are
    fmt: Format
    regs: Regs


def identity(kind: str, fmt: Format) -> list[int]:
    """The words of what counts for nothing."""
    return words_of(identity_of(kind, fmt), fmt)


def words_of(value: float, fmt: Format) -> list[int]:
    bits = fmt.encode(value)
    return [bits >> shift & 0xFFFFFFFF for shift in range(0, fmt.bits, 32)]


def _short_opcode(code: Builder, kind: str, fmt: Format) -> str | None:
    """One instruction that can take DPP, if there is such."""
    if kind == "absmax":
        return "v_max_u32"
    if fmt is I32 and kind != "sum":
        return f"v_{kind}_i32"
    if fmt is I32 and code.target.has(Feature.ADD_NO_CARRY):
        return integer_opcode("add", code.target)
    return "v_add_f32" if fmt is F32 and kind == "sum" else None


def combine(code: Builder, partial: Partial, other: Regs) -> None:
    """NaN wins."""
    kind, fmt, own = partial
    if opcode := _short_opcode(code, kind, fmt):
        code.emit(opcode, own, other, own)
    elif fmt is I32:
        isa.add(code, own, other, own)
    elif kind == "sum":
        code.emit(f"v_add_{fmt}", own, other, own)
    elif fmt is F32 and code.target.has(Feature.MINIMUM3):
        code.emit(f"v_{kind}imum3_f32", own, other, own, own)
    else:
        code.emit(f"v_cmp_o_{fmt}", code.vcc, other, own)
        code.emit(f"v_{kind}_{fmt}", own, other, own)
        nan_unless_vcc(code, own)


def nan_unless_vcc(code: Builder, value: Regs) -> None:
    code.emit("v_cndmask_b32", value[-1], _ALL_ONES, value[-1], code.vcc)


def uses_lds(code: Builder, distances: Sequence[int]) -> bool:
    return 2 * _ROW in distances and code.family.swaps[1] is Swap.LDS


def across_lanes(code: Builder, partials: Sequence[Partial], distances: Sequence[int], thread: Regs) -> None:
    """Over the lanes whose numbers differ in these bits, which come in rising order."""
    if list(distances) == whole_wave(code) and code.family.broadcasts_rows:
        for control in (*_NEAR.values(), *_BROADCASTS):
            _with_dpp(code, partials, control)
        words = [word for each in partials for word in each.regs]
        with code.scope():
            totals = [code.new("s") for _ in words]
            for total, word in zip(totals, words, strict=True):
                code.emit("v_readlane_b32", total, word, code.target.wave - 1)
            for total, word in zip(totals, words, strict=True):
                code.emit("v_mov_b32", word, total)
        return
    for distance in distances:
        if distance in _NEAR and (distance != 4 or {1, 2} <= set(distances)):
            _with_dpp(code, partials, _NEAR[distance])
            continue
        for start in range(0, len(partials), 8):  # so many are in flight together
            some = partials[start : start + 8]
            with code.scope():
                others = [code.new("v", each.regs.count) for each in some]
                pairs = [
                    pair for each, new in zip(some, others, strict=True) for pair in zip(new, each.regs, strict=True)
                ]
                _swap(code, pairs, distance, thread)
                code.need(*others)
                for each, other in zip(some, others, strict=True):
                    combine(code, each, other)


def whole_wave(code: Builder) -> list[int]:
    return [1 << bit for bit in range(isa.log2(code.target.wave))]


def _with_dpp(code: Builder, partials: Sequence[Partial], control: str) -> None:
    after = f"{control}{' row_mask:0xf' * ('row_mask' not in control)} bank_mask:0xf"
    for each in partials:
        if opcode := _short_opcode(code, each.kind, each.fmt):
            code.emit(f"{opcode}_dpp", each.regs, each.regs, each.regs, after=after)
            continue
        with code.scope():
            other = code.new("v", each.regs.count)
            for word, own in zip(other, each.regs, strict=True):
                code.emit("v_mov_b32_dpp", word, own, after=after)
            combine(code, each, other)


def _swap(code: Builder, pairs: Sequence[tuple[Regs, Regs]], distance: int, thread: Regs) -> None:
    """Afterwards each pair holds a lane's value and that of the lane `distance` away, in either order."""
    how = Swap.SWIZZLE if distance < _ROW else code.family.swaps[distance > _ROW]
    if how in (Swap.IN_PLACE, Swap.ACROSS_ROWS):
        for other, own in pairs:
            code.emit("v_mov_b32", other, own)
    selectors = [code.value("s_mov_b32", each) for each in _SAME_PLACES if how is Swap.ACROSS_ROWS]
    if how in (Swap.PERMUTE, Swap.LDS):
        address = code.value("v_lshlrev_b32", 2, thread)
        opposite = code.value("v_xor_b32", 4 * distance, address)
    for other, own in pairs:
        if how is Swap.SWIZZLE:
            isa.swap_lanes(code, other, own, distance)
        elif how is Swap.PERMUTE:
            code.emit("ds_bpermute_b32", other, opposite, own)
        elif how is Swap.IN_PLACE:
            code.emit(f"v_permlane{distance}_swap_b32", other, own, results=2)
        elif how is Swap.ACROSS_ROWS:
            code.emit("v_permlanex16_b32", other, own, *selectors)
        elif how is Swap.HALVES:
            code.emit("v_permlane64_b32", other, own)
        else:  # a wave's LDS accesses keep their order, so this needs no barrier
            code.lds_bytes = max(code.lds_bytes, _SWAP_BYTES)
            isa.lds_write(code, own, address)
            isa.lds_read(code, other, opposite)


def first_free_byte(code: Builder) -> int:
    """Of LDS, past what `across_lanes` may use."""
    return _SWAP_BYTES if uses_lds(code, whole_wave(code)) else 0


class Slots(NamedTuple):
    """Where waves meet in LDS. A wave's slot and those of the others differ in the lowest bits of their numbers."""

    own: Regs  # the wave's number
    bits: Regs | int  # how many; an SGPR that is not 0, if only the run says
    total: int  # slots


def across_waves(code: Builder, partials: Sequence[Partial], slots: Slots, start: int, thread: Regs) -> int:
    """Of values that each wave's lanes agree on. It uses LDS from `start`, and gives where that ends."""
    size, bits = slots.total * _SLOT_BYTES, slots.bits
    end = start + len(partials) * size
    offsets, code.lds_bytes = range(start, end, size), max(code.lds_bytes, end)
    with code.scope():
        own = code.value("v_lshlrev_b32_e64", isa.log2(_SLOT_BYTES), slots.own)
        isa.only_lanes(code, 1)
        for each, offset in zip(partials, offsets, strict=True):
            isa.lds_write(code, each.regs, own, offset)
        isa.all_lanes(code)
        other = code.value("v_bfe_u32", thread, 0, bits)
        code.emit("v_xor_b32", other, slots.own, other)
        code.emit("v_lshlrev_b32", other, isa.log2(_SLOT_BYTES), other)
        isa.barrier(code)
        for each, offset in zip(partials, offsets, strict=True):
            isa.lds_read(code, each.regs, other, offset)
    done = code.new_label("met")
    for bit, control in enumerate(list(_NEAR.values())[: bits if isinstance(bits, int) else isa.log2(slots.total)]):
        if bit and isinstance(bits, Regs):
            code.emit("s_cmp_eq_u32", bits, bit, results=0)
            code.branch("scc1", done)
        _with_dpp(code, partials, control)
    code.label(done)
    return end
