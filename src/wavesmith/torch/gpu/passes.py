"""A plan as Triton functions over one tile: the compiler's programs in order, with reductions and stores between."""

import hashlib
import inspect
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavesmith.api.fitting import fit_program
from wavesmith.compiler.emit.triton import least_width, triton_function, triton_type
from wavesmith.formats import F32, I32, Format
from wavesmith.language.graph import Op, leaf
from wavesmith.language.operation import Operation
from wavesmith.language.plan import SHIFTED_EXP, Plan, Reduction, Source, Step
from wavesmith.language.program import Program
from wavesmith.language.shapes import ALL, COLUMN, ELEMENT, ROW, WHOLE
from wavesmith.targets import Target
from wavesmith.torch.gpu import exchange, primitives
from wavesmith.torch.gpu.tiles import NARROWEST

_COMBINE = {"sum": "add", "max": "greater", "absmax": "greater", "min": "lesser"}
_HERE = "place, work, code"


@dataclass(frozen=True)
class Holding:
    """How a tile holds its rows. By default it has a part of each, and leaves their reductions partial."""

    repeated: tuple[str, ...] = ()  # the inputs that have one value along a row, by their strides
    whole: bool = False
    one_row: bool = False
    late: bool = False  # a column vector is loaded by the first pass that reads it, and takes no registers before
    waits: bool = False  # for the programs that hold the other parts
    launch: int | None = None  # the pass that this launch runs, where each has one of its own
    returns: int = 2  # the most results that a linear's kernel stores itself


class Passes(NamedTuple):
    """As `primitives.Code` describes them."""

    passes: Any
    finish: Any
    sums: tuple[Any, ...]
    tables: tuple[int, ...]
    partners: tuple[int, ...]
    slots: int


def row_reductions(plan: Plan) -> list[Reduction]:
    return [each for one in plan.passes for each in one.work if isinstance(each, Reduction) and each.extent == ROW]


def whole_row_reductions(plan: Plan) -> list[Reduction]:
    """Those that are not left partial."""
    return [each for each in row_reductions(plan) if plan.stores.keys().isdisjoint(each.gives)]


def returned_results(operation: Operation, most: int = Holding.returns) -> int:
    """How many of the first results a linear stores itself, through descriptors where it can."""
    outputs = operation.program.outputs[: most * bool(operation.products)]
    return next((number for number, each in enumerate(outputs) if each.extent != ELEMENT), len(outputs))


@lru_cache(maxsize=512)
def write_passes(operation: Operation, holding: Holding) -> Passes:
    return _Writer(operation, holding).write()


@lru_cache(maxsize=512)
def jit_function(program: Program, target: Target, width: int, after_matrix: bool) -> Any:
    source = triton_function(fit_program(program, target, width), target, "epilogue", width, after_matrix)
    return _module(source, {})["epilogue"]


def _module(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """Triton reads a function's source back, so the source is put where `inspect` looks."""
    module = f"wavesmith_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    linecache.cache[module] = (len(source), None, source.splitlines(keepends=True), module)
    namespace = names | {"__name__": module}
    exec(compile(source, module, "exec"), namespace)
    return namespace


@cache
def _library() -> tuple[dict[str, Any], str]:
    """What generated code may call, and its hash."""
    modules = primitives, exchange
    names = {name: each for one in modules for name, each in vars(one).items() if isinstance(each, triton.JITFunction)}
    return names | {"triton": triton, "tl": tl}, hashlib.sha256(
        "".join(map(inspect.getsource, modules)).encode()
    ).hexdigest()


class _Writer:
    """No name of the user's reaches the source: values are numbered."""

    def __init__(self, operation: Operation, holding: Holding) -> None:
        self.operation, self.holding = operation, holding
        self.plan = plan = operation.plan if holding.whole else operation.streamed
        leaves = [each.attr for each in (*operation.program.inputs, *operation.program.scalars)]
        self.operands = [name for name in leaves if name not in operation.products]
        self.unloaded = set(operation.cols).difference(plan.passes[0].reads) if holding.late else set()
        self.variables = {name: f"v{number}" for number, name in enumerate(plan.values)}
        self.functions: dict[str, Any] = {}
        self.combines: list[str] = []  # the source of each function that merges several reductions at once
        self.lines: list[str] = []
        self.done: set[Step] = set()
        self.stored: set[str] = set()
        self.returned = [""] * returned_results(operation, holding.returns)
        self.sums: list[Reduction] = []
        self.slots = {name: n for n, name in enumerate(n for each in whole_row_reductions(plan) for n in each.gives)}

    def write(self) -> Passes:
        operation, values, launch = self.operation, self.plan.values, self.holding.launch
        given = [*operation.products, *self.operands]
        partners = [each for each in values.values() if each.source is Source.PARTNER and each.of in given]
        opening = self._opening([*given, *(each.name for each in partners)])
        of_columns: list[Step] = []
        for number, each in enumerate(self.plan.passes[: None if launch is None else launch + 1]):
            folds = [one for one in each.work if isinstance(one, Reduction) and one.extent == ROW]
            if launch is not None and number < launch:
                self._read_posts(folds)
            else:
                self._load(each.reads)
                self._work(each.work)
                self._reduce_rows(folds)
            finish = [step for step in each.finish if step.extent != COLUMN]
            if launch is not None and number < launch - 1:  # an earlier launch has stored what it gives
                self.stored.update(name for step in finish for name in step.gives)
            if number != launch:
                self._steps(finish)
            of_columns += [step for step in each.finish if step.extent == COLUMN]
        terms = [f"in_rows({self._term(each)}, place)" for each in self.sums]
        source = _function(
            "passes", f"given, {_HERE}", [*opening, *self.lines, f"return {_tuple(self.returned)}, {_tuple(terms)}"]
        )
        if self.sums or of_columns:
            source += _function("finish", f"sums, number, given, {_HERE}", [*opening, *self._finish(of_columns)])
        library, version = _library()
        header = "".join(f"# {name}: {each!r}\n" for name, each in self.functions.items())
        made = _module(f"# {version}\n{header}{''.join(self.combines)}{source}", library | self.functions)
        return Passes(
            made["passes"],
            made.get("finish"),
            tuple(getattr(tl, triton_type(each.fmt, operation.target)) for each in self.sums),
            tuple(number for number, name in enumerate(self.operands) if name in operation.tables),
            tuple(given.index(each.of) for each in partners),
            len(self.slots),
        )

    def _opening(self, given: Sequence[str]) -> list[str]:
        lines = [f"{self.variables[name]} = given[{number}]" for number, name in enumerate(given)]
        for name, fmt, _, source, _ in self.plan.values.values():
            index = {
                Source.ROW: "place.row % work.height",
                Source.COLUMN: "place.column",
                Source.LENGTH: "work.columns",
                Source.TURN: "turn(place.column, code)",
                Source.PARTNER: "partner(place.column, code)",
            }.get(source)
            if index and name not in given:
                lines.append(f"{self.variables[name]} = tl.cast({index}, {self._type(fmt)})")
        return lines

    def _load(self, names: Sequence[str]) -> None:
        for name in filter(self.unloaded.__contains__, names):
            self.lines.append(f"{self.variables[name]} = load_operand({self.operands.index(name)}, place, work)")
        self.unloaded -= set(names)

    def _type(self, fmt: Format) -> str:
        return f"tl.{triton_type(fmt, self.operation.target)}"

    def _compiled(self, program: Program, width: int) -> str:
        function = jit_function(program, self.operation.target, width, bool(self.operation.products))
        name = next((name for name, each in self.functions.items() if each is function), f"f{len(self.functions)}")
        self.functions[name] = function
        return name

    def _work(self, work: Sequence[Step | Reduction]) -> None:
        """All but the reductions of rows, which are taken together afterwards."""
        for each in work:
            if isinstance(each, Step):
                self._steps([each])
            elif each.extent == COLUMN:
                self.sums.append(each)
            elif each.extent == WHOLE:
                amax = f"work.results[{self._result(each.gives[0])}]"
                self.lines.append(f"raise_amax({amax}, in_rows({self._padded(each)}, place))")
            elif each.extent != ROW:
                sizes = f"{self._padded(each)}, {each.extent.rows}, {each.extent.columns}"
                self.lines.append(f"{self.variables[each.gives[0]]} = largest_of_groups({sizes}, place)")

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step not in self.done:
                self.done.add(step)
                (self._on_elements if step.extent == ELEMENT else self._on_vectors)(step)
                self._store(step.gives)

    def _on_elements(self, step: Step) -> None:
        """A block of assembly may take its elements from any of the tile's rows, so it may not share their values."""
        shared = step.program.scalars if self.holding.one_row else self.operation.program.scalars
        varying = {each: leaf(Op.INPUT, each.attr, each.fmt) for each in step.program.scalars if each not in shared}
        # Triton would run assembly of row values once for each row, which is fewer elements than a block takes.
        along = [name for name in step.reads if self.plan.values[name].extent.columns != ALL]
        shape = "place.column" if set(along) <= set(self.holding.repeated) else None
        program, arguments = self._with_arguments(step.program.with_leaves(varying), shape)
        for number, each in enumerate(step.program.inputs):
            if self.plan.values[each.attr].extent not in (ELEMENT, ROW, COLUMN, WHOLE):
                arguments[number] = f"ungrouped({arguments[number]}, code)"
        arguments[0] = f"spread({arguments[0]}, place)"
        if program.stochastic:
            arguments += ["tl.load(work.seed)", "place.row * work.columns + place.column"]
        width = NARROWEST * (1 + bool(self.operation.products))  # on AMD each block waits for the matrix unit anew
        self.lines.append(f"{self._gives(step)} = {self._compiled(program, width)}({', '.join(arguments)})")

    def _on_vectors(self, step: Step) -> None:
        program, arguments = self._with_arguments(step.program, None if step.reads else "0")
        like = {ROW: "place.row", COLUMN: "place.column"}.get(step.extent, arguments[0])
        arguments = [f"tl.broadcast({each}, {like})[0]" for each in arguments]
        if least_width(program) == 1:
            self.lines.append(f"{self._gives(step)} = {self._compiled(program, 1)}({', '.join(arguments)})")
            return
        wide = ", ".join(f"fourfold({each})" for each in arguments)
        self.lines.append(f"{self._gives(step)} = {self._compiled(program, 4)}({wide})")
        self.lines += [f"{self.variables[name]} = onefold({self.variables[name]})" for name in step.gives]

    def _with_arguments(self, program: Program, shape: str | None) -> tuple[Program, list[str]]:
        """Assembly takes its shape from its arguments. `shape` is one more input, which it does not read."""
        inputs, scalars = ([self.variables[each.attr] for each in own] for own in (program.inputs, program.scalars))
        if shape is None:
            return program, [*inputs, *scalars]
        program = replace(program, inputs=(*program.inputs, leaf(Op.INPUT, "the.shape", I32)))
        return program, [*inputs, f"tl.cast({shape}, tl.int32)", *scalars]

    def _gives(self, work: Step | Reduction) -> str:
        return ", ".join(self.variables[name] for name in work.gives)

    def _term(self, reduction: Reduction) -> str:
        term = " * ".join(self.variables[name] for name in reduction.of)
        return f"tl.abs({term})" if reduction.kind == "absmax" else term

    def _padded(self, reduction: Reduction) -> str:
        return f"in_columns({self._term(reduction)}, {_identity(reduction)}, {_HERE})"

    def _reduce_rows(self, folds: Sequence[Reduction]) -> None:
        """In one round of shuffles and barriers, after one for each maximum that exponentials are taken under."""
        last = []
        for each in folds:
            if each.kind != "exp":
                last.append((self.variables[each.gives[0]], _COMBINE[each.kind], self._padded(each)))
                continue
            most, total = (self.variables[name] for name in each.gives)
            self.lines.append(f"{most} = tl.reduce({self._padded(each)}, 1, greater, keep_dims=True)")
            term = f"{self._compiled(SHIFTED_EXP, NARROWEST)}({self._padded(each)}, {most})"
            last.append((total, "add", term))
        if not last:
            return
        names, combines, terms = zip(*last, strict=True)
        reduced = f"tl.reduce({_tuple(terms)}, 1, {self._combine(combines)}, keep_dims=True)"
        self.lines.append(f"{_tuple(names)} = {reduced}")
        shares = [name for each in folds for name in each.gives if name in self.slots]
        if shares and self.holding.launch is not None:
            self.lines += [f"post({self.variables[name]}, {self.slots[name]}, {_HERE})" for name in shares]
        elif shares and self.holding.waits:
            self._wait_for_posts(folds, shares)
        self._store([name for each in folds for name in each.gives])

    def _combine(self, combines: Sequence[str]) -> str:
        name, numbers = f"combine{len(self.combines)}", range(len(combines))
        merged = ", ".join(f"{each}(a{n}, b{n})" for n, each in enumerate(combines))
        self.combines.append(
            _function(name, ", ".join(f"{side}{n}" for side in "ab" for n in numbers), [f"return {merged}"])
        )
        return name

    def _wait_for_posts(self, folds: Sequence[Reduction], shares: Sequence[str]) -> None:
        identities = [F32.encode(value) for each in folds for value in (each.identity, 0.0)[: len(each.gives)]]
        names = [self.variables[name] for name in shares]
        numbers = [f"tl.reduce({name}, None, greater)" for name in names]  # of one element
        arguments = f"mailbox({self.slots[shares[0]]}, {_HERE}) + {_tuple(numbers)}"
        text, constraints = exchange.waiting([int(each) for each in identities])
        types = _tuple(["tl.float32"] * len(names))
        self.lines.append(
            f"{_tuple(names)} = tl.inline_asm_elementwise({text!r}, {constraints!r}, {arguments}, {types}, False, 1)"
        )
        for each in folds:
            first, last = self.variables[each.gives[0]], self.variables[each.gives[-1]]
            if each.kind == "exp":
                self.lines.append(f"most = across_lanes({first}, greater)")
                term = f"{last} * {self._compiled(SHIFTED_EXP, 1)}({first}, most)"
                self.lines.append(f"{first}, {last} = most, across_lanes({term}, add)")
            else:
                self.lines.append(f"{first} = across_lanes({first}, {_COMBINE[each.kind]})")

    def _read_posts(self, folds: Sequence[Reduction]) -> None:
        for each in folds:
            first, slot = self.variables[each.gives[0]], self.slots[each.gives[0]]
            combine = _COMBINE.get(each.kind, "greater")
            shares = f"posted({slot}, {self._type(each.fmt)}, {_identity(each)}, {combine}, {_HERE})"
            self.lines.append(f"{first} = tl.reduce({shares}, 1, {combine}, keep_dims=True)")
            if each.kind == "exp":
                total, function = self.variables[each.gives[1]], self._compiled(SHIFTED_EXP, 1)
                self.lines.append(f"{total} = posted_exponentials({slot + 1}, {first}, {function}, {_HERE})")

    def _finish(self, steps: Sequence[Step]) -> list[str]:
        self.lines = []
        for number, each in enumerate(self.sums):
            self.lines.append(f"{self._gives(each)} = tl.reduce(sums[{number}], 0, add, keep_dims=True)")
            self._store(each.gives)
        self._steps(steps)
        return self.lines

    def _result(self, name: str) -> int:
        return self.operation.results.index(self.plan.stores[name])

    def _store(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.plan.stores or name in self.stored:
                continue
            self.stored.add(name)
            tensor, extent, value = self.plan.stores[name], self.plan.values[name].extent, self.variables[name]
            result = f"work.results[{self._result(name)}]"
            if extent == ELEMENT and tensor.extent != ELEMENT:
                value = f"nibbles({value}, {_HERE})"
            if self._result(name) < len(self.returned):
                self.returned[self._result(name)] = value
            elif extent == ELEMENT:
                self.lines.append(f"store({result}, {value}, {_HERE})")
            elif extent == COLUMN:
                self.lines.append(f"store_columns({result}, {value}, number, place, work)")
            elif extent != ROW:
                layout = f"{extent.rows}, {extent.columns}, {tensor.by_columns}"
                self.lines.append(f"store_groups({result}, {value}, {layout}, place, work)")
            elif tensor.partial:
                self.lines.append(f"store_row_parts({result}, {value}, {_HERE})")
            else:
                self.lines.append(f"store_rows({result}, {value}, place)")


def _identity(reduction: Reduction) -> str:
    return f"float('{reduction.identity}')" if reduction.fmt.is_float else str(int(reduction.identity))


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{each}, ' for each in items)})"


def _function(name: str, parameters: str, body: Sequence[str]) -> str:
    parameters = parameters.replace("code", "code: tl.constexpr")
    return "".join([f"@triton.jit\ndef {name}({parameters}):\n", *(f"    {line}\n" for line in body)])
