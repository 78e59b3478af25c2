"""From a lane's products, if it has any, to stored results: one pass over a tile, in a GEMM or an elementwise kernel.

A wave that lies wholly inside the matrix runs code with no masks. The others run a second copy that minds the edges.
A reduction along a row or a column is left partial: each wave stores that of its own block.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from wavesmith.compiler.kernels import isa, lanes
from wavesmith.compiler.kernels.abi import Built, Entry
from wavesmith.compiler.kernels.accumulators import Accumulator, complete
from wavesmith.compiler.kernels.builder import OutOfRegisters, Regs
from wavesmith.compiler.kernels.isa import log2
from wavesmith.compiler.kernels.lanes import Partial
from wavesmith.compiler.kernels.operands import Operands, Promise, kept
from wavesmith.compiler.kernels.passes import Spot, Totals, Worker, offer_amax, reductions, stored
from wavesmith.compiler.kernels.places import Places, with_parts
from wavesmith.compiler.kernels.runs import Access, Room, load_runs, room_at
from wavesmith.compiler.kernels.stages import MOST_TEMPORARIES
from wavesmith.compiler.kernels.tiling import RUN
from wavesmith.language.operation import Operation
from wavesmith.language.plan import Plan, Reduction
from wavesmith.language.shapes import ALL, COLUMN, ROW, WHOLE, Extent
from wavesmith.language.tensors import INT64

_BLOCKS = 4  # along each side of a tile, at most


@dataclass(frozen=True)
class Share:
    """A lane's share of the result: in each of `rows` rows, `runs` runs of columns. A wave's lanes fill a block."""

    rows: int
    row_step: int
    runs: int
    lanes: int  # that hold neighbouring runs of one row
    lane_step: int  # how far apart those lanes' numbers are

    @property
    def columns(self) -> range:
        """Where each run starts, past the lane's first column."""
        return range(0, self.runs * self.lanes * RUN, self.lanes * RUN)

    @property
    def block(self) -> Extent:
        return Extent(self.rows * self.row_step, self.runs * self.lanes * RUN)

    def distances(self, extent: Extent, wave: int) -> list[int]:
        """Between the lanes that hold parts of one extent."""
        along_row = [self.lane_step << bit for bit in range(log2(self.lanes))]
        along_column = [1 << bit for bit in range(log2(wave)) if 1 << bit not in along_row]
        needed = len(along_row) if extent.columns == ALL else log2(max(extent.columns // RUN, 1))
        return sorted(along_row[:needed] + along_column * (extent.rows != 1))


class Comforts(NamedTuple):
    """What spare registers are spent on."""

    holds_cols: bool  # column vectors are loaded once, not for each row
    ahead: int  # registers of loads in flight
    temporaries: int = MOST_TEMPORARIES  # of each step; more let it overlap more elements


COMFORTS = (Comforts(True, 64), Comforts(True, 16), Comforts(False, 16), Comforts(False, 0))  # the roomiest first
CRAMPED = Comforts(False, 0, 24)


def roomiest(build: Callable[[Comforts], Built]) -> Built:
    for comforts in COMFORTS[:-1]:
        with suppress(OutOfRegisters):
            return build(comforts)
    return build(COMFORTS[-1])


def lent_products(operation: Operation) -> list[str]:
    """Those whose partners in a rope lie in other lanes."""
    if not operation.rope or operation.rope.interleaved:
        return []
    return [each.of for each in operation.streamed.values.values() if each.of in operation.products]


def least_wave_columns(operation: Operation) -> int:
    """A wave holds whole groups of a quantiser, and whole heads."""
    head = operation.rope.head if operation.rope and lent_products(operation) else 0
    return max(operation.quantizer.extent.columns if operation.quantizer else 0, head)


def least_tile_rows(operation: Operation) -> int:
    return operation.quantizer.extent.rows if operation.quantizer else 1


class Epilogue:
    def __init__(self, entry: Entry, plan: Plan, share: Share, comforts: Comforts, file: str = "v") -> None:
        """`plan` is the operation's streamed one, perhaps fitted. `file` is where the products lie."""
        self.operation, self.plan = entry.operation, with_parts(entry, plan, share.block)
        self.entry, self.code, self.share, self.comforts, self.file = entry, entry.code, share, comforts, file
        ((self.work, self.finish),) = ((each.work, each.finish) for each in self.plan.passes)
        self.early: dict[int, dict[str, Regs]] = {column: {} for column in share.columns}  # runs of column vectors
        self.by_blocks = least_tile_rows(self.operation) > 1
        if self.by_blocks and share.block.rows > least_tile_rows(self.operation):
            raise OutOfRegisters("more than one block of rows in a wave")

    def reserve_early(self) -> int:
        """Take registers for the column vectors, to be loaded before a main loop. Gives how many."""
        tensors = {name: self.operation.inputs[name] for name in self.operation.cols if name in self.plan.values}
        tensors = {name: each for name, each in tensors.items() if each.label != INT64}
        for runs_of_column in self.early.values() if self.share.rows > 1 else ():
            runs_of_column |= {name: self.code.new("v", RUN * each.size // 4, 4) for name, each in tensors.items()}
        return sum(regs.count for some in self.early.values() for regs in some.values())

    def load_early(self, column: Regs) -> None:
        """`column` is the lane's first."""
        code, places = self.code, Places(self.entry, column, column)  # these tensors have no rows
        tensors = [self.operation.inputs[name] for name in self.early[0]]
        places.locate(tensors)
        left = isa.add(code, code.new("v"), self.entry.n, column, "sub")
        for start, loaded in self.early.items():
            accesses = [Access(each, places.pointers[each], start * each.size) for each in tensors]
            load_runs(code, accesses, Room(left, start), list(loaded.values()))

    def write(self, row: Regs, column: Regs, sums: Sequence[Regs] = ()) -> None:
        """`row` and `column` are the lane's first. `sums` has each row's accumulators. The kernel ends here."""
        code, share = self.code, self.share
        self.start(row, column)
        for left, needed in (
            (self.rows_left, (share.rows - 1) * share.row_step + 1),
            (self.columns_left, share.columns[-1] + RUN),
        ):
            isa.compare(code, left, "<", needed)
            code.branch("vccnz", ".Ledge")
        if rotary := self.operands.rotary:
            rotary.test_for_ragged_pairs()
            code.branch("scc1", ".Ledge")
        for label in (".Linside", ".Ledge"):
            code.label(label)
            with code.scope():
                totals, at_edge = Totals(code), label == ".Ledge"
                if rotary:
                    rotary.fills_runs, rotary.lent = not at_edge, None
                for amax in reductions(self.work, WHOLE):
                    totals.of(amax).clear()
                worker = self.tile(totals, at_edge, sums)
                self._store_columns(worker, totals, at_edge)
                offer_amax(code, self.operands, totals.take(WHOLE).values())
                code.end()
                self.places.reached.clear()

    def start(self, row: Regs, column: Regs) -> None:
        code, entry = self.code, self.entry
        self.rows_left = isa.add(code, code.new("v"), entry.m, row, "sub")
        self.columns_left = isa.add(code, code.new("v"), entry.n, column, "sub")
        self.places = Places(entry, row, column, self.share.row_step if self.share.rows > 1 else 0)
        self.operands = Operands(self.plan, self.places)
        everything = (*self.work, *self.finish)
        given = [name for some in self.operands.given(everything) for name in some]
        self.places.locate([*self.operands.tensors(given), *stored(self.plan, everything)])

    @property
    def uses_lds(self) -> bool:
        extents = {each.extent for each in self.work if isinstance(each, Reduction)}
        swaps = any(lanes.uses_lds(self.code, self.share.distances(each, self.code.target.wave)) for each in extents)
        return swaps or self.by_blocks or bool(lent_products(self.operation))

    def _left(self, row: int, at_edge: bool) -> Regs | None:
        """The columns that each lane has in this row, in a new register."""
        if not at_edge:
            return None
        isa.compare(self.code, self.rows_left, ">", row)
        return self.code.value("v_cndmask_b32", 0, self.columns_left, self.code.vcc)

    def tile(self, totals: Totals, at_edge: bool, sums: Sequence[Regs] = ()) -> Worker:
        """All the work, and the rows' partial results."""
        code, share, operands, products = self.code, self.share, self.operands, self.operation.products
        of_rows, of_runs = operands.given(self.work)
        holds = share.rows > 1 and self.comforts.holds_cols
        held_names = [name for name in of_runs if holds and name in self.operation.cols]
        streamed = [name for name in of_runs if name not in (*held_names, *products)]
        worker = Worker(operands, self.work, totals, self.gather, held_names, self.file, self.comforts.temporaries)
        late = [name for name in held_names if name not in self.early[0]]
        held = {
            column: operands.of_run(late, 0, column, Room(self.columns_left, column) if at_edge else None)
            | {name: regs for name, regs in self.early[column].items() if name in held_names}
            for column in share.columns
        }
        rows = range(0, share.block.rows, share.row_step)
        to_load = deque((row, column) for row in rows for column in share.columns)
        loaded: deque[tuple[dict[str, Promise], dict[str, Promise]]] = deque()
        each_run = operands.registers([*of_rows, *streamed])

        def load_next() -> None:
            row, column = to_load.popleft()
            of_row = {} if column else operands.of_row(of_rows, row, self.rows_left if at_edge else None)
            left = self._left(row, at_edge and bool(operands.tensors(streamed)))
            loaded.append((of_row, operands.of_run(streamed, row, column, room_at(left, column))))
            code.free(*filter(None, [left]))

        of_each_row: dict[int, dict[tuple[Reduction, int], Accumulator]] = {}
        in_use: list[Regs] = []
        for number, row in enumerate(rows):
            code.comment(f"row {row} of the lane")
            left, own = self._left(row, at_edge), sums[number].split(RUN) if sums else []
            in_use += filter(None, [left])
            for place, column in enumerate(share.columns):
                while to_load and len(loaded) * each_run <= self.comforts.ahead:
                    load_next()
                of_row, values = loaded.popleft()
                if of_row:
                    worker.start_row(uniform := {name: kept(each) for name, each in of_row.items()})
                    in_use += uniform.values()
                self._lend(own, place)
                mine = dict(zip(products, own[place * len(products) :], strict=False))
                worker.run(Spot(row, column, room_at(left, column), values | held[column] | operands.of_products(mine)))
            worker.end_row()
            if not self.by_blocks or row == rows[-1]:
                worker.settle()
                code.free(*in_use)
                in_use.clear()
            of_each_row[row] = totals.take(ROW)
            for each in of_each_row[row].values():
                each.partials()
        worker.close()
        code.free(*(kept(each) for some in held.values() for each in some.values()))
        self._store_rows(worker, of_each_row, at_edge)
        return worker

    def _lend(self, row: Sequence[Regs], place: int) -> None:
        """At the start of each head, or of each run of the lane if that is longer."""
        share, rotary, names = self.share, self.operands.rotary, self.operation.products
        for name in lent_products(self.operation):
            assert rotary
            count = max(rotary.rope.head // share.columns.step, 1)
            if place % count == 0:
                own = row[names.index(name) :: len(names)][place : place + count]
                rotary.lend(own, share.columns[place : place + count], self.entry.thread, share.lanes, share.lane_step)

    def gather(self, partials: Sequence[Partial], extent: Extent) -> None:
        code, block, thread = self.code, self.share.block, self.entry.thread
        lanes.across_lanes(code, partials, self.share.distances(extent, code.target.wave), thread)
        if extent.rows <= block.rows:
            return
        down = _BLOCKS * extent.rows // block.rows  # waves, one under another
        with code.scope():
            own = isa.move_bits(code, self.places.row, log2(down * block.rows), lambda row: row // block.rows)
            bits, width = log2(_BLOCKS * extent.columns), extent.columns
            code.emit(
                "v_or_b32", own, isa.move_bits(code, self.places.column, bits, lambda at: at // width * down), own
            )
            slots = lanes.Slots(own, log2(extent.rows // block.rows), down * _BLOCKS)
            lanes.across_waves(code, partials, slots, lanes.first_free_byte(code), thread)

    def _store_rows(
        self, worker: Worker, of_each_row: dict[int, dict[tuple[Reduction, int], Accumulator]], at_edge: bool
    ) -> None:
        if not reductions(self.work, ROW):
            return
        accumulators = [each for some in of_each_row.values() for each in some.values()]
        results = iter(complete(self.code, accumulators, partial(self.gather, extent=ROW)))
        for row, some in of_each_row.items():
            left = self._left(row, at_edge)
            for reduction, _ in some:
                for name, data in zip(reduction.gives, next(results), strict=True):
                    worker.store_single(name, data, Spot(row, 0, room_at(left, 0), {}))
                    self.code.free(data)
            self.code.free(*filter(None, [left]))

    def _store_columns(self, worker: Worker, totals: Totals, at_edge: bool) -> None:
        sums = totals.take(COLUMN)
        left = self._left(0, at_edge and bool(sums))
        for (reduction, column), each in sums.items():
            assert each.regs
            self.gather(each.partials(), COLUMN)
            worker.store_run(
                self.plan.stores[reduction.gives[0]], each.regs, Spot(0, column, room_at(left, column), {})
            )
