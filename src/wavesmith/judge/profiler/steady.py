"""A loop's steady state: one pass, repeated until the queues and the waves have settled."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from wavesmith.judge.profiler.simulation import Run, simulate
from wavesmith.judge.profiler.steps import Timed
from wavesmith.judge.profiler.tally import Tally
from wavesmith.timing import Pipe, Timing

LEAST_PASSES = 4  # one to settle, two to measure, and one that keeps the last wave company
_ENOUGH_PASSES = 17
_ENOUGH_ACCESSES = 512  # to fill the memory path several times over


@dataclass(frozen=True)
class Steady:
    cycles: float  # that each wave takes for a pass, while all of them run
    busy: dict[Pipe, float]  # the share of those in which each pipe works
    run: Run  # of fewer waves than were asked for, if `work` did not reach
    measured: list[range]  # each wave's issues in the steady state: whole passes
    is_rough: bool  # `work` cut the waves or the passes short

    def tally(self, timing: Timing, length: int) -> Tally:
        """For one pass of `length` steps."""
        tally, share = Tally(), length / sum(map(len, self.measured))
        for issues, span in zip(self.run.issues, self.measured, strict=True):
            tally.add(timing, issues[span.start - 1 : span.stop + 1], 0, [0, *[share] * len(span), 0])
        return tally


def steady_state(
    timing: Timing,
    steps: Sequence[Timed],
    *,
    waves: int = 1,
    together: int = 1,
    memory_latency: int | None = None,
    work: int = 200_000,
    enough: int = _ENOUGH_PASSES,
) -> Steady:
    """`steps` are one pass, with the branch back. About `work` instructions are simulated, at the most.

    Each `together` of the SIMD's `waves` are of one workgroup, and meet at its barriers. Workgroups are spread evenly
    over a pass. What one pass loads is still in flight in the next.
    """
    demand = pipe_cycles(timing, steps)
    accesses = sum(step.cost.pipe in (Pipe.LDS, Pipe.MEMORY) for step in steps)
    wanted = max(enough, _ENOUGH_ACCESSES // (accesses * waves) if accesses else 0)
    paths, together = fewer_waves([steps] * waves, together, work // LEAST_PASSES)
    passes = max(LEAST_PASSES, min(wanted, work // (len(steps) * len(paths))))
    at_least = max(sum(step.cost.hold for step in steps), waves * max(demand.values(), default=0))
    run = simulate(
        timing,
        [list(paths[0]) * passes] * len(paths),
        together=together,
        memory_latency=memory_latency,
        stagger=int(at_least) * together // len(paths),
    )
    measured, first_to_end = [], min(run.ends)
    for issues in run.issues:
        starts = range(0, len(issues), len(steps))
        last = max(sum(issues[start].time <= first_to_end for start in starts) - 1, 2)
        measured.append(range(starts[max(last // 4, 1)], starts[last]))
    pairs = zip(run.issues, measured, strict=True)
    time = sum(issues[span.stop].time - issues[span.start].time for issues, span in pairs)
    # A queue that is still filling must not flatter the loop.
    cycles = max(time * len(steps) / sum(map(len, measured)), at_least, 1)
    busy = {pipe: waves * used / cycles for pipe, used in demand.items()}
    return Steady(cycles, busy, run, measured, len(paths) < waves or passes < min(wanted, 2 * LEAST_PASSES))


def pipe_cycles(timing: Timing, steps: Iterable[Timed]) -> dict[Pipe, float]:
    """How long one wave's steps keep each pipe busy. LDS and the memory path serve several SIMDs."""
    used: Counter[Pipe] = Counter()
    for step in steps:
        used[step.cost.pipe] += step.moves or step.cost.busy
    scales = dict.fromkeys((Pipe.MATRIX, Pipe.VALU, Pipe.TRANS, Pipe.SCALAR), 1.0)
    scales |= {Pipe.LDS: timing.simds / timing.lds_rate, Pipe.MEMORY: timing.simds / timing.memory_rate}
    return {pipe: used[pipe] * scale for pipe, scale in scales.items() if used[pipe]}


def fewer_waves(paths: Sequence[Sequence[Timed]], together: int, work: int) -> tuple[list[Sequence[Timed]], int]:
    """Paths of at most `work` steps in all, and how many of them make a workgroup.

    Where there are too many, one wave stands for several that move in step: it takes their share of every pipe.
    """
    longest, count = max(map(len, paths)), len(paths)
    share = next((n for n in range(1, count) if count % n == 0 and count // n * longest <= work), count)
    if share == 1:
        return list(paths), together
    steps = {id(step): step for path in paths[::share] for step in path}
    costs = {step.cost for step in steps.values()}
    dearer = {cost: cost._replace(port=cost.port * share, busy=cost.busy * share) for cost in costs}
    heavy = {key: replace(step, cost=dearer[step.cost], moves=step.moves * share) for key, step in steps.items()}
    return [[heavy[id(step)] for step in path] for path in paths[::share]], -(-together // share)
