"""Draw a timeline of one SIMD: what each wave issues or waits for, and below it what each pipe does."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from wavesmith import pictures
from wavesmith.judge.listing import Listing
from wavesmith.judge.profiler import report
from wavesmith.judge.profiler.results import PIPE_NAMES, Loop, Profile
from wavesmith.judge.profiler.simulation import Issue, Run
from wavesmith.timing import Pipe, Stall, Timing, timing_of

Spans = list[tuple[float, float]]  # each a start and a stop

_COLOURS = {
    Pipe.MATRIX: "#0072b2",
    Pipe.VALU: "#009e73",
    Pipe.TRANS: "#cc79a7",
    Pipe.SCALAR: "#555555",
    Pipe.LDS: "#e69f00",
    Pipe.MEMORY: "#d55e00",
}
_DRAWN_AS = {Pipe.NONE: Pipe.SCALAR, Pipe.BRANCH: Pipe.SCALAR, Pipe.SCALAR_MEMORY: Pipe.SCALAR}
_STALL_COLOURS = {Stall(name): _COLOURS[pipe] for pipe, name in PIPE_NAMES.items()} | {
    Stall.BARRIER: "#7b3fc4",
    Stall.DEPENDENCY: "#a6a600",
    Stall.BRANCH: "#00b7c7",
    Stall.NOP: "#000000",
}
_OTHER_STALL = "#8c6d31"
_PALE = 0.28  # a wait has the colour of what it waits for
_LEAST_CYCLES = 300  # a short loop is shown for several passes
_MOST_PASSES, _MOST_WAVES, _MOST_MARKS = 4, 8, 6
_PIXELS = 1000  # across the time axis


class Timeline(NamedTuple):
    """The run of a loop in its steady state, or of the whole."""

    run: Run
    span: range  # of the first wave's issues
    loop: Loop | None


def draw(profile: Profile, timeline: Timeline, listing: Listing, path: Path) -> None:
    from matplotlib.patches import Patch

    timing, loop = timing_of(listing.target), timeline.loop
    edges = _edges(timeline)
    waves = [[each for each in issues if _reaches(each, edges)] for issues in timeline.run.issues]
    pipes = _pipe_spans(timing, waves)
    shown = waves[:_MOST_WAVES]
    with pictures.figure(path, (11, 2.2 + 0.36 * (len(shown) + len(pipes)))) as figure:
        above, below = figure.subplots(2, sharex=True, height_ratios=(len(shown) + 0.9, max(len(pipes), 1)))
        causes: dict[Stall, str] = {}
        for row, issues in enumerate(shown):
            causes |= _draw_wave(above, row, issues, edges)
        _mark_stalls(above, waves[0], edges, listing)
        _draw_pipes(below, pipes, edges, loop)
        above.set(ylim=(len(shown) - 0.5, -1.4), xlim=(0, max(edges[-1] - edges[0], 1)))
        above.set_yticks(range(len(shown)), [f"wave {number}" for number in range(len(shown))])
        for axes in (above, below):
            axes.tick_params(axis="y", length=0)
            axes.spines[["top", "left", "right"]].set_visible(False)
            for edge in edges[1:-1]:
                axes.axvline(edge - edges[0], color="black", linewidth=0.7, linestyle=":")
        above.tick_params(axis="x", length=0)
        below.set_xlabel(f"modelled cycles{f', over {len(edges) - 1} passes' if len(edges) > 2 else ''}")
        figure.suptitle(_title(profile, timeline), parse_math=False, x=0.01, horizontalalignment="left", fontsize=10)
        handles = [Patch(color=colour, alpha=_PALE, linewidth=0, label=cause) for cause, colour in causes.items()]
        key = "A wave's solid bars are issues, in their pipe's colour."
        key += " Its pale bars are stalls, on:" if causes else ""
        handles = handles or [Patch(visible=False, label=" ")]
        figure.legend(handles=handles, title=key, loc="outside lower center", ncols=len(handles), frameon=False)


def _title(profile: Profile, timeline: Timeline) -> str:
    figures = f"{profile.cycles:,} cycles"
    if loop := timeline.loop:
        figures = f"loop at lines {loop.line}-{loop.last_line}: {loop.cycles:,} cycles a pass"
    elif profile.loops:
        figures += ", of which only the first passes of each loop are drawn"
    if len(set((loop or profile).by_latency.values())) > 1:
        figures += f", if memory answers in {profile.memory_latency:,}"
    if (simulated := len(timeline.run.issues)) < profile.waves:
        figures += f"; each wave drawn stands for {profile.waves // simulated}"
    name = profile.kernel and re.sub(r"(?<=^.{50}).{2,}(?=.{20}$)", "…", profile.kernel)  # TensileLite's are very long
    return f"{report.heading(replace(profile, kernel=name))}\n{figures}"


def _edges(timeline: Timeline) -> list[int]:
    """When each pass that is shown starts, and when the last ends."""
    issues, span = timeline.run.issues[0], timeline.span
    if not timeline.loop:
        return [0, max(timeline.run.ends)]
    passes = min(-(-_LEAST_CYCLES // timeline.loop.cycles), _MOST_PASSES)
    starts = range(span.start, span.stop + 1, timeline.loop.instructions)
    return [issues[start].time for start in starts[-passes - 1 :]]


def _reaches(issue: Issue, edges: Sequence[int]) -> bool:
    return issue.time - issue.stalled < edges[-1] and max(issue.done, issue.time + issue.step.cost.hold) > edges[0]


def _bars(axes: Any, row: int, spans: Spans, edges: Sequence[int], height: float = 0.72, **style: Any) -> None:
    """Bars that are wide enough stand apart. The others run together, and none is too thin to see."""
    pixel = (edges[-1] - edges[0]) / _PIXELS
    wide = [(start, stop - pixel) for start, stop in spans if stop - start >= 4 * pixel]
    thin = [(start, max(stop, start + pixel)) for start, stop in spans if stop - start < 4 * pixel]
    ranges = [(start - edges[0], stop - start) for start, stop in _joined(wide + thin)]
    axes.broken_barh(ranges, (row - height / 2, height), linewidth=0, **style)


def _joined(spans: Spans) -> Spans:
    joined: Spans = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _draw_wave(axes: Any, row: int, issues: Sequence[Issue], edges: Sequence[int]) -> dict[Stall, str]:
    """Gives the colour of each cause of a stall that it drew."""
    issued: dict[Pipe, Spans] = defaultdict(list)
    stalled: dict[Stall, Spans] = defaultdict(list)
    for issue in issues:
        cost = issue.step.cost
        if cost.hold:
            issued[_DRAWN_AS.get(cost.pipe, cost.pipe)].append((issue.time, issue.time + cost.lead + cost.hold))
        if issue.cause and issue.stalled:
            stalled[issue.cause].append((issue.time - issue.stalled, issue.time))
    colours = {cause: _STALL_COLOURS.get(cause, _OTHER_STALL) for cause in sorted(stalled)}
    for cause, spans in stalled.items():
        _bars(axes, row, spans, edges, height=0.44, facecolor=colours[cause], alpha=_PALE)
    for pipe, spans in issued.items():
        _bars(axes, row, spans, edges, facecolor=_COLOURS[pipe])
    return colours


def _mark_stalls(axes: Any, issues: Sequence[Issue], edges: Sequence[int], listing: Listing) -> None:
    """Name the lines of the first wave's longest stalls, as far as there is room."""
    width = edges[-1] - edges[0]
    taken: list[float] = []
    for issue in sorted(issues, key=lambda each: -each.stalled)[: 8 * _MOST_MARKS]:
        middle = issue.time - issue.stalled / 2 - edges[0]
        has_room = all(abs(middle - other) > width / 7 for other in taken) and 0 <= middle <= width
        if has_room and len(taken) < _MOST_MARKS and issue.stalled > width / 100 and issue.cause is not Stall.BRANCH:
            taken.append(middle)
            instruction = listing.instructions[issue.step.index]
            name = instruction.text if instruction.opcode.startswith("s_wait") else instruction.opcode
            label = f"line {instruction.line} waits {issue.stalled:,}\n{name[:26]}"
            place = min(max(middle, width / 16), width * 15 / 16), -0.62
            axes.text(*place, label, horizontalalignment="center", fontsize=7, parse_math=False)
            axes.plot([middle, middle], [-0.55, -0.22], color="black", linewidth=0.6)


def _pipe_spans(timing: Timing, waves: Sequence[Sequence[Issue]]) -> dict[Pipe, Spans]:
    """An access to memory lasts until its data comes; one to LDS, while all the SIMDs' bytes move."""
    spans: dict[Pipe, Spans] = {pipe: [] for pipe in _COLOURS}
    for issue in (issue for issues in waves for issue in issues):
        cost = issue.step.cost
        if cost.pipe is Pipe.LDS:
            moved = issue.done - timing.lds_latency
            spans[cost.pipe].append((moved - issue.step.moves * timing.simds / timing.lds_rate, moved))
        elif cost.pipe in spans:
            spans[cost.pipe].append((issue.time + cost.lead, issue.done))
    return {pipe: own for pipe, own in spans.items() if own}


def _draw_pipes(axes: Any, pipes: dict[Pipe, Spans], edges: Sequence[int], loop: Loop | None) -> None:
    for row, (pipe, spans) in enumerate(pipes.items()):
        if pipe is Pipe.MEMORY:
            times, depths = zip(*_in_flight(spans), strict=True)
            tops = [row + 0.4 - 0.8 * depth / max(depths) for depth in depths]
            shifted = [time - edges[0] for time in times]
            axes.fill_between(shifted, row + 0.4, tops, step="post", color=_COLOURS[pipe], linewidth=0)
            note = f"up to {max(depths)} in flight"
        else:
            _bars(axes, row, spans, edges, facecolor=_COLOURS[pipe])
            inside = sum(max(min(stop, edges[-1]) - max(start, edges[0]), 0) for start, stop in _joined(spans))
            note = f"{loop.busy[PIPE_NAMES[pipe]] if loop else inside / max(edges[-1] - edges[0], 1):.0%} busy"
        axes.text(1.008, row, note, transform=axes.get_yaxis_transform(), verticalalignment="center")
    axes.set_ylim(max(len(pipes), 1) - 0.5, -0.5)
    axes.set_yticks(range(len(pipes)), [PIPE_NAMES[pipe] for pipe in pipes])
    for label, pipe in zip(axes.get_yticklabels(), pipes, strict=True):
        label.set(color=_COLOURS[pipe], fontweight="bold")


def _in_flight(spans: Spans) -> Iterator[tuple[float, int]]:
    depth = 0
    for time, change in sorted([(start, 1) for start, _ in spans] + [(stop, -1) for _, stop in spans]):
        depth += change
        yield time, depth
