"""One pass of a plan, on a lane's runs: its steps pasted, its reductions added to, and its results stored.

Work is done run by run, up to the first reduction that needs several runs at once. A sum of exponentials waits for
the end of the lane's row, and a quantiser for `settle`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from wavesmith.compiler.kernels import isa, runs
from wavesmith.compiler.kernels.accumulators import Accumulator, Peak, accumulator, complete
from wavesmith.compiler.kernels.builder import Builder, Regs
from wavesmith.compiler.kernels.fp4 import converts_natively, native_codes, nibbles
from wavesmith.compiler.kernels.lanes import Partial, across_lanes, identity, whole_wave
from wavesmith.compiler.kernels.operands import Operands, Promise, kept
from wavesmith.compiler.kernels.runs import Access, Room
from wavesmith.compiler.kernels.stages import MOST_TEMPORARIES, Instance, compile_stage
from wavesmith.compiler.kernels.tiling import RUN
from wavesmith.language.graph import Op, leaf
from wavesmith.language.plan import Plan, Reduction, Step
from wavesmith.language.shapes import COLUMN, WHOLE, Extent
from wavesmith.language.tensors import Tensor

Work: TypeAlias = Step | Reduction
Gather: TypeAlias = Callable[[Sequence[Partial], Extent], None]  # completes partials over the lanes of one extent


@dataclass
class Spot:
    """A run, which lies so far past the lane's first, and the values that it has."""

    row: int
    column: int
    room: Room | None
    values: dict[str, Promise]


class Totals:
    """The reductions that outlast a run. Those over columns have an accumulator for each place in the row."""

    def __init__(self, code: Builder) -> None:
        self.code, self.open = code, dict[tuple[Reduction, int], Accumulator]()

    def of(self, reduction: Reduction, column: int = 0) -> Accumulator:
        by_column = reduction.extent == COLUMN
        key = reduction, column * by_column
        if key not in self.open:
            self.open[key] = accumulator(self.code, reduction.kind, reduction.fmt, by_column)
        return self.open[key]

    def take(self, extent: Extent) -> dict[tuple[Reduction, int], Accumulator]:
        return {key: self.open.pop(key) for key in list(self.open) if key[0].extent == extent}


def reductions(work: Iterable[Work], *extents: Extent) -> list[Reduction]:
    return [each for each in work if isinstance(each, Reduction) and each.extent in extents]


def stored(plan: Plan, work: Iterable[Work]) -> list[Tensor]:
    """All but the absolute maximum, which has no place among the elements."""
    return [plan.stores[name] for each in work for name in each.gives if name in plan.stores and each.extent != WHOLE]


def offer_amax(code: Builder, operands: Operands, peaks: Iterable[Accumulator]) -> None:
    for peak in peaks:
        code.comment("one lane offers the wave's absolute maximum")
        base, (size,) = operands.entry.load("amax"), peak.partials()
        across_lanes(code, [size], whole_wave(code), operands.entry.thread)
        pointer = isa.copied(code, base)
        isa.only_lanes(code, 1)
        isa.atomic_unsigned_max(code, size.regs, pointer)
        isa.all_lanes(code)
        code.free(base, size.regs, pointer)


def run_once(operands: Operands, step: Step, values: Mapping[str, Regs]) -> dict[str, Regs]:
    """A step on single values, which are left as they are."""
    code, program = operands.code, step.program
    leaves = {each: leaf(Op.INPUT, each.attr, each.fmt) for each in program.scalars}
    copies = {name: isa.copied(code, values[name]) for name in step.reads if values[name].file == "s"}
    stage = compile_stage(program.with_leaves(leaves), code.target, 1, keep=step.reads)
    with Instance(code, stage) as instance:
        instance.set_up({})
        results = instance.run({name: values[name] for name in step.reads} | copies)
    code.free(*copies.values())
    return dict(zip(step.gives, results, strict=True))


def _is_group(extent: Extent) -> bool:
    return extent.columns > 1


class Worker:
    def __init__(
        self,
        operands: Operands,
        work: Sequence[Work],
        totals: Totals,
        gather: Gather,
        outliving: Collection[str] = (),
        products: str = "v",
        temporaries: int = MOST_TEMPORARIES,
    ) -> None:
        """The values named in `outliving` stay in their spots. `products` is the file that those lie in."""
        self.operands, self.code, self.plan, self.places = operands, operands.code, operands.plan, operands.places
        self.work, self.totals, self.gather = work, totals, gather
        self.late = next((n for n, each in enumerate(work) if _is_group(each.extent)), len(work))
        exponentials = (n for n, each in enumerate(work) if isinstance(each, Reduction) and each.kind == "exp")
        self.early = next(exponentials, self.late)
        self.live = [{*outliving, *(name for each in work[n + 1 :] for name in each.reads)} for n in range(len(work))]
        self.in_row: list[Spot] = []
        self.in_groups: list[Spot] = []
        self.uniform: dict[str, Regs] = {}
        self.instances = {
            each: self._instance(each, live, products, temporaries)
            for each, live in zip(work, self.live, strict=True)
            if isinstance(each, Step) and not _is_group(each.extent) and not self._is_native(each)
        }
        self.start_row({})

    def _instance(self, step: Step, live: Collection[str], products: str, temporaries: int) -> Instance:
        operands, values = self.operands, self.plan.values
        shared = [each for each in step.program.inputs if values[each.attr].extent.columns != 1]
        program = step.program.with_leaves({each: leaf(Op.SCALAR, each.attr, each.fmt) for each in shared})
        files = [(each.attr, "v") for each in program.scalars if each.attr not in operands.scalars]
        files += [(name, products) for name in operands.operation.products if name in step.reads]
        if sum(step in each.work for each in self.plan.passes) > 1:  # it must give the same bits in each
            live = step.reads
        keep = tuple(each.attr for each in program.inputs if each.attr in live)
        stage = compile_stage(program, self.code.arithmetic_target, RUN, tuple(files), keep, temporaries)
        if step.program.text == operands.operation.program.text:  # and no quantiser's
            operands.entry.assumptions += stage.piece.assumptions
        return Instance(self.code, stage, operands.seed)

    def _is_native(self, step: Step) -> bool:
        return self._is_fp4(step.gives[0]) and converts_natively(self.operands.operation)

    def _is_fp4(self, name: str) -> bool:
        return name in self.plan.stores and self.plan.stores[name].extent == Extent(1, 2)

    def close(self) -> None:
        for each in self.instances.values():
            each.close()

    def start_row(self, uniform: Mapping[str, Regs]) -> None:
        """Sets up each step that has all its scalars now, and for which some are new."""
        self.uniform = {**self.operands.scalars, **uniform}
        for step, instance in self.instances.items():
            wanted = self._scalars_of(step)
            is_new = not instance.is_set_up or any(name in uniform for name in wanted)
            if is_new and all(name in self.uniform for name in wanted):
                instance.set_up({name: self.uniform[name] for name in wanted})

    def _scalars_of(self, step: Step) -> list[str]:
        return [name for name in step.reads if self.plan.values[name].extent.columns != 1]

    def run(self, spot: Spot) -> None:
        for name in dict.fromkeys(name for each in self.work for name in each.reads if name in spot.values):
            spot.values[name] = kept(spot.values[name])
        for number in range(self.early):
            self._do(number, [spot], {})
        self.in_row.append(spot)

    def end_row(self) -> None:
        spots, self.in_row = self.in_row, []
        for number in range(self.early, self.late) if spots else ():
            self._do(number, spots, {})
        self.in_groups += spots

    def settle(self) -> None:
        """The runs so far make whole groups."""
        self.end_row()
        spots, self.in_groups = self.in_groups, []
        size = max((each.extent.columns for each in self.work), default=1)
        groups: dict[int, list[Spot]] = {}
        for spot in spots:
            groups.setdefault(spot.column // size if size > 1 else 0, []).append(spot)
        shared: list[dict[str, Regs]] = [{} for _ in groups]
        for number in range(self.late, len(self.work)) if spots else ():
            work = self.work[number]
            if isinstance(work, Reduction) and _is_group(work.extent):
                self._measure(work, list(groups.values()), shared)
            elif isinstance(work, Reduction):
                self._do(number, spots, {})
            else:
                for group, own in zip(groups.values(), shared, strict=True):
                    self._do(number, group, own)
        self.code.free(*(regs for own in shared for regs in own.values()))

    def _do(self, number: int, spots: Sequence[Spot], shared: dict[str, Regs]) -> None:
        work = self.work[number]
        if isinstance(work, Reduction):
            self._reduce(work, spots)
        elif _is_group(work.extent):
            shared |= run_once(self.operands, work, self.uniform | shared)
            for name in work.gives:
                self.store_single(name, shared[name], spots[0])
        elif work in self.instances and any(name in shared for name in work.reads):
            self.instances[work].set_up({name: (self.uniform | shared)[name] for name in self._scalars_of(work)})
        for spot in spots:
            if isinstance(work, Step) and not _is_group(work.extent):
                self._step(work, spot, shared)
            for name in [name for name in (*work.reads, *work.gives) if name not in self.live[number]]:
                if name in spot.values:
                    self.code.free(kept(spot.values.pop(name)))

    def _step(self, step: Step, spot: Spot, shared: Mapping[str, Regs]) -> None:
        code = self.code
        inputs = {name: kept(spot.values[name]) for name in step.reads if name not in self._scalars_of(step)}
        if self._is_native(step):
            results = [native_codes(code, inputs[step.reads[0]], shared[step.reads[1]])]
        else:
            instance = self.instances[step]
            index = self.operands.element_index(spot.row, spot.column) if instance.needs_index else None
            results = instance.run(inputs, index)
            code.free(*filter(None, [index]))
            for name in instance.spent(inputs):
                del spot.values[name]
            if self._is_fp4(step.gives[0]):
                results[0] = nibbles(code, results[0])
        spot.values |= zip(step.gives, results, strict=True)
        for name, data in zip(step.gives, results, strict=True):
            if name in self.plan.stores:
                self.store_run(self.plan.stores[name], data, spot)

    def _padded(self, reduction: Reduction, spot: Spot) -> list[Regs]:
        """Its operands in VGPRs, where what lies past the edge counts for nothing."""
        own = {name: isa.in_vgprs(self.code, kept(spot.values[name])) for name in dict.fromkeys(reduction.of)}
        runs.pad(self.code, list(own.values()), identity(reduction.kind, reduction.fmt), spot.room)
        return [own[name] for name in reduction.of]

    def _reduce(self, reduction: Reduction, spots: Sequence[Spot]) -> None:
        if reduction.extent == WHOLE and self._is_measured(reduction):
            return
        for some in [spots] if reduction.kind == "exp" else [[spot] for spot in spots]:
            padded = [regs for spot in some for regs in self._padded(reduction, spot)]
            self.totals.of(reduction, some[0].column).add(*padded)
            self.code.free(*(regs for regs in padded if all(regs not in spot.values.values() for spot in some)))

    def _is_measured(self, amax: Reduction) -> bool:
        """Whether it can be had from the maxima of groups."""
        return any(isinstance(each, Reduction) and _is_group(each.extent) and each.of == amax.of for each in self.work)

    def _measure(self, reduction: Reduction, groups: list[list[Spot]], shared: list[dict[str, Regs]]) -> None:
        peaks = [Peak(self.code) for _ in groups]
        for peak, group in zip(peaks, groups, strict=True):
            for spot in group:
                peak.add(*self._padded(reduction, spot))
        sizes = complete(self.code, peaks, lambda partials: self.gather(partials, reduction.extent))
        for own, (size,) in zip(shared, sizes, strict=True):
            own[reduction.gives[0]] = size
            for amax in reductions(self.work, WHOLE):
                total = self.totals.of(amax)
                assert isinstance(total, Peak)
                total.add_size(size)

    def store_run(self, tensor: Tensor, data: Regs, spot: Spot) -> None:
        with self.places.at(tensor, spot.row, spot.column) as place:
            runs.store_run(self.code, Access(tensor, *place), data, spot.room)

    def store_single(self, name: str, data: Regs, spot: Spot) -> None:
        """If it is a result. It is that of the group which starts at `spot`, whose lanes all store the same."""
        if tensor := self.plan.stores.get(name):
            with (
                self.places.at(tensor, spot.row, spot.column) as (pointer, offset),
                runs.where_any(self.code, spot.room),
            ):
                isa.store(self.code, data[: -(-tensor.size // 4)], pointer, offset, tensor.size)
