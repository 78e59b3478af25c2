"""A profile as text: the summary, and the annotated listing."""

from collections.abc import Iterator, Mapping

from wavesmith.errors import counted
from wavesmith.judge.listing import RAW
from wavesmith.judge.profiler.results import Line, Loop, Profile

_MOST_LOOPS, _MOST_LINES = 10, 5


def summary(profile: Profile) -> str:
    rows = [heading(profile), *_whole(profile)]
    heaviest = sorted(profile.loops, key=lambda loop: -loop.cycles * max(loop.passes, 1))
    shown = {id(loop) for loop in heaviest[:_MOST_LOOPS]}
    for loop in profile.loops:
        rows += ["", *_loop(loop, profile)] if id(loop) in shown else []
    if others := len(profile.loops) - len(shown):
        rows += ["", f"and {counted(others, 'lighter loop')}, which --annotate and --json show"]
    if profile.assumptions:
        rows += ["", *_field("assumed", *profile.assumptions)]
    return "\n".join(rows)


def heading(profile: Profile) -> str:
    chip = profile.target if profile.target == profile.timed_as else f"{profile.target} (timed as {profile.timed_as})"
    return f"{profile.kernel or 'fragment'} on {chip}, {counted(profile.waves, 'wave')} a SIMD, {profile.label}"


def _place(loop: Loop) -> str:
    return f"{loop.file}:{loop.line}-{loop.last_line}" if loop.file else f"lines {loop.line}-{loop.last_line}"


def _whole(profile: Profile) -> Iterator[str]:
    held = profile.resources
    yield from _field("cycles", f"{profile.cycles:,} for a wave")
    yield from _field("unclassified", *_unclassified(profile))
    yield from _time(profile.cycles, profile.stalls, profile.by_latency, profile.memory_latency)
    in_loops = {id(line) for loop in profile.loops for line in loop.lines}
    outside = [line for line in profile.lines if id(line) not in in_loops]
    yield from _field("outside loops" if profile.loops else "worst lines", *_stalled_lines(outside, profile.cycles))
    yield from _field("conflicts", *_conflicts(profile.lines))
    counts = {"VGPR": held.vgprs, "AGPR": held.agprs, "SGPR": held.sgprs}
    uses = [counted(count, name) for name, count in counts.items() if count]
    uses += [f"{held.lds:,} bytes of LDS"] * (held.lds > 0)
    uses += [f"{held.scratch:,} bytes of scratch a lane"] * (held.scratch > 0)
    yield from _field("uses", ", ".join(uses) or "no registers")
    if profile.kernel:
        reason = f"{counted(held.occupancy, 'wave')} a SIMD, limited by {' and '.join(held.limited_by)}"
        others = {name: n for name, n in held.limits.items() if held.occupancy < n < held.limits["wave slots"]}
        yield from _field("occupancy", "; ".join([reason, *(f"{name} would allow {n}" for name, n in others.items())]))


def _unclassified(profile: Profile) -> Iterator[str]:
    if unknown := profile.unclassified:
        names = ", ".join(f"{count:,} {opcode}" for opcode, count in unknown.items())
        yield f"{sum(unknown.values()):,} of {counted(len(profile.lines), 'instruction')}, at a guessed cost: {names}"
    if RAW in unknown:
        yield "raw words hide their pipes, waits and loops; --decode reads them"


def _loop(loop: Loop, profile: Profile) -> Iterator[str]:
    passes = f"the whole counts {loop.passes:,} ({loop.passes_are})" if loop.passes else "not on the path"
    yield f"loop at {_place(loop)}"
    yield from _field("cycles", f"{loop.cycles:,} a pass of {counted(loop.instructions, 'instruction')}; {passes}")
    busiest = sorted(loop.busy.items(), key=lambda item: -item[1])
    yield from _field("busy", ", ".join(f"{pipe} {share:.0%}" for pipe, share in busiest) or "no pipe")
    yield from _time(loop.cycles, loop.stalls, loop.by_latency, profile.memory_latency)
    if "memory" in loop.busy and len(set(loop.by_latency.values())) == 1 < len(loop.by_latency):
        yield from _field(
            "latency", f"the same whether memory answers in {min(loop.by_latency):,} or {max(loop.by_latency):,}"
        )
    yield from _field("worst lines", *_stalled_lines(loop.lines, loop.cycles, per_pass=True))


def _time(cycles: int, stalls: Mapping[str, float], by_latency: Mapping[int, int], assumed: int) -> Iterator[str]:
    causes = {cause: round(stalled) for cause, stalled in stalls.items() if 100 * round(stalled) >= max(cycles, 1)}
    shares = ", ".join(f"{cause} {stalled:,} ({stalled / cycles:.0%})" for cause, stalled in causes.items())
    yield from _field("stalls", shares or ("under 1%" if stalls else "none"))
    if len(set(by_latency.values())) > 1:
        others = (
            f"{n:,} ({round(100 * n / cycles) - 100:+}%) at {latency:,}"
            for latency, n in by_latency.items()
            if latency != assumed
        )
        yield from _field("latency", f"memory is taken to answer in {assumed:,}; {', '.join(others)}")


def _stalled_lines(lines: list[Line], cycles: int, per_pass: bool = False) -> Iterator[str]:
    costs = ((round(sum(line.stalls.values())) * (1 if per_pass else line.runs), line) for line in lines)
    for stalled, line in sorted(costs, key=lambda pair: -pair[0])[:_MOST_LINES]:
        if stalled and 100 * stalled >= cycles:
            yield f"line {line.line}: {stalled:,} on {next(iter(line.stalls))}, at {line.text}"


def _conflicts(lines: list[Line]) -> Iterator[str]:
    found = sorted((line for line in lines if line.conflicts), key=lambda line: -(line.conflicts or 0) * line.runs)
    for line in found[:_MOST_LINES]:
        yield f"line {line.line}: {line.conflicts:g} more cycles of LDS each time, at {line.text}"
    if len(found) > _MOST_LINES:
        yield f"and {len(found) - _MOST_LINES} more, which --annotate and --json show"
    if not found and any(line.conflicts is not None and line.text.startswith("ds_") for line in lines):
        yield "none in LDS"


def _field(name: str, *values: str) -> Iterator[str]:
    for number, value in enumerate(values):
        yield f"  {'' if number else name:<15}{value}"


def annotated(profile: Profile) -> str:
    opening = {id(min(loop.lines, key=lambda line: line.line)): loop for loop in profile.loops}
    in_loops = {id(line) for loop in profile.loops for line in loop.lines}
    rows, file = [f"{'line':>7}{'runs':>8}{'cycles':>8}  {'of which stalled':<26}  instruction, {profile.label}"], None
    for line in profile.lines:
        if line.file != file and (file := line.file):
            rows.append(f"{file}:")
        if loop := opening.get(id(line)):
            rows.append(f"{'':>51}┌ loop: {loop.cycles:,} cycles a pass, matrix {loop.matrix_busy:.0%} busy")
        is_timed = line.runs or id(line) in in_loops
        stalls = ", ".join(f"{round(stalled):,} {cause}" for cause, stalled in line.stalls.items() if round(stalled))
        figures = f"{line.line:>7}{line.runs:>8,}{f'{round(line.cycles):,}' if is_timed else '':>8}  {stalls:<26}"
        conflicts = f"  ; bank conflicts add {line.conflicts:g} cycles of LDS" if line.conflicts else ""
        rows.append(f"{figures}{'│' if id(line) in in_loops else ' '} {line.text}{conflicts}")
    return "\n".join(rows)
