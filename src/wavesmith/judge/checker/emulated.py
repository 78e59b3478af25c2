"""The findings that only a run shows, and the static findings that it confirms."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from wavesmith.judge.checker.barriers import GLOBAL_BARRIER, LDS_BARRIER
from wavesmith.judge.checker.findings import Finding, finding
from wavesmith.judge.checker.run_rules import LDS_RACE, OUT_OF_BOUNDS, RACE_CURE
from wavesmith.judge.checker.transfers import LDS_TRANSFER
from wavesmith.judge.checker.waits import WAIT_RULES
from wavesmith.judge.checker.watching import RunWatcher
from wavesmith.judge.emulator.given import run_kernel
from wavesmith.judge.emulator.launch import Race, StrayAccess, choose_kernel
from wavesmith.judge.listing import Instruction, Listing, Operand

_TRACKED = {rule.name for rule in (*WAIT_RULES, LDS_BARRIER, GLOBAL_BARRIER, LDS_TRANSFER)}


def check_run(
    listing: Listing,
    args: Any,
    groups: Any,
    threads: Any,
    kernel: str | None,
    lds: int,
    check: Callable[[Listing], list[Finding]],
) -> list[Finding]:
    """The findings of the static `check`, marked where the run confirms them, and then those of the run alone."""
    chosen, static = choose_kernel(listing, kernel), check(listing)
    watcher, strays, races = RunWatcher(listing, chosen), dict[int, StrayAccess](), list[Race]()

    def note(stray: StrayAccess) -> None:
        strays.setdefault(stray.instruction.address, stray)

    try:
        _, races = run_kernel(listing, args, groups, threads, kernel=kernel, lds=lds, watcher=watcher, on_overread=note)
    except StrayAccess as stray:
        note(stray)
    cure = "bound the address, or turn off the lanes that are past the end"
    seen = [finding(OUT_OF_BOUNDS, None, stray.instruction, stray.problem, cure) for stray in strays.values()]
    seen += [finding(LDS_RACE, race.other, race.instruction, race.message, RACE_CURE) for race in races]
    seen += [one for _, one in sorted(watcher.found.items())]

    # A missing wait is confirmed by the access that came too soon; anything else, by its path having been taken.
    in_flight = {(one.kind, one.second): one for one in watcher.found.values()}
    on_path = set()
    if any(one.kind not in _TRACKED for one in static):
        taken = replace(listing, instructions=tuple(_as_run(each, watcher.branches) for each in listing.instructions))
        reached = {(each.file, each.line) for each in listing.instructions if each.address in watcher.reached}
        on_path = {(one.kind, one.second) for one in check(taken) if (one.file, one.line) in reached}

    def judged(one: Finding) -> Finding:
        if witness := in_flight.get((one.kind, one.second)):
            return replace(one, message=witness.message, first=witness.first, severity=witness.severity, confirmed=True)
        is_confirmed = one.kind not in (*_TRACKED, "unclassified") and (one.kind, one.second) in on_path
        return replace(one, confirmed=is_confirmed)

    known = {(one.kind, one.second) for one in static}
    return [
        *map(judged, static),
        *(replace(one, confirmed=True) for one in seen if (one.kind, one.second) not in known),
    ]


def _as_run(instruction: Instruction, branches: Mapping[int, set[bool]]) -> Instruction:
    """A branch that only ever went one way, as an instruction that must go that way."""
    ways = branches.get(instruction.address)
    if ways == {True}:
        return replace(instruction, opcode="s_branch", text=f"s_branch {instruction.operands[-1].text}")
    if ways == {False}:
        return replace(instruction, opcode="s_nop", operands=(Operand("0"),), text="s_nop 0", immediate=0)
    return instruction
