"""From an operation that needs no split to its plan.

A value's level is how many reductions lie beneath it, one on another. Elements of level k are made in pass k, and what
does not vary along the row is made once, as the pass before finishes. The passes are written last first: each asks the
earlier ones for what it reads.

A held plan keeps values on the chip from pass to pass. A streamed one keeps none: it merges a maximum with its sum of
exponentials, and gives a value that is both reduced and used a step of its own, so that each pass makes the same bits.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from wavesmith.formats import BOOL, F32, Format
from wavesmith.language.axes import above, exponentials, find_extents, is_column_sum
from wavesmith.language.cuts import hides_gain
from wavesmith.language.functions.definition import Span
from wavesmith.language.given import EXPONENTIALS, MOST_COLUMNS, lowered
from wavesmith.language.graph import Node, Op, leaf, node, rebuild, unconverted, walk
from wavesmith.language.plan import Pass, Plan, Reduction, Source, Step, Value
from wavesmith.language.program import Output, Program
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, WHOLE, Extent

if TYPE_CHECKING:
    from wavesmith.language.operation import Operation

Outputs: TypeAlias = dict[str, Output]  # what one step is asked for, by name


def make_plan(operation: "Operation", is_held: bool) -> Plan:
    """With `is_held`, a pass may leave elements on the chip for the next."""
    return _Planner(operation, is_held).plan()


def _is_given(value: Node) -> bool:
    """Converting an operand again is exact, and takes fewer registers than keeping it."""
    return not unconverted(value).args


def _is_worth_passing(value: Node) -> bool:
    """A comparison cannot be a step's output, and a sign is changed for free where it is used."""
    return not (value.fmt is BOOL or value.op is Op.NEG or (value.op is Op.CALL and value.attr == "abs"))


def _known_span(value: Node) -> Span | None:
    """Of a reduction. It saves the code that guards a quotient or a root against tiny and huge arguments."""
    match value:
        case Node(Op.REDUCE, (Node(Op.MUL, (a, b)),), folding) if a is b and folding.kind.endswith("_sum"):
            return Span(0) if value.fmt.is_float else None
    return Span(0.5, MOST_COLUMNS) if exponentials(value) else None


class _Planner:
    def __init__(self, operation: "Operation", is_held: bool) -> None:
        self.operation, self.is_held = operation, is_held
        self.outputs, self.values, partners = lowered(operation, merges_exponentials=not is_held)
        roots = [output.value for output in self.outputs]
        self.extents = find_extents(roots, lambda each: self.values[each.attr].extent)
        self.uses = Counter([*roots, *(arg for value in self.extents for arg in value.args)])
        self.levels: dict[Node, int] = {}
        for value in self.extents:
            self.levels[value] = max((self.levels[arg] for arg in value.args), default=0) + (value.op is Op.REDUCE)
        self.folds = [value for value in self.extents if value.op is Op.REDUCE]
        sums_columns = any(output.extent == COLUMN and not output.partial for output in self.outputs)
        self.across = COLUMN if sums_columns else ROW  # what a finishing step runs once for
        shared = [x for each in self.folds for x in each.args if self.uses[x] > 1 and self.extents[x].columns != ALL]
        # Where later passes will hold as much anyway, an operand that is reduced is kept as it was converted.
        is_deep = is_held and max(self.levels.values()) > 1
        self.widened = {x for x in shared if is_deep and x.op is Op.CONVERT and self.extents[x] == ELEMENT}
        # With no row held, what is reduced and also used has a step of its own, so that every pass makes it alike.
        self.anchored = {x for x in shared if not is_held and self._may_keep(x)}
        # So has one that a rope makes again for the other column, and so has that twin.
        twinned = [x for x in shared if x in partners and not _is_given(x) and self._may_keep(x)]
        self.anchored |= {*twinned, *map(partners.__getitem__, twinned)}
        self.anchors: dict[Node, Step] = {}  # each after those that it reads

        self.names: dict[Node, str] = {}  # of the reductions
        self.first_made: dict[Node, int] = {}  # the first pass whose elements need a value
        self.elements: dict[int, Outputs] = defaultdict(dict)
        self.finishes: dict[int, Outputs] = defaultdict(dict)
        self.after: dict[int, list[Step | Reduction]] = defaultdict(list)  # a quantiser's work, and amax
        self.last: dict[int, list[Step]] = defaultdict(list)  # a quantiser's finish
        self.stores = {tensor.name: tensor for tensor in operation.results}

    def plan(self) -> Plan:
        self._name_reductions()
        self._ask_for_results()
        count = max([1, *(number + 1 for number in self.elements), *(self.levels[each] for each in self.folds)])
        for number in range(count):
            roots = [output.value for output in self.elements[number].values()]
            roots += [x for each in self.folds if self.levels[each] == number + 1 for x in self._factors(each)]
            for value in above(roots, lambda each: each.op is Op.REDUCE):
                self.first_made.setdefault(value, number)
        self._add_quantizer()
        passes: list[Pass] = []
        for number in reversed(range(max(count, 1 + max(self.after, default=0)))):
            passes.insert(0, self._pass(number, passes))
        return Plan(tuple(passes), self.values, self.stores)

    def _made(self, name: str, fmt: Format, extent: Extent) -> str:
        self.values[name] = Value(name, fmt, extent, Source.MADE)
        return name

    def _fresh(self, kind: str, fmt: Format, extent: Extent) -> str:
        count = sum(name.startswith(f"{kind}.") for name in self.values)
        return self._made(f"{kind}.{count}", fmt, extent)

    def _stored(self, tensor_name: str, fmt: Format, extent: Extent) -> str:
        """A result's value is named apart from every operand."""
        name = self._made(f"to.{tensor_name}", fmt, extent)
        self.stores[name] = self.stores.pop(tensor_name)
        return name

    def _name_reductions(self) -> None:
        for tensor, output in zip(self.operation.outputs, self.outputs, strict=True):
            if output.partial:
                self.names[output.value] = self._stored(tensor.name, output.fmt, output.extent)
        for value in self.folds:
            if value not in self.names:
                kind = "sum" if value.attr.kind == EXPONENTIALS else value.attr.kind.partition("_")[2]
                self.names[value] = self._fresh(kind, value.fmt, COLUMN if is_column_sum(value) else ROW)

    def _ask_for_results(self) -> None:
        operation = self.operation
        for number, (tensor, output) in enumerate(zip(operation.outputs, self.outputs, strict=True)):
            level, plain = self.levels[output.value], replace(output, extent=ELEMENT)
            if number == 0 and operation.quantizer:
                self.elements[level][self._fresh("value", F32, ELEMENT)] = Output(output.value, F32)
            elif output.extent == ELEMENT:
                self.elements[level][self._stored(tensor.name, output.fmt, ELEMENT)] = plain
            elif not output.partial:
                self.finishes[max(level - 1, 0)][self._stored(tensor.name, output.fmt, self.across)] = plain

    def _factors(self, value: Node) -> tuple[Node, ...]:
        """What a reduction reads. A product that nothing else sees need not be rounded."""
        (x,) = value.args
        is_dot = value.attr.kind.endswith("_sum") and x.op is Op.MUL and x.fmt.is_float and self.uses[x] == 1
        return x.args if is_dot and all(self.extents[each] == ELEMENT for each in x.args) else (x,)

    def _may_keep(self, value: Node) -> bool:
        if _is_given(value):
            return value in self.widened
        return self.extents[value].columns != ALL and value.fmt is not BOOL

    def _reductions(self, number: int) -> list[Reduction]:
        folds = [each for each in self.folds if self.levels[each] == number + 1]
        merged = {each.args[0]: each for each in folds if each.attr.kind == EXPONENTIALS}
        found = []
        for value in folds:
            kind, gives = value.attr.kind.partition("_")[2], [self.names[value]]
            if kind == "max" and value.args[0] in merged:
                kind, gives = "exp", [*gives, self.names[merged[value.args[0]]]]
            elif value.attr.kind == EXPONENTIALS:
                continue
            of = tuple(self._element(each, number) for each in self._factors(value))
            found.append(Reduction(kind, of, tuple(gives), self.values[gives[0]].extent, value.fmt))
        return found

    def _element(self, value: Node, number: int) -> str:
        """The name under which pass `number` has `value` for each element."""
        if value.op is Op.INPUT and self.extents[value] == ELEMENT:
            return value.attr
        if value in self.anchored:
            return self._anchor(value).gives[0]
        home = self.first_made[value] if self.is_held and self._may_keep(value) else number
        return self._ask(self.elements[home], value, "kept", ELEMENT)

    def _ask(self, outputs: Outputs, value: Node, kind: str, extent: Extent) -> str:
        """What is asked for goes on to be summed or multiplied, so its error must be relative."""
        same = (name for name, each in outputs.items() if (each.value, each.fmt) == (value, value.fmt))
        name = next(same, None) or self._fresh(kind, value.fmt, extent)
        outputs[name] = Output(value, value.fmt, magnified=True)
        return name

    def _anchor(self, value: Node) -> Step:
        if value not in self.anchors:
            outputs = {self._fresh("kept", value.fmt, ELEMENT): Output(value, value.fmt, magnified=True)}
            self.anchors[value] = self._step(outputs, ELEMENT, self._is_read_by(value))
        return self.anchors[value]

    def _is_read(self, value: Node, number: int = 0) -> bool:
        """Whether the elements of a pass take `value` from another step."""
        if self.extents[value].columns == ALL:
            return self.levels[value] > 0 and _is_worth_passing(value)
        if self.is_held and value not in self.anchored:
            return self.extents[value] == ELEMENT and self._may_keep(value) and self.first_made[value] < number
        return value in self.anchored

    def _is_finished(self, value: Node, number: int) -> bool:
        return value.op is Op.REDUCE or (0 < self.levels[value] <= number and _is_worth_passing(value))

    def _name(self, value: Node) -> str:
        if value.op is Op.REDUCE:
            return self.names[value]
        if self.extents[value].columns == ALL:
            return self._ask(self.finishes[self.levels[value] - 1], value, "row", ROW)
        return self._element(value, self.first_made[value])

    def _step(self, outputs: Outputs, extent: Extent, is_read: Callable[[Node], bool]) -> Step:
        """What it reads of other steps, they are asked for."""
        roots = [output.value for output in outputs.values()]
        read = {each: self._name(each) for each in above(roots, is_read) if is_read(each)}

        def change(old: Node, new: Node) -> Node:
            if old in read or old.op in (Op.INPUT, Op.SCALAR):
                given, span = self._leaf(read.get(old, old.attr), extent), _known_span(old)
                return node(Op.ASSUME, given, attr=span) if span else given
            return new

        values = rebuild(roots, change)
        used = {each.attr for each in walk(values) if each.op in (Op.INPUT, Op.SCALAR)}
        is_whole = self.operation.program.is_pointwise and extent == ELEMENT and not self.anchored
        names = [
            name for name, each in self.values.items() if name in used or (is_whole and each.source is Source.OPERAND)
        ]
        leaves = [self._leaf(name, extent) for name in names]
        program = replace(
            self.operation.program,
            inputs=tuple(each for each in leaves if each.op is Op.INPUT),
            scalars=tuple(each for each in leaves if each.op is Op.SCALAR),
            outputs=tuple(
                replace(output, value=value, magnified=output.magnified or hides_gain(output.value, read))
                for output, value in zip(outputs.values(), values, strict=True)
            ),
        )
        return Step(program, tuple(outputs), extent)

    def _leaf(self, name: str, extent: Extent) -> Node:
        value = self.values[name]
        return leaf(Op.SCALAR if extent == ELEMENT and value.extent.columns == ALL else Op.INPUT, name, value.fmt)

    def _add_quantizer(self) -> None:
        """With `amax`, which reads the same value."""
        quantizer, first = self.operation.quantizer, self.outputs[0].value
        if not (quantizer or self.operation.amax):
            return
        level, unpacked = self.levels[first], Output(first, F32)
        value = next((name for name, each in self.elements[level].items() if each == unpacked), None)
        value = value or self._fresh("value", F32, ELEMENT)
        self.elements[level][value] = unpacked
        if self.operation.amax:
            self.after[level].append(Reduction("absmax", (value,), (self._stored("amax", F32, WHOLE),), WHOLE))
        if not quantizer:
            return
        extent = quantizer.extent
        largest, factor = self._fresh("largest", F32, extent), self._fresh("factor", F32, extent)
        scales = self._stored("scales", quantizer.scale.outputs[0].fmt, extent)
        codes = self._stored(self.operation.outputs[0].name, quantizer.code.outputs[0].fmt, ELEMENT)
        scale = Step(_reading(quantizer.scale, largest), (scales, factor), extent)
        code = Step(_reading(quantizer.code, value, factor), (codes,), ELEMENT)
        self.after[level].append(Reduction("absmax", (value,), (largest,), extent))
        if extent != ROW:
            self.after[level] += [scale, code]
            return
        self.last[level].append(scale)
        self.after[level + 1].append(code)
        if not self.is_held:  # the codes must be those of the very values that gave the scale
            self.anchors[first] = self._step({value: self.elements[level].pop(value)}, ELEMENT, self._is_read_by(first))
            self.anchored |= {first} if first.fmt is F32 and self._may_keep(first) else set()

    def _is_read_by(self, anchor: Node) -> Callable[[Node], bool]:
        return lambda each: self._is_read(each) and (each is not anchor or self.extents[each].columns == ALL)

    def _pass(self, number: int, later: list[Pass]) -> Pass:
        finish = []
        if self.finishes[number]:
            finish.append(self._step(self.finishes[number], self.across, partial(self._is_finished, number=number)))
        work: list[Step | Reduction] = [*self._reductions(number), *self.after[number]]
        if self.elements[number]:
            work.insert(0, self._step(self.elements[number], ELEMENT, partial(self._is_read, number=number)))
        work = self._with_anchors(work)
        reads = [name for name in _reads(work) if self.values[name].source is not Source.MADE]
        needed = _reads(each for one in later for each in one.work) if self.is_held else []
        unmade = {name for one in later for each in (*one.work, *one.finish) for name in each.gives}
        keeps = [name for name in needed if self.values[name].extent.columns == 1 and name not in unmade]
        return Pass(tuple(work), (*finish, *self.last[number]), tuple(reads), tuple(keeps))

    def _with_anchors(self, work: list[Step | Reduction]) -> list[Step | Reduction]:
        needed = set(_reads(work))
        for step in reversed(self.anchors.values()):
            if step.gives[0] in needed:
                needed.update(step.reads)
                work = [step, *work]
        return work


def _reads(work: Iterable[Step | Reduction]) -> list[str]:
    return list(dict.fromkeys(name for each in work for name in each.reads))


def _reading(program: Program, *names: str) -> Program:
    return program.with_leaves(
        {old: leaf(old.op, name, old.fmt) for old, name in zip(program.inputs, names, strict=True)}
    )
