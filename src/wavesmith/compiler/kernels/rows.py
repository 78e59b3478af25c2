"""A kernel on whole rows. It holds a row in registers where that fits, and else reads it again for each pass.

Code that holds a row is written once for each number of runs that a wave may have, so its waits are exact and only its
last run minds the edge. Branches around single runs would be smaller, but every wait after one would have to drain.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from wavesmith.compiler.kernels import isa, lanes, runs
from wavesmith.compiler.kernels.abi import Entry
from wavesmith.compiler.kernels.accumulators import complete
from wavesmith.compiler.kernels.builder import Regs
from wavesmith.compiler.kernels.isa import log2
from wavesmith.compiler.kernels.lanes import Partial
from wavesmith.compiler.kernels.operands import Operands, Promise, kept
from wavesmith.compiler.kernels.passes import Spot, Totals, Worker, offer_amax, reductions, run_once, stored
from wavesmith.compiler.kernels.places import Places, with_parts
from wavesmith.compiler.kernels.runs import Access, Room
from wavesmith.compiler.kernels.teams import Teams
from wavesmith.compiler.kernels.tiling import RUN
from wavesmith.language.plan import Pass, Plan
from wavesmith.language.shapes import ALL, COLUMN, ROW, WHOLE, Extent
from wavesmith.language.tensors import Tensor

_IDLE = ".Lidle"


class Rows:
    def __init__(self, entry: Entry, teams: Teams) -> None:
        self.entry, self.code, self.teams = entry, entry.code, teams
        code, self.width = entry.code, entry.code.target.wave * RUN
        self.own = isa.move_bits(code, entry.thread, log2(code.target.wave), lambda lane: lane * RUN)
        self.place = teams.place(code, entry.thread, entry.group_x, entry.m, entry.n, _IDLE)
        self.column = isa.add(code, code.new("v"), self.place.first, self.own)

    def write(self, held: Plan, streamed: Plan, most_runs: int, unrolled: int) -> None:
        """A wave holds up to `most_runs` runs. Otherwise a pass of a loop takes `unrolled`."""
        code, place = self.code, self.place
        parts = Extent(self.teams.strip, 1)
        held, streamed = (with_parts(self.entry, plan, parts) for plan in (held, streamed))
        long, *labels = (code.new_label(stem) for stem in ("long", *["held"] * most_runs))
        if len(streamed.passes) > 1:
            longest = most_runs * self.width * (self.teams.waves if self.teams.columns else 1)
            self.entry.assumptions.append(f"no result overlaps an input if N > {longest}, since those are read again")
        if most_runs:
            code.emit("s_cmp_gt_u32", place.longest, most_runs * self.width, results=0)
            code.branch("scc1", long)
        for count in range(most_runs, 0, -1):
            if count > 1:
                code.emit("s_cmp_le_u32", place.length, (count - 1) * self.width, results=0)
                code.branch("scc1", labels[count - 2])
            code.comment(f"the wave holds {count} of the row's runs")
            with self._variant(held):
                self._held(count)
            if count > 1:
                code.label(labels[count - 2])
        code.label(long)
        code.comment("the row is read again for each pass")
        with self._variant(streamed):
            self._streamed(unrolled)
        code.label(_IDLE)
        code.end()

    @contextmanager
    def _variant(self, plan: Plan) -> Iterator[None]:
        code = self.code
        with code.scope():
            self.plan, self.totals, self.lds_end = plan, Totals(code), lanes.first_free_byte(code)
            self.places = Places(self.entry, code.new("v"), self.column, same_row=self.place.row)
            self.operands, self.loads_follow = Operands(plan, self.places), True
            yield
            code.end()

    @contextmanager
    def _each_row(self) -> Iterator[None]:
        """Of the strip. Afterwards the row is its last."""
        code, row, strip = self.code, self.place.row, self.teams.strip
        again, start = code.new_label("row"), self.lds_end
        if strip > 1:
            end = code.value("s_add_u32", row, strip)
            code.emit("s_min_u32", end, end, self.entry.m)
            code.label(again)
        with code.scope():
            code.emit("v_mov_b32", self.places.row, row)
            yield
            self.places.forget()
        if strip > 1:
            if self.lds_end > start:
                with self._in_teams():
                    isa.wait_for_stores(code)
                    isa.barrier(code)  # before the slots are written again
            code.emit("s_add_u32", row, row, 1)
            code.emit("s_cmp_lt_u32", row, end, results=0)
            code.branch("scc1", again)
            code.emit("s_sub_u32", row, row, 1)

    @contextmanager
    def _in_teams(self) -> Iterator[None]:
        """Where a row has more than one wave."""
        self.code.emit("s_cmp_eq_u32", self.place.team_bits, 0, results=0)
        with self.code.skipped_if("scc1"), self.code.scope():
            yield

    def _new_room(self, column: int) -> Room:
        code = self.code
        return Room(code.new("v"), column, *(code.new("s", code.exec.count, align=2) for _ in range(2)))

    def _measure(self, room: Room, length: Regs) -> Room:
        isa.add(self.code, room.left, length, self.own, "sub")
        runs.set_masks(self.code, room)
        return room

    def _of_row(self) -> dict[str, Promise]:
        names, _ = self.operands.given(each for one in self.plan.passes for each in (*one.work, *one.finish))
        self.places.locate(tensors := self.operands.tensors(names))
        found = self.operands.of_row(names, 0, None)
        self.places.forget(tensors)
        return found

    # A row that is held

    def _held(self, count: int) -> None:
        code, places, passes = self.code, self.places, self.plan.passes
        columns = range(0, count * self.width, self.width)
        sums = [(each, column) for one in passes for each in reductions(one.work, COLUMN) for column in columns]
        for reduction, column in sums:
            self.totals.of(reduction, column).clear()
        room = self._new_room(columns[-1])
        with self._each_row():
            spots = [Spot(0, column, room if column == columns[-1] else None, {}) for column in columns]
            self._load_first(spots, room)
            uniform = self._of_row()
            names = self.operands.given(each for one in passes for each in one.work)[1]
            places.prepare(self.operands.tensors(name for name in names if name not in spots[0].values))
            places.prepare(tensor for one in passes for tensor in self._results(one))
            for number, one in enumerate(passes):
                later = {name for other in passes[number + 1 :] for each in other.work for name in each.reads}
                self._load(one, spots)
                places.locate(results := self._results(one))
                for amax in reductions(one.work, WHOLE):
                    self.totals.of(amax).clear()
                worker = self._worker(one, uniform, later)
                for spot in spots:
                    worker.run(spot)
                worker.settle()
                worker.close()
                unread = self.operands.given(each for other in passes[number + 1 :] for each in other.work)[1]
                self.loads_follow = self.teams.strip > 1 or any(name not in spots[0].values for name in unread)
                self._finish(one, uniform, passes[number + 1 :])
                places.forget(results)
        places.locate(self.plan.stores[each.gives[0]] for each, _ in sums)
        for (reduction, column), total in self.totals.take(COLUMN).items():
            assert total.regs
            tensor = self.plan.stores[reduction.gives[0]]
            with places.at(tensor, 0, column) as place:
                runs.store_run(code, Access(tensor, *place), total.regs, room if column == columns[-1] else None)

    def _results(self, one: Pass) -> list[Tensor]:
        return stored(self.plan, (each for each in (*one.work, *one.finish) if each.extent != COLUMN))

    def _load_first(self, spots: Sequence[Spot], room: Room) -> None:
        """One load starts before anything that it does not need is worked out."""
        operands, first, (one, *_) = self.operands, spots[0], self.plan.passes
        leading = [name for name in operands.given(one.work)[1] if name in self.entry.operation.inputs][:1]
        if not first.room:
            self.places.locate(operands.tensors(leading))
            first.values |= operands.of_run(leading, 0, 0, None)
        self._measure(room, self.place.length)
        self._load(one, spots)

    def _load(self, one: Pass, spots: Sequence[Spot]) -> None:
        names = [name for name in self.operands.given(one.work)[1] if name not in spots[-1].values]
        self.places.locate(tensors := self.operands.tensors(names))
        for spot in spots:
            lacking = [name for name in names if name not in spot.values]
            spot.values |= self.operands.of_run(lacking, 0, spot.column, spot.room)
        self.places.forget(tensors)

    def _worker(self, one: Pass, uniform: dict[str, Promise], later: set[str]) -> Worker:
        worker = Worker(self.operands, one.work, self.totals, self._gather, later)
        worker.start_row({name: self._have(uniform, name) for e in one.work for name in e.reads if name in uniform})
        return worker

    @staticmethod
    def _have(uniform: dict[str, Promise], name: str) -> Regs:
        uniform[name] = regs = kept(uniform[name])
        return regs

    # A row that is read again

    def _streamed(self, unrolled: int) -> None:
        code, places, passes = self.code, self.places, self.plan.passes
        with self._each_row():
            uniform = self._of_row()
            for number, one in enumerate(passes):
                names = self.operands.given(one.work)[1]
                isa.add(code, self.column, self.place.first, self.own)
                places.locate([*self.operands.tensors(names), *stored(self.plan, (*one.work, *one.finish))])
                for each in reductions(one.work, ROW, WHOLE):
                    self.totals.of(each).clear()
                left = code.value("s_mov_b32", self.place.length)
                for count, least in ((unrolled, unrolled * self.width), (1, 1)):  # whole runs, and then what is left
                    worker = self._worker(one, uniform, set())
                    self._along(left, count, least, partial(self._piece, worker, one))
                    worker.close()
                code.free(left)
                self._finish(one, uniform, passes[number + 1 :])
                places.forget()

    def _along(self, left: Regs, count: int, least: int, use: Callable[[list[Spot]], None]) -> None:
        """Take `count` runs at a time, as long as `least` columns are left."""
        code, width = self.code, count * self.width
        again = code.new_label("along")
        code.emit("s_cmp_lt_i32", left, least, results=0)
        with code.skipped_if("scc1"), code.scope():
            code.label(again)
            room = self._measure(self._new_room(0), left) if least < width else None
            use([Spot(0, column, room, {}) for column in range(0, width, self.width)])
            self.places.move_right(width)
            code.emit("s_sub_u32", left, left, width)
            code.emit("s_cmp_lt_i32", left, least, results=0)
            code.branch("scc0", again)

    def _piece(self, worker: Worker, one: Pass, spots: list[Spot]) -> None:
        """The columns' sums pass through their partial result, which only this lane touches."""
        code, names = self.code, self.operands.given(one.work)[1]
        for spot in spots:
            spot.values |= self.operands.of_run(names, 0, spot.column, spot.room)
        sums = [(each, spot) for spot in spots for each in reductions(one.work, COLUMN)]
        totals = [self.totals.of(each, spot.column).clear() for each, spot in sums]
        if sums:
            code.free(code.value("s_and_b32", self.place.row, self.teams.strip - 1))
            with code.skipped_if("scc0"):
                for (each, spot), total in zip(sums, totals, strict=True):
                    with self.places.at(tensor := self.plan.stores[each.gives[0]], 0, spot.column) as place:
                        runs.load_runs(code, [Access(tensor, *place)], spot.room, [total])
        for spot in spots:
            worker.run(spot)
        worker.settle()
        for (each, spot), total in zip(sums, totals, strict=True):
            worker.store_run(self.plan.stores[each.gives[0]], total, spot)
        self.totals.take(COLUMN)

    # The end of a pass

    def _gather(self, partials: Sequence[Partial], extent: Extent) -> None:
        code, thread, place = self.code, self.entry.thread, self.place
        distances = lanes.whole_wave(code)
        lanes.across_lanes(code, partials, distances[: log2(extent.columns // RUN) if extent.columns else None], thread)
        if extent.columns != ALL or not self.teams.columns or not partials:
            return
        with self._in_teams():
            if self.loads_follow:
                isa.wait_for_stores(code)
            slots = lanes.Slots(place.wave, place.team_bits, self.teams.waves)
            self.lds_end = lanes.across_waves(code, partials, slots, self.lds_end, thread)

    def _finish(self, one: Pass, uniform: dict[str, Promise], later: Sequence[Pass]) -> None:
        code, operands = self.code, self.operands
        sums = self.totals.take(ROW)
        results = complete(code, list(sums.values()), lambda partials: self._gather(partials, ROW)) if sums else []
        made: dict[str, Regs] = {}
        for (reduction, _), own in zip(sums, results, strict=True):
            made |= zip(reduction.gives, own, strict=True)
        uniform |= made
        for step in one.finish:
            values = {name: operands.scalars.get(name) or self._have(uniform, name) for name in step.reads}
            made |= run_once(operands, step, values)
            uniform |= made
        self._store({name: data for name, data in made.items() if name in self.plan.stores})
        offer_amax(code, operands, self.totals.take(WHOLE).values())
        needed = {name for other in later for each in (*other.work, *other.finish) for name in each.reads}
        code.free(*(kept(uniform.pop(name)) for name in list(uniform) if name not in needed))

    def _store(self, values: dict[str, Regs]) -> None:
        """One lane of the team does."""
        code = self.code
        if not values:
            return
        code.emit("s_cmp_eq_u32", self.place.member, 0, results=0)
        code.emit(f"s_cselect_b{code.target.wave}", code.exec, 1, 0)
        for name, data in values.items():
            with self.places.at(tensor := self.plan.stores[name], 0, 0) as (pointer, offset):
                isa.store(code, data[: -(-tensor.size // 4)], pointer, offset, tensor.size)
        isa.all_lanes(code)
