"""The values that a plan takes as given: scalars, what lies in memory, indices, and what rope needs.

Loads are started early. What must still be done to a value is left until it is used, so that nothing waits for it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import TypeAlias

from wavesmith.compiler.kernels import isa, runs
from wavesmith.compiler.kernels.builder import Regs
from wavesmith.compiler.kernels.layers import add_layers
from wavesmith.compiler.kernels.places import Places
from wavesmith.compiler.kernels.rotary import DOUBLED, NEIGHBOURS, Rotary
from wavesmith.compiler.kernels.runs import Access, Room
from wavesmith.compiler.kernels.stages import words
from wavesmith.compiler.kernels.tiling import RUN
from wavesmith.language.plan import Plan, Reduction, Source, Step
from wavesmith.language.shapes import ALL
from wavesmith.language.tensors import INT64, Tensor

Promise: TypeAlias = Regs | Callable[[], Regs]


def kept(promise: Promise) -> Regs:
    return promise if isinstance(promise, Regs) else promise()


class Operands:
    def __init__(self, plan: Plan, places: Places) -> None:
        """Starts the loads of the scalars and the seed."""
        entry, program = places.entry, places.entry.operation.program
        self.plan, self.places = plan, places
        self.entry, self.code, self.operation = entry, entry.code, entry.operation
        self.scalars = {leaf.attr: entry.load(f"in.{leaf.attr}") for leaf in program.scalars}
        self.scalars |= {name: entry.n for name, each in plan.values.items() if each.source is Source.LENGTH}
        self.seed = entry.load("seed") if program.stochastic else None
        self.rotary = Rotary(entry, places.column) if self.operation.rope else None

    def given(self, work: Iterable[Step | Reduction]) -> tuple[list[str], list[str]]:
        """What it reads, but for the scalars: those with one value for a row, and those that vary along it."""
        values = (self.plan.values[name] for name in dict.fromkeys(name for each in work for name in each.reads))
        given = [each for each in values if each.source is not Source.MADE and each.name not in self.scalars]
        return (
            [each.name for each in given if each.extent.columns == ALL],
            [each.name for each in given if each.extent.columns != ALL],
        )

    def tensor(self, name: str) -> Tensor | None:
        value = self.plan.values[name]
        return self.operation.inputs.get(value.of or name)

    def tensors(self, names: Iterable[str]) -> list[Tensor]:
        return [tensor for name in names if (tensor := self.tensor(name))]

    def registers(self, names: Iterable[str]) -> int:
        """That their loads take."""
        return sum(-(-each.size * (RUN if each.extent.columns else 1) // 4) for each in self.tensors(names))

    def of_row(self, names: Sequence[str], row: int, rows_left: Regs | None) -> dict[str, Promise]:
        """`row` counts from the lane's first, as do `rows_left` at the matrix's edge."""
        code, found = self.code, dict[str, Promise]()
        with runs.where_any(code, Room(rows_left, row) if rows_left and self.tensors(names) else None):
            for name in names:
                if tensor := self.tensor(name):
                    data = code.staged(-(-tensor.size // 4))
                    with self.places.at(tensor, row, 0) as (pointer, offset):
                        isa.load(code, data, pointer, offset, tensor.size)
                    found[name] = self._narrowed(tensor, data)
                else:
                    found[name] = partial(self.row_index, row)
        return found

    def row_index(self, row: int) -> Regs:
        code = self.code
        index = isa.add(code, code.staged(), row, self.places.row)
        return isa.add(code, index, self.entry.view.first_row, index) if self.entry.view.first_row else index

    def element_index(self, row: int, column: int) -> Regs:
        """A run's number in the dense result, modulo 2^32."""
        code, entry, index = self.code, self.entry, self.row_index(row)
        with code.scope():
            isa.add(code, index, code.value("s_mul_i32", entry.batch, entry.m), index)
        code.emit("v_mul_lo_u32", index, index, entry.n)
        return isa.add(code, index, column, isa.add(code, index, self.places.column, index))

    def of_run(self, names: Sequence[str], row: int, column: int, room: Room | None) -> dict[str, Promise]:
        """All but the products, and in an interleaved rope their partners."""
        sources = {name: self.plan.values[name].source for name in names}
        is_beside = bool(self.rotary and self.rotary.rope.interleaved)  # a partner is in the run itself
        in_memory = {name: tensor for name in names if (tensor := self.tensor(name))}
        tables = [name for name in in_memory if sources[name] is Source.TABLE]
        partners = [name for name in in_memory if sources[name] is Source.PARTNER and not is_beside]
        plain = [name for name in in_memory if name not in (*tables, *partners)]
        with ExitStack() as held:
            accesses = {
                name: Access(tensor, *held.enter_context(self.places.at(tensor, row, column)))
                for name, tensor in in_memory.items()
            }
            loaded = self._matrices([accesses[name] for name in plain], room)
            if self.rotary:
                entries, others = ([accesses[name] for name in some] for some in (tables, partners))
                loaded += self.rotary.load(entries, others, column, room)
        found = dict[str, Promise]()
        for name, data in zip((*plain, *tables, *partners), loaded, strict=True):
            order = {Source.TABLE: DOUBLED, Source.PARTNER: NEIGHBOURS}.get(sources[name]) if is_beside else None
            found[name] = self._narrowed(in_memory[name], data, order)
        return found | self._computed([name for name in names if name not in found], column)

    def _matrices(self, accesses: Sequence[Access], room: Room | None) -> list[Regs]:
        loaded = runs.load_runs(self.code, accesses, room)
        for access, total in zip(accesses, loaded, strict=True):
            if access.tensor.layers > 1:
                add_layers(self.entry, access, total, room)
        return loaded

    def _narrowed(self, tensor: Tensor, data: Regs, order: Sequence[int] | None = None) -> Promise:
        def finished() -> Regs:
            result = data
            if order:
                result = runs.rearranged(self.code, data, tensor.size, order)
                self.code.free(data)
            return self._saturated(result) if tensor.label == INT64 else result

        return cache(finished) if order or tensor.label == INT64 else data

    def _saturated(self, wide: Regs) -> Regs:
        code = self.code
        narrow = code.staged(wide.count // 2)
        for result, (low, high) in zip(narrow, wide.split(2), strict=True):
            code.emit("v_ashrrev_i32", result, 31, low)
            code.emit("v_cmp_eq_u32", code.vcc, result, high)
            code.emit("v_ashrrev_i32", result, 31, high)
            code.emit("v_xor_b32", result, 0x7FFFFFFF, result)
            code.emit("v_cndmask_b32", result, result, low, code.vcc)
        code.free(wide)
        return narrow

    def _computed(self, names: Sequence[str], column: int) -> dict[str, Promise]:
        values, rotary = [self.plan.values[name] for name in names], self.rotary
        found: dict[str, Promise] = {
            each.name: partial(self._columns, column, range(RUN)) for each in values if each.source is Source.COLUMN
        }
        partners = [each for each in values if each.source is Source.PARTNER]
        of_index = [each.name for each in partners if each.of not in self.operation.products]
        of_product = [each.name for each in partners if each.of in self.operation.products]
        if not rotary:
            return found
        if rotary.rope.interleaved:
            found |= {name: partial(self._columns, column, NEIGHBOURS) for name in of_index}
            of_index = of_product = []
        turns = [each.name for each in values if each.source is Source.TURN]

        fmt = self.operation.program.arithmetic
        together = cache(partial(rotary.turn, column, fmt, bool(of_index), bool(of_product)))

        def one_of(place: int) -> Regs:
            return together()[place]

        for place, name in enumerate((*turns, *of_index, *of_product)):
            found[name] = partial(one_of, place)
        return found

    def _columns(self, column: int, order: Iterable[int]) -> Regs:
        indices = self.code.staged(RUN)
        for index, number in zip(indices, order, strict=True):
            isa.add(self.code, index, column + number, self.places.column)
        return indices

    def of_products(self, products: Mapping[str, Regs]) -> dict[str, Promise]:
        """One run of each."""
        found = dict[str, Promise](products)
        for name, value in self.plan.values.items():
            if value.of in products and self.rotary and self.rotary.rope.interleaved:
                found[name] = partial(
                    runs.rearranged, self.code, products[value.of], 4 * words(value.fmt, 1), NEIGHBOURS
                )
        return found
