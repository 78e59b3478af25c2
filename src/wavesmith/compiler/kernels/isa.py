"""The instructions that kernels need beside the epilogue's, each in its family's spelling."""

from collections.abc import Callable, Iterable

from wavesmith.compiler.kernels.builder import Builder, Operand, Regs
from wavesmith.compiler.machine.families import Advance
from wavesmith.compiler.machine.opcodes import integer_opcode
from wavesmith.targets import Feature

_WORD_NAMES = {1: "byte", 2: "short", 4: "dword", 8: "dwordx2", 16: "dwordx4"}

WIDEST = 16  # bytes that a lane moves at once
LDS_REACH = 1 << 16  # of an instruction's offset
LDS = "lds"  # as a file of registers, numbered by address: for the hazard pass, what a load into LDS writes


def log2(power: int) -> int:
    return power.bit_length() - 1


# Integers


def add(code: Builder, result: Regs, a: Operand, b: Regs, verb: str = "add") -> Regs:
    """32 bits. With `verb` "sub", a - b, and with "subrev", b - a."""
    if code.target.has(Feature.ADD_NO_CARRY):
        code.emit(integer_opcode(verb, code.target), result, a, b)
    else:
        code.emit(f"v_{verb}_u32", result, code.vcc, a, b, results=2)
    return result


def fill(code: Builder, regs: Regs, number: int = 0) -> Regs:
    for each in regs:
        code.emit({"v": "v_mov_b32", "a": "v_accvgpr_write_b32", "s": "s_mov_b32"}[regs.file], each, number)
    return regs


def clear(code: Builder, regs: Regs) -> None:
    """Two at a time, on the CDNA chips whose VALU has 64-bit moves and adds."""
    has_pairs = code.family.advance is Advance.ADD_64 and code.target.has(Feature.MFMA)
    if has_pairs and regs.file == "v" and regs.first % 2 == regs.count % 2 == 0:
        for pair in regs.split(2):
            code.emit("v_mov_b64", pair, 0)
    else:
        fill(code, regs)


def copy(code: Builder, result: Regs, source: Regs) -> Regs:
    """Into VGPRs."""
    for each, word in zip(result, source, strict=True):
        code.emit("v_accvgpr_read_b32" if source.file == "a" else "v_mov_b32", each, word)
    return result


def copied(code: Builder, source: Regs) -> Regs:
    return copy(code, code.staged(source.count), source)


def in_vgprs(code: Builder, source: Regs) -> Regs:
    return source if source.file == "v" else copy(code, code.new("v", source.count), source)


def move_bits(code: Builder, source: Regs, bits: int, function: Callable[[int], int]) -> Regs:
    """`function` of a value below 2^`bits`, in a new register. It must be linear over XOR, as any move of bits is."""
    by_shift: dict[int, int] = {}
    for bit in range(bits):
        image = function(1 << bit)
        for place in (place for place in range(image.bit_length()) if image >> place & 1):
            by_shift[place - bit] = by_shift.get(place - bit, 0) | 1 << bit
    result = code.new("v")
    with code.scope():
        for number, (shift, chosen) in enumerate(by_shift.items()):
            part = code.new("v") if number else result
            code.emit("v_and_b32", part, chosen, source)
            if shift:
                code.emit("v_lshlrev_b32" if shift > 0 else "v_lshrrev_b32", part, abs(shift), part)
            if number:
                code.emit("v_xor_b32", result, part, result)
                code.free(part)
    return result if by_shift else fill(code, result)


# 64-bit addresses


def multiply_add(code: Builder, result: Regs, a: Regs, b: Operand, addend: Regs, signed: bool = False) -> Regs:
    """32 × 32 + 64 bits. On RDNA3 the result must not be a source."""
    carry: Operand = "null" if code.target.has(Feature.WAVE32) else code.vcc
    opcode = code.family.multiply_add_64
    code.emit(opcode.replace("u64_u32", "i64_i32") if signed else opcode, result, carry, a, b, addend, results=2)
    return result


def indexed(code: Builder, pointer: Regs, index: Regs, stride: Regs, result: Regs | None = None) -> Regs:
    """pointer + index × stride, by default in new registers. The stride is 64 bits, in SGPRs."""
    result = multiply_add(code, result or code.new("v", 2), index, stride[0], pointer)
    with code.scope():
        add(code, result[1], code.value("v_mul_lo_u32", index, stride[1]), result[1])
    return result


def advance(code: Builder, pointer: Regs, amount: Regs) -> None:
    """Add one unsigned SGPR, or a pair, to a pointer."""
    if amount.count == 2 and code.family.advance is Advance.ADD_64:
        code.emit("v_lshl_add_u64", pointer, amount, 0, pointer)
    elif code.family.advance is Advance.CARRY:
        code.emit("v_add_co_u32", pointer[0], code.vcc, amount[0], pointer[0], results=2)
        high = amount[1] if amount.count == 2 else 0
        code.emit("v_add_co_ci_u32", pointer[1], "null", high, pointer[1], code.vcc, results=2)
    else:
        multiply_add(code, pointer, amount[0], 1, pointer)
        if amount.count == 2:
            add(code, pointer[1], amount[1], pointer[1])


def constant_step(code: Builder, size: int) -> Regs:
    """`size` in as many SGPRs as make `advance` cheapest."""
    step = code.new("s", 2 if code.family.advance is Advance.ADD_64 else 1)
    for each, word in zip(step, (size, 0), strict=False):
        fill(code, each, word)
    return step


# The same, in SGPRs


def scalar_high_product(code: Builder, result: Regs, a: Regs, b: Operand) -> None:
    """The high word of an unsigned product."""
    if code.family.has_scalar_mul_hi:
        code.emit("s_mul_hi_u32", result, a, b)
        return
    with code.scope():
        wide = code.value("v_mov_b32", b)
        code.emit("v_mul_hi_u32", wide, a, wide)
        code.emit("v_readfirstlane_b32", result, wide)


def scalar_quotient(code: Builder, result: Regs, dividend: Regs, divisor: int) -> None:
    """Rounded down. It is exact for a dividend below 2^32 / `divisor`, and never too small."""
    if divisor.bit_count() == 1:
        code.emit("s_lshr_b32", result, dividend, log2(divisor))
    else:
        scalar_high_product(code, result, dividend, -(-(2**32) // divisor))


def scalar_product(code: Builder, count: Regs, stride: Regs) -> Regs:
    """32 × 64 bits, in place of the stride."""
    with code.scope():
        carried = code.new("s")
        scalar_high_product(code, carried, count, stride[0])
        for word in stride:
            code.emit("s_mul_i32", word, word, count)
        code.emit("s_add_u32", stride[1], stride[1], carried)
    return stride


def to_bytes(code: Builder, stride: Regs, size: int) -> None:
    """In place, from elements of `size` bytes."""
    if size > 1:
        code.emit("s_lshl_b64", stride, stride, log2(size))


def scalar_advance(code: Builder, pointer: Regs, amount: Regs) -> None:
    code.emit("s_add_u32", pointer[0], pointer[0], amount[0])
    code.emit("s_addc_u32", pointer[1], pointer[1], amount[1])


# Memory


def _typed(code: Builder, size: int, zero_extends: bool = False) -> str:
    extension = "u" * (zero_extends and size < 4)
    return f"{extension or 'b'}{8 * size}" if code.family.sizes_in_bits else extension + _WORD_NAMES[size]


def _global(code: Builder, name: str, data: Regs, pointer: Regs, offset: int, after: str = "") -> None:
    is_flat = not code.family.has_global
    with code.scope():
        if offset > code.family.largest_offset:
            pointer, offset = multiply_add(code, code.new("v", 2), code.value("s_mov_b32", offset), 1, pointer), 0
        opcode, rest = (f"flat_{name}", ()) if is_flat else (f"global_{name}", ("off",))
        after = f"offset:{offset} {after}".rstrip() if offset else after
        if name.startswith("load"):
            code.emit(opcode, data, pointer, *rest, after=after)
        else:
            code.emit(opcode, pointer, data, *rest, results=0, after=after)


def load(code: Builder, data: Regs, pointer: Regs, offset: int, size: int) -> None:
    """Any power of two of bytes, at any alignment: under HSA the chips allow that."""
    for number, piece in enumerate(data.split(WIDEST // 4)):
        _global(code, f"load_{_typed(code, min(size, WIDEST), True)}", piece, pointer, offset + number * WIDEST)


def buffer_load(code: Builder, destination: Regs, offset: Regs, descriptor: Regs, size: int) -> None:
    """Into registers, or into LDS: there each lane's bytes follow the last one's, from M0."""
    opcode, past = f"buffer_load_{_typed(code, size)}", "null" if code.family.has_scopes else 0
    if destination.file == LDS:
        code.emit(opcode, offset, descriptor, past, results=0, after="offen lds")
        code.instructions[-1].writes = destination.ref.cells()
    else:
        code.emit(opcode, destination, offset, descriptor, past, after="offen")


def store(code: Builder, data: Regs, pointer: Regs, offset: int, size: int) -> None:
    for number, piece in enumerate(data.split(WIDEST // 4)):
        _global(code, f"store_{_typed(code, min(size, WIDEST))}", piece, pointer, offset + number * WIDEST)


def atomic_unsigned_max(code: Builder, data: Regs, pointer: Regs) -> None:
    name = "atomic_max_u32" if code.family.sizes_in_bits else "atomic_umax"
    _global(code, name, data, pointer, 0, "scope:SCOPE_DEV" * code.family.has_scopes)


def load_scalars(code: Builder, data: Regs, base: Regs, offset: Operand) -> Regs:
    code.emit(f"s_load_{_typed(code, 4 * data.count)}", data, base, offset)
    return data


def lds_read(code: Builder, data: Regs, address: Regs, offset: int = 0, size: int = 0) -> None:
    bits = 8 * (size or 4 * data.count)
    opcode = f"ds_{'load' if code.family.sizes_in_bits else 'read'}_{'u' if bits < 32 else 'b'}{bits}"
    code.emit(opcode, data, address, after=f"offset:{offset}" * bool(offset))


def lds_write(code: Builder, data: Regs, address: Regs, offset: int = 0, size: int = 0) -> None:
    opcode = f"ds_{'store' if code.family.sizes_in_bits else 'write'}_b{8 * (size or 4 * data.count)}"
    code.emit(opcode, address, data, results=0, after=f"offset:{offset}" * bool(offset))


def swap_lanes(code: Builder, result: Regs, source: Regs, distance: int) -> None:
    """Each lane gets the value of lane ^ `distance`, for a distance below 32."""
    code.emit("ds_swizzle_b32", result, source, after=f"offset:swizzle(SWAP,{distance})")


def barrier(code: Builder, landed: Iterable[Regs] = ()) -> None:
    """It comes after the wave's LDS accesses have finished, and its loads into these places of LDS."""
    code.emit(*(("s_barrier_signal", "-1") if code.family.splits_barrier else ("s_barrier",)))
    code.instructions[-1].reads = [cell for place in landed for cell in place.ref.cells()]
    if code.family.splits_barrier:
        code.emit("s_barrier_wait", -1)


def wait_for_stores(code: Builder) -> None:
    """Where they have a counter of their own. The checker cannot know that no other wave loads their bytes."""
    counters = code.family.counters
    if not counters.counts_stores:
        opcode, count = ("s_wait_storecnt", "0") if counters.is_split else ("s_waitcnt_vscnt", "null, 0")
        code.emit(opcode, after=count)


# Lane masks. Every wave is full, so a kernel knows what EXEC was.


def compare(code: Builder, value: Regs, relation: str, number: Operand, kind: str = "i32") -> None:
    """VCC = value `relation` number, in the lanes that are on."""
    mirrored = {"<": "gt", ">": "lt", "<=": "ge"}[relation]  # only the first source may be a literal
    code.emit(f"v_cmp_{mirrored}_{kind}", code.vcc, number, value)


def only_where(code: Builder, value: Regs, relation: str, number: Operand, kind: str = "i32") -> None:
    """Turn off the lanes that fail the comparison."""
    compare(code, value, relation, number, kind)
    only_lanes(code, code.vcc)


def only_between(code: Builder, value: Regs, low: int, high: int) -> None:
    """Leave on the lanes with low < value < high."""
    with code.scope():
        only_where(code, add(code, code.new("v"), -low - 1, value), "<", high - low - 1, "u32")


def only_lanes(code: Builder, mask: Operand) -> None:
    code.emit(f"s_mov_b{code.target.wave}", code.exec, mask)


def all_lanes(code: Builder) -> None:
    only_lanes(code, -1)
