"""Run waves through one SIMD, each along a given path.

The compute unit's other SIMDs are taken to do the same work at the same time. So they need no waves of their own: they
leave this one its share of LDS and of the memory path.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wavesmith.judge.profiler.steps import Timed
from wavesmith.timing import Pipe, Simd, Stall, Timing, Wave

_RETURNS = (Pipe.LDS, Pipe.MEMORY, Pipe.SCALAR_MEMORY)


class Issue(NamedTuple):
    step: Timed
    time: int
    stalled: int  # cycles just before that, in which the wave issued nothing
    cause: Stall | None
    done: int  # when its pipe is free again, or its data has come


class Run(NamedTuple):
    issues: list[list[Issue]]  # by wave
    ends: list[int]  # when a plain instruction could follow each wave's last


def simulate(
    timing: Timing,
    paths: Sequence[Sequence[Timed]],
    *,
    together: int = 1,
    memory_latency: int | None = None,
    stagger: int = 0,
) -> Run:
    """One wave for each path. Each `together` neighbours are one workgroup, which starts `stagger` after the last."""
    latency = timing.memory_latency if memory_latency is None else memory_latency
    unit = _Unit(timing, latency)
    waves = [_Runner(now=number // together * stagger, path=path) for number, path in enumerate(paths)]
    for first in range(0, len(waves), together):
        for wave in (group := waves[first : first + together]):
            wave.group = group
    queue = [(wave.now, wave.now, number) for number, wave in enumerate(waves) if wave.path]
    parked: set[int] = set()  # at a barrier
    while queue:
        *_, number = heapq.heappop(queue)
        wave = waves[number]
        arrivals = len(wave.arrivals)
        wake = unit.advance(wave, queue[0][:2] if queue else None)
        if wake is not None:
            heapq.heappush(queue, (wake, wave.now, number))
        elif not wave.has_ended:
            parked.add(number)
        if parked and (wave.has_ended or len(wave.arrivals) > arrivals):
            for other in parked:
                heapq.heappush(queue, (waves[other].now, waves[other].now, other))
            parked.clear()
    return Run([wave.issues for wave in waves], [wave.end for wave in waves])


@dataclass(slots=True)
class _Runner(Wave):
    path: Sequence[Timed] = ()
    issues: list[Issue] = field(default_factory=list)
    flight: dict[str, deque[tuple[int, Stall]]] = field(default_factory=lambda: defaultdict(deque))
    group: list["_Runner"] = field(default_factory=list)
    arrivals: list[int] = field(default_factory=list)  # at each barrier so far
    passed: int = 0  # barriers
    jumped: int = 0  # what a taken branch has just cost
    end: int = 0

    @property
    def has_ended(self) -> bool:
        return len(self.issues) == len(self.path)


class _Channel:
    """A queue in front of something that moves so many bytes a cycle, in order."""

    def __init__(self, cycles_a_byte: float, depth: int) -> None:
        self.cycles_a_byte = cycles_a_byte
        self.starts = deque([0.0] * depth, depth)
        self.free = 0.0

    @property
    def has_room(self) -> int:
        return int(self.starts[0])

    def serve(self, size: int, time: float) -> float:
        """When it starts."""
        start = max(time, self.free)
        self.starts.append(start)
        self.free = start + size * self.cycles_a_byte
        return start


class _Unit:
    def __init__(self, timing: Timing, memory_latency: int) -> None:
        self.timing, self.simd, self.memory_latency = timing, Simd(timing), memory_latency
        self.lds = _Channel(timing.simds / timing.lds_rate, timing.lds_queue)
        self.memory = _Channel(timing.simds / timing.memory_rate, timing.memory_queue)
        self.loads: deque[tuple[int, int]] = deque()  # in flight: when each returns, and its bytes
        self.load_bytes = 0

    def advance(self, wave: _Runner, rival: tuple[int, int] | None) -> int | None:
        """Issue until another wave's turn comes. Gives when this one wants its next; None at a barrier or its end."""
        simd, path, issues = self.simd, wave.path, wave.issues
        for at in range(len(issues), len(path)):
            step = path[at]
            pipe = step.cost.pipe
            time, cause = simd.earliest(step, wave)
            if pipe is Pipe.NONE:
                if step.signals and len(wave.arrivals) == wave.passed:
                    wave.arrivals.append(time)
                    if rival or len(wave.group) > 1:
                        return time
                if step.awaits and (opens := self._barrier_opens(wave)) is None:
                    return None
                time, cause = self._after_waits(step, wave, time, cause)
                if step.awaits and opens is not None and opens > time:
                    time, cause = opens, Stall.BARRIER
            elif pipe is Pipe.LDS and self.lds.has_room > time:
                time, cause = self.lds.has_room, Stall.LDS
            elif pipe is Pipe.MEMORY and self.memory.has_room > time:
                time, cause = self.memory.has_room, Stall.MEMORY
            if rival and (time, wave.now) > rival:
                return time
            stalled = time - wave.now + wave.jumped
            cause = Stall.BRANCH if wave.jumped > time - wave.now else cause
            simd.issue(step, wave, time)
            done = self._access(step, wave, time) if pipe in _RETURNS else simd.free[pipe]
            issues.append(Issue(step, time, stalled, cause, done))
            wave.passed += step.awaits and len(wave.arrivals) > wave.passed
            is_taken = pipe is Pipe.BRANCH and at + 1 < len(path) and path[at + 1].index != step.index + 1
            wave.jumped = self.timing.taken_branch - step.cost.hold if is_taken else 0
            wave.now += wave.jumped
        wave.end = simd.end(wave)
        return None

    def _barrier_opens(self, wave: _Runner) -> int | None:
        """A wave that has ended no longer counts."""
        if len(wave.arrivals) == wave.passed:
            return 0
        if any(len(other.arrivals) <= wave.passed and not other.has_ended for other in wave.group):
            return None
        return max(other.arrivals[wave.passed] for other in wave.group if len(other.arrivals) > wave.passed)

    @staticmethod
    def _after_waits(step: Timed, wave: _Runner, time: int, cause: Stall | None) -> tuple[int, Stall | None]:
        for counter, most in step.waits:
            flight = wave.flight[counter]
            if len(flight) > most and (last := flight[-1 - most])[0] > time:
                time, cause = last
        return time, cause

    def _access(self, step: Timed, wave: _Runner, time: int) -> int:
        """When it is complete."""
        timing, pipe = self.timing, step.cost.pipe
        if pipe is Pipe.LDS:
            self.lds.serve(step.moves, time)
            done = int(self.lds.free) + timing.lds_latency  # the last SIMD's, for which a barrier would wait
        elif pipe is Pipe.MEMORY and not step.invalidates:
            done = int(self.memory.serve(step.moves, self._room_in_flight(step.moves, time))) + self.memory_latency
            self.loads.append((done, step.moves))
            self.load_bytes += step.moves
            if step.to_lds:
                self.lds.free = max(self.lds.free, time) + step.moves * self.lds.cycles_a_byte
        else:
            done = time + timing.scalar_latency
        for counter in step.counters:
            flight = wave.flight[counter]
            while flight and flight[0][0] <= time:
                flight.popleft()
            own = done, Stall.LDS if pipe is Pipe.LDS else Stall.MEMORY
            flight.append(max(own, flight[-1]) if flight else own)  # a counter falls in order
        return done

    def _room_in_flight(self, size: int, time: int) -> int:
        while self.loads and (self.load_bytes + size) * self.timing.simds > self.timing.memory_in_flight:
            returns, freed = self.loads.popleft()
            time, self.load_bytes = max(time, returns), self.load_bytes - freed
        return time
