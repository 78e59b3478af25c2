"""Choose a GEMM's tile, stages and split of K for one size.

A rough count of cycles ranks every choice. The likeliest are then built, and the profiler times a workgroup of each
among as many others as the grid would put beside it. The work has a fixed budget, so equal requests choose alike.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from wavesmith.compiler.kernels.abi import Built
from wavesmith.compiler.kernels.assembling import fitter, pieces_of
from wavesmith.compiler.kernels.builder import SIMDS, OutOfRegisters
from wavesmith.compiler.kernels.chain import Chain, Step
from wavesmith.compiler.kernels.feeds import ALIGNED, UNCUT
from wavesmith.compiler.kernels.gemm import Tile, build_plan, plans
from wavesmith.compiler.kernels.mainloop import ALL_OF_K
from wavesmith.compiler.kernels.multipliers import SIDE
from wavesmith.compiler.kernels.tiling import Plan, Tiling
from wavesmith.compiler.kernels.views import split_unit
from wavesmith.compiler.machine.cycles import issue_costs
from wavesmith.compiler.machine.ir import Instruction
from wavesmith.compiler.machine.opcodes import Unit
from wavesmith.language.operation import Operation
from wavesmith.language.program import Program
from wavesmith.targets import compute_units
from wavesmith.timing import timing_of

LATENCY = 1000  # of a busy memory
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 19, 24, 32, 48, 64)
_LAUNCH = 4000  # cycles from the end of one launch to the start of the next: about 2 µs, by assumption
_BARRIER = 140  # the least that a tile's barriers cost with one stage, where no other wave fills the time
_CHIP_SHARE = 0.25  # of its units' paths to memory, that a chip's memory can feed at once
_TRAFFIC = 0.1  # the model has no caches and no power limit, so this share of LDS's and memory's time counts again
_TILES, _PLANS = 6, 8  # the most that are tried: sizes of tile, and plans of each
_HOPE = 0.6  # a tile gets a second plan if it is within this share of the best; later ones must be ever closer
_BUDGET, _ATTEMPT = 50_000, 1_500  # in instructions that are built and profiled; and what each attempt counts as well


class Wishes(NamedTuple):
    """What the user fixed."""

    tile: Tile | None = None
    waves: int | None = None
    split_k: int | None = None
    shape: Tile | None = None


class Choice(NamedTuple):
    plan: Plan
    split_k: int


class Timed(NamedTuple):
    """One launch, by the profiler."""

    waves: int  # on each SIMD
    each_pass: float  # of the main loop
    outside: float


def tune(
    operation: Operation, wishes: Wishes, fit: Callable[[Program], Program], time: Callable[[Chain, int], Timed]
) -> Choice | None:
    """`time` takes the most waves that a SIMD will have. None if no plan suits the wishes."""
    assert wishes.shape
    model, fitted = _Model(operation, wishes.shape), fitter(fit)
    splits = [wishes.split_k] if wishes.split_k else model.useful_splits()
    products = {split: _product_of(operation, split) for split in splits}
    choices = [
        Choice(replace(plan, aligned_scales=model.has_aligned_scales), split)
        for split, own in products.items()
        for plan in plans(own)
        if wishes.tile in (None, plan.tiling.tile) and wishes.waves in (None, plan.tiling.waves)
    ]
    times, spent = dict[Choice, float](), 0

    def try_next(queue: list[Choice]) -> float:
        """The cycles of its first choice that can be built. The guess errs low, so it can rule one out."""
        nonlocal spent
        while queue and spent < _BUDGET and model.guess(queue[0]) < min(times.values(), default=math.inf):
            choice, own = queue[0], products[queue.pop(0).split_k]
            spent += _ATTEMPT * bool(times)
            with suppress(OutOfRegisters):
                built = build_plan(own, fitted(own.streamed), "tuned", choice.plan)
                timed = time(Chain(own, (Step(_usual_path(built)),)), model.most_waves(choice))
                times[choice] = model.cycles(choice, built.pass_depth, timed)
                spent += len(built.instructions) * max(timed.waves // 2, 1)
                return times[choice]
        return math.inf

    queues, bests = _queues(sorted(choices, key=model.guess)), list[float]()
    while len(bests) < len(queues) and sum(map(math.isfinite, bests)) < _TILES:
        bests.append(try_next(queues[len(bests)]))
    for turn in range(1, _PLANS):
        for number in sorted(range(len(bests)), key=bests.__getitem__):
            if bests[number] <= min(bests) * (1 + _HOPE / turn**2):
                bests[number] = min(bests[number], try_next(queues[number]))
    return min(times, key=times.__getitem__, default=None)


def _usual_path(built: Built) -> Built:
    """With no launch the profiler would go wherever there is memory work: into every cut piece, and a second round."""

    def usual(each: Instruction) -> Instruction:
        label = str(each.sources[0]) if each.row.unit is Unit.BRANCH else ""
        is_taken = each.opcode == "s_cbranch_execz" or label == ALL_OF_K or UNCUT in label
        return replace(each, opcode="s_branch") if is_taken else each

    return replace(built, instructions=list(map(usual, built.instructions)))


def _product_of(operation: Operation, split: int) -> Operation:
    return next(piece.operation for piece in pieces_of(operation, split)[0] if piece.operation.product)


def _queues(ranked: list[Choice]) -> list[list[Choice]]:
    """For each size of tile, the likeliest first: its plans, each with the split that suits it best."""
    queues: dict[tuple[int, int], dict[Plan, Choice]] = {}
    for choice in ranked:
        queues.setdefault(choice.plan.tiling.tile[:2], {}).setdefault(choice.plan, choice)
    return [list(queue.values()) for queue in queues.values()]


class _Model:
    """Of the whole chip. A unit is the SIMDs that hold a workgroup: a compute unit, or on RDNA two."""

    def __init__(self, operation: Operation, shape: Tile) -> None:
        assert operation.product
        self.target, self.timing, self.product = operation.target, timing_of(operation.target), operation.product
        self.m, self.n, self.k = (max(size, 1) for size in shape)
        self.joined = SIMDS // self.timing.simds
        self.units = max(compute_units(self.target) // self.joined, 1)

    @property
    def has_aligned_scales(self) -> bool:
        scaling = self.product.a.scaling
        return scaling is not None and -(-self.k // scaling.extent.columns) % ALIGNED == 0

    def useful_splits(self) -> list[int]:
        """Those that leave no range empty."""
        return [split for split in _SPLITS if (split - 1) * self._range(split) < self.k]

    def most_waves(self, choice: Choice) -> int:
        """That the grid has for a SIMD."""
        return -(-self._each(choice) * choice.plan.tiling.waves // SIMDS)

    def cycles(self, choice: Choice, pass_depth: int, timed: Timed) -> float:
        tiling = choice.plan.tiling
        together = min(max(timed.waves * SIMDS // tiling.waves, 1), self._fitting_lds(choice.plan), self._each(choice))
        return self._total(choice, together, timed.each_pass * tiling.depth / pass_depth, timed.outside)

    def guess(self, choice: Choice) -> float:
        """The same with no code. The busiest pipe, or else the latency of memory, sets a tile's time."""
        plan, tiling, timing = choice.plan, choice.plan.tiling, self.timing
        loaded = tiling.stage_bytes
        vgprs = tiling.accumulators + 64 + (0 if plan.is_direct else plan.ahead * loaded // 4 // tiling.threads)
        pool = tiling.multiplier.family.simd_vgprs * 64 * SIMDS
        room = min(self._fitting_lds(plan), pool // (vgprs * tiling.threads))
        together = min(max(room, 1), self._each(choice))
        in_flight = min(together * loaded * plan.ahead, timing.memory_in_flight * self.joined)
        busy = (self._multiplying(tiling), *self._moving(tiling), loaded * LATENCY / in_flight)
        outside = 3 * LATENCY + together * 8 * tiling.accumulators * timing.issue * -(-tiling.waves // SIMDS) / 2
        is_alone = together * tiling.waves <= SIMDS
        each_tile = together * max(busy) + is_alone * _BARRIER / plan.stages**2
        return self._total(choice, together, each_tile, outside) * (1 if room else 2)

    def _total(self, choice: Choice, together: int, each_tile: float, outside: float) -> float:
        """`together` workgroups share a unit, and take these cycles for a tile of K, and for all but their loop."""
        tiling, split = choice.plan.tiling, choice.split_k
        tiles = -(-self._range(split) // tiling.depth)
        each_tile += _TRAFFIC * together * sum(self._moving(tiling))
        cycles = (outside + tiles * each_tile) * self._each(choice) / together
        if split == 1:
            return cycles
        sums = 4 * split * self.m * self.n * tiling.parts
        rate = _CHIP_SHARE * compute_units(self.target) * self.timing.memory_rate
        return cycles + _LAUNCH + LATENCY * (1 + split / 8) + 2 * sums / rate

    def _fitting_lds(self, plan: Plan) -> int:
        return self.target.lds_bytes * self.joined // plan.lds_bytes

    def _range(self, split: int) -> int:
        unit = split_unit(self.product)
        return -(-self.k // (unit * split)) * unit if split > 1 else self.k

    def _each(self, choice: Choice) -> int:
        """The workgroups of the busiest unit."""
        rows, columns, _ = choice.plan.tiling.tile
        return -(-choice.split_k * -(-self.m // rows) * -(-self.n // columns) // self.units)

    def _multiplying(self, tiling: Tiling) -> float:
        """A unit's cycles for one workgroup's tile of K."""
        opcode, depth, modifiers = tiling.multiplier.product
        if opcode:
            each = issue_costs([Instruction(opcode, modifiers=modifiers)], self.target)[0].busy / depth
        else:
            each = SIDE * SIDE * self.timing.issue / self.target.wave
        return each * tiling.depth * tiling.rows * tiling.w_rows / SIDE**2 / min(tiling.waves, SIMDS)

    def _moving(self, tiling: Tiling) -> tuple[float, float]:
        """The same for memory and for LDS."""
        copies = tiling.multiplier.groups // tiling.multiplier.spread  # of an operand among a wave's lanes
        read = tiling.waves * copies * sum(tiling.wave_rows_of(is_w) * tiling.row_bytes(is_w) for is_w in (False, True))
        rates = (self.joined * rate for rate in (self.timing.memory_rate, self.timing.lds_rate))
        return tiling.stage_bytes / next(rates), (read + tiling.stage_bytes) / next(rates)
