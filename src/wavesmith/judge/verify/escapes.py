"""Instructions that leave a fragment, or change state that is its caller's.

They are found in the listing and not by running it, so a branch that no sample takes hides nothing.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from wavesmith.judge.listing import RAW, Instruction, Listing, parse_instruction
from wavesmith.judge.verify.report import Breach

EARLY_END, STRAY_WRITE = "early-end", "stray-write"

_NEVER = "which a fragment must never"
# The opcodes, the kind of finding, and what they do.
_FORBIDDEN = (
    (r"s_endpgm|s_setkill|s_code_end", EARLY_END, "ends the wave, so the caller's code never runs"),
    (r"s_(trap|sethalt|sendmsghalt|illegal)|v_illegal", EARLY_END, "stops the wave"),
    (r"s_((set|swap|add)_?pc|call|rfe|subvector|cbranch_(._fork|join|cdbg))", EARLY_END, "may leave the fragment"),
    (r"s_(round_mode|denorm_mode|setvskip|set_gpr_idx|set_vgpr_msb)", STRAY_WRITE, f"writes MODE, {_NEVER} write"),
    (r"s_setreg", STRAY_WRITE, f"writes MODE or another hardware register, {_NEVER} write"),
    (r"s_setprio|s_(set_)?inst_prefetch", STRAY_WRITE, f"changes how the wave is scheduled, {_NEVER} do"),
    (r"s_(sendmsg|alloc_vgpr|barrier)", STRAY_WRITE, f"acts on the whole wave or its workgroup, {_NEVER} do"),
)
_BRANCH = re.compile(r"s_c?branch")
_MEMORY = re.compile(
    r"(t?buffer|global|flat|scratch|cluster|tensor|image)_|s_(buffer_|scratch_)?(load|store|atomic)"
    r"|ds_(?!b?permute|swizzle|nop)|exp(ort)?$"
)


def check_escapes(listing: Listing, body_start: int) -> Iterator[Breach]:
    for index, instruction in enumerate(listing.instructions):
        if found := _escape(listing, index, body_start) or _beyond_registers(instruction):
            kind, what = found
            yield Breach(kind, f"{instruction.place}: `{instruction.text}` {what}", instruction.line)


def contained(listing: Listing, body_start: int) -> Listing:
    """With an s_nop in place of each escape, so that the rest of the code can still be run and judged."""

    def harmless(each: Instruction) -> Instruction:
        return replace(parse_instruction("s_nop 0", each.line), address=each.address, size=each.size, file=each.file)

    kept = (
        harmless(each) if _escape(listing, at, body_start) else each for at, each in enumerate(listing.instructions)
    )
    return replace(listing, instructions=tuple(kept))


def _escape(listing: Listing, index: int, body_start: int) -> tuple[str, str] | None:
    instruction = listing.instructions[index]
    if not instruction.opcode.startswith(("s_", "v_illegal")):
        return None
    for opcodes, kind, what in _FORBIDDEN:
        if re.match(opcodes, instruction.opcode):
            return kind, what
    if _BRANCH.match(instruction.opcode):
        name, first, stop = ("setup", 0, body_start) if index < body_start else ("body", body_start, None)
        if not _stays_within(listing, instruction, first, stop or len(listing.instructions)):
            return EARLY_END, f"jumps out of the {name}"
    return None


def _stays_within(listing: Listing, branch: Instruction, first: int, stop: int) -> bool:
    """Whether it lands on one of these instructions, or just after the last."""
    target, part = branch.operands[-1].text, listing.instructions[first:stop]
    if not target.lstrip("-").isdigit():
        return first <= listing.labels[target] <= stop
    return branch.branch_address in (*(each.address for each in part), part[-1].address + part[-1].size)


def _beyond_registers(instruction: Instruction) -> tuple[str, str] | None:
    """The emulator refuses these where it reaches them, so they are left in the code."""
    if instruction.opcode == RAW:
        return STRAY_WRITE, "is written as data, so it may do anything; write its mnemonic"
    return (STRAY_WRITE, f"uses memory, {_NEVER} do") if _MEMORY.match(instruction.opcode) else None
