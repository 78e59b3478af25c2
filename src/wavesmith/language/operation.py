"""A fused operation: a program over matrices, with its products, its reductions and the tensors that it touches.

reading.py makes one from what a user says. AMD kernels, PyTorch and the judge all take it.
"""

from dataclasses import dataclass
from functools import cached_property

from wavesmith.formats import E2M1, F32, U8, Format
from wavesmith.language.axes import batched_like, find_rope, is_pointwise
from wavesmith.language.graph import Op, leaf, walk
from wavesmith.language.plan import Plan
from wavesmith.language.planning import make_plan
from wavesmith.language.product import Product
from wavesmith.language.program import Output, Program
from wavesmith.language.quantize import Largest, Quantizer
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, WHOLE, Extent, Rope
from wavesmith.language.tensors import INT64, Tensor, Variables
from wavesmith.targets import Target

SEED = "seed"


@dataclass(frozen=True)
class Operation:
    target: Target
    program: Program  # as the user wrote it: a quantised result has its codes' format
    rows: tuple[str, ...]
    cols: tuple[str, ...]
    product: Product | None
    quantizer: Quantizer | None
    amax: Largest | None
    grouped: bool = False  # each expert has a range of the rows, and its own w and column vectors
    wide: tuple[str, ...] = ()  # the labels that are stored as int64
    totals: tuple[str, ...] = ()  # in a piece of a split, the inputs with one value for each batch
    layers: tuple[tuple[str, int], ...] = ()  # after a split of K, the inputs that are still sums of so many layers

    @cached_property
    def plan(self) -> Plan:
        """For a row that is held on the chip. Like `streamed`, it is for a piece that `split` gave."""
        return make_plan(self, is_held=True)

    @cached_property
    def streamed(self) -> Plan:
        """The fewest passes over a row that is not held: each reads its operands again."""
        return make_plan(self, is_held=False)

    @property
    def rope(self) -> Rope | None:
        return self._turning[0]

    @property
    def tables(self) -> tuple[str, ...]:
        """The inputs that rope reads, with a value for each row and pair."""
        return self._turning[1]

    @cached_property
    def _turning(self) -> tuple[Rope | None, tuple[str, ...]]:
        return find_rope(self.program.roots)

    @cached_property
    def variables(self) -> Variables:
        """Those that a caller could give in too small a shape, which a product or a reduction cannot have."""
        asked = (variable for variable in self.program.variables if is_pointwise([variable]))
        named = (tuple(each.attr for each in walk([variable]) if each.op is Op.INPUT) for variable in asked)
        return tuple(dict.fromkeys(names for names in named if names and set(names) <= set(self.inputs)))

    @property
    def products(self) -> tuple[str, ...]:
        return self.product.names if self.product else ()

    @property
    def dtypes(self) -> tuple[Format, ...]:
        return self.product.dtypes if self.product else ()

    @property
    def interleaved(self) -> bool:
        return self.product is not None and self.product.interleaved

    @property
    def group(self) -> int:
        """How many columns share a scale: ALL for a whole row, or with no scales."""
        return self.quantizer.largest.extent.columns if self.quantizer else ALL

    @property
    def scales_whole_rows(self) -> bool:
        return self.quantizer is not None and self.quantizer.largest.extent == ROW

    @property
    def accumulator(self) -> Format:
        assert self.product
        return self.product.accumulator

    def extent_of(self, name: str) -> Extent:
        """An input's role."""
        if name in self.totals:
            return WHOLE
        return ROW if name in self.rows else COLUMN if name in self.cols else ELEMENT

    @cached_property
    def along_row(self) -> Program:
        """The program as one row sees it: what does not vary along the row is a scalar, and may be folded as one."""
        uniform = [each for each in self.program.inputs if self.extent_of(each.attr).columns == ALL]
        return self.program.with_leaves({each: leaf(Op.SCALAR, each.attr, each.fmt) for each in uniform})

    @cached_property
    def factors(self) -> list[Tensor]:
        """A and W, and then the scales of each, if they have any. An extent's columns count elements of K."""
        codes, scales = [], []
        for each in self.product.factors if self.product else ():
            name, scaling = each.name.upper(), each.scaling
            if each.fmt:
                codes.append(Tensor(name, U8, Extent(1, 2), "e2m1x2") if each.fmt is E2M1 else Tensor(name, each.fmt))
            if scaling:
                scales.append(Tensor(f"{name}.scales", scaling.fmt, scaling.extent, scaling.label, scaling.fmt is F32))
        return codes + scales

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        given = [each for each in self.program.inputs if each.attr not in self.products]
        return {each.attr: self._input(each.attr, each.fmt) for each in given}

    def _input(self, name: str, fmt: Format) -> Tensor:
        label, layers = INT64 * (name in self.wide), dict(self.layers).get(name, 1)
        return Tensor(f"in.{name}", fmt, self.extent_of(name), label, layers=layers)

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [self._output(f"out{number}", each) for number, each in enumerate(self.program.outputs)]

    @staticmethod
    def _output(name: str, output: Output) -> Tensor:
        if output.fmt is E2M1:
            return Tensor(name, U8, Extent(1, 2), "e2m1x2")
        if output.partial or output.extent == ELEMENT:
            return Tensor(name, output.fmt, output.extent, partial=output.partial)
        like = batched_like(output.value) if output.extent.rows == ALL else ()
        return Tensor(name, output.fmt, output.extent, is_vector=True, like=like)

    @cached_property
    def results(self) -> list[Tensor]:
        scales = [self.quantizer.scales] if self.quantizer else []
        return [*self.outputs, *scales, *([Tensor("amax", F32, self.amax.extent)] if self.amax else [])]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.factors, *self.results, *self.inputs.values()]
