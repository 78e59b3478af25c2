"""clang's output has no finding, and the checker misses the waits that are taken out of it only for stated reasons."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from chips import CHIPS, chip_id
from corpus import loader

from bench.hip_source import compile_hip
from wavesmith.judge.checker import check_listing
from wavesmith.judge.listing import assemble
from wavesmith.targets import find_target

each_target = pytest.mark.parametrize("target", [*CHIPS, find_target("gfx1151")], ids=chip_id)


@cache
def corpus(target):
    source = "".join(f'#include "{name}.hip"\n' for name in (*loader.FILES, "hazards"))
    flags = ["-I", str(loader.FOLDER), "-I", str(Path(__file__).parent)]
    return assemble(compile_hip(source, target, flags), target)


def functions(listing):
    """Each kernel or function as a listing of its own."""
    ends = sorted(index for label, index in listing.labels.items() if label.startswith(".Lfunc_end"))
    for start, end in zip([0, *ends], ends, strict=False):
        labels = {label: index - start for label, index in listing.labels.items() if start <= index < end}
        kernels = {name: replace(one, entry=0) for name, one in listing.kernels.items() if one.entry == start}
        yield replace(listing, instructions=listing.instructions[start:end], labels=labels, kernels=kernels)


def without(listing, index):
    labels = {label: place - (place > index) for label, place in listing.labels.items()}
    kept = listing.instructions[:index] + listing.instructions[index + 1 :]
    return replace(listing, instructions=kept, labels=labels, kernels={})


def registers(operand):
    if operand.file:
        return {(operand.file, number) for number in range(operand.first, operand.first + operand.count)}
    return {operand.text.removesuffix("_lo")}


def names(operands, wanted):
    return any(registers(operand) & wanted for operand in operands)


def opens_a_function(function, before, wait, after):
    """By the calling convention a function first waits for its caller's loads, which are not seen here."""
    is_first = all(one.opcode.startswith("s_wait") for one in before)
    return not function.kernels and is_first and "cnt" in wait.opcode and "depctr" not in wait.opcode


def follows_a_volatile_store(function, before, wait, after):
    """That wait orders memory, and guards no register."""
    return after[0].opcode == "s_endpgm" and before[-1].opcode.startswith("flat_store") and "cnt" in wait.opcode


def the_salu_reads_the_mask_first(function, before, wait, after):
    """LLVM waits without looking for the reader. By its own comment, a read by the SALU ends the hazard."""
    if not (re.search("va_vcc|va_sdst", wait.text) and before[-1].opcode.startswith("v_cmp_")):
        return False
    mask = registers(before[-1].operands[0])
    return next((one.opcode for one in after if names(one.operands[1:], mask)), "").startswith("s_")


def a_finished_load_proves_the_translation(function, before, wait, after):
    """Addresses are translated in order: the last access that needs the register is no later than a finished load."""
    if wait.opcode != "s_wait_xcnt":
        return False
    writer = next(one for one in after if one.opcode.startswith("v_"))
    accesses = [at for at, one in enumerate(before) if re.match("global_|scratch_|flat_|buffer_", one.opcode)]
    needing = [
        at for at in accesses if "cmpx" in writer.opcode or names(before[at].operands, registers(writer.operands[0]))
    ]
    drained = max((at for at, one in enumerate(before) if one.text == "s_wait_loadcnt 0x0"), default=0)
    return any(max(needing, default=0) <= at < drained and "load" in before[at].opcode for at in accesses)


REASONS = (
    opens_a_function,
    follows_a_volatile_store,
    the_salu_reads_the_mask_first,
    a_finished_load_proves_the_translation,
)


def explanation(function, index):
    """Why LLVM put a wait where the hardware needs none, or None."""
    code = function.instructions
    around = code[:index], code[index], code[index + 1 :]
    return next((reason.__name__ for reason in REASONS if reason(function, *around)), None)


@each_target
def test_clangs_output_has_no_finding(target):
    assert [str(finding) for finding in check_listing(corpus(target))] == []


@each_target
def test_deleted_waits_are_flagged(target):
    deleted, missed = 0, []
    for function in functions(corpus(target)):
        for index, instruction in enumerate(function.instructions):
            if instruction.opcode.startswith(("s_wait", "s_nop", "v_nop")):
                deleted += 1
                if not check_listing(without(function, index)):
                    missed.append((instruction.line, instruction.text, explanation(function, index)))
    print(f"{target} wave{target.wave}: {deleted - len(missed)} of {deleted} flagged", *missed, sep="\n  ")
    assert [miss for miss in missed if miss[2] is None] == []
    assert deleted > 100 and len(missed) <= 0.05 * deleted


def test_strict_holds_llvm_to_the_guides():
    assert {finding.kind for finding in check_listing(corpus(find_target("gfx942")), strict=True)} >= {
        "fp8-convert-pair"
    }
