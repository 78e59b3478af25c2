"""Which registers a fragment may use. In: the caller's wishes. Out: a checked Layout."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from numbers import Integral

from wavesmith.errors import Error, excerpt, unknown
from wavesmith.formats import Format
from wavesmith.fragment import FloatMode, Port, Register
from wavesmith.language.graph import Op
from wavesmith.language.program import Program
from wavesmith.registers import place_port, read_registers, show_registers
from wavesmith.targets import Feature, Target

MAX_WIDTH = 256


@dataclass(frozen=True)
class Placement:
    """The caller's wishes. Whatever is not named goes in the lowest free registers."""

    width: int = 8
    # By input or scalar name, or "out" ("out0", "out1"... for several results), "seed" and "index"
    registers: Mapping[str, object] = field(default_factory=dict)
    vgprs: object = None  # temporaries: how many, or which
    sgprs: object = None
    align: Mapping[str, object] = field(default_factory=dict)  # what each symbol's value is a multiple of
    keep: tuple[str, ...] = ()  # inputs that must survive
    packed: bool = True  # 16-bit elements lie two to a register
    setup: bool = True  # False puts everything in the body
    mode: FloatMode = field(default_factory=FloatMode)
    beside_matrix: bool = False  # the code will share its SIMD with matrix instructions


@dataclass(frozen=True)
class Layout:
    target: Target
    placement: Placement
    inputs: dict[str, Port]
    scalars: dict[str, Port]
    outputs: tuple[Port, ...]
    seed: Register | None
    index: Register | None
    kept: frozenset[Register]  # read, and never written
    temporaries: dict[str, tuple[Register, ...]]  # by file
    alignments: dict[str, int]

    def has_parity(self, register: Register) -> bool:
        """Whether the register is known to be even or odd."""
        return not register.symbol or self.alignments.get(register.symbol, 1) % 2 == 0

    def is_even(self, register: Register) -> bool:
        return self.has_parity(register) and register.number % 2 == 0


def lay_out(program: Program, target: Target, placement: Placement) -> Layout:
    return _Planner(program, target, placement).layout()


def checked_width(width: object) -> int:
    if isinstance(width, bool) or not isinstance(width, Integral) or not 1 <= int(width) <= MAX_WIDTH:
        raise Error(f"width is the number of elements in a lane, from 1 to {MAX_WIDTH}; got {excerpt(width)}")
    return int(width)


def _alignment(symbol: str, given: object) -> int:
    if str(given).strip() not in ("1", "2", "4", "8", "16", "32", "64"):
        raise Error(f"the alignment of {excerpt(symbol)} must be a power of two up to 64, not {excerpt(given)}")
    return int(str(given))


class _Planner:
    def __init__(self, program: Program, target: Target, placement: Placement) -> None:
        self.program, self.target, self.placement = program, target, placement
        self.width = checked_width(placement.width)
        self.alignments = {symbol: _alignment(symbol, given) for symbol, given in placement.align.items()}
        self.input_names = [leaf.attr for leaf in program.inputs]
        self.output_names = program.output_names
        self.seed, self.index = program.own_name("seed"), program.own_name("index")
        # name -> format, the files that it may lie in (the default first), and its number of elements
        self.needs: dict[str, tuple[Format | None, str, int]] = {}
        self.needs |= {leaf.attr: (leaf.fmt, "va", self.width) for leaf in program.inputs}
        self.needs |= {leaf.attr: (leaf.fmt, "sv", 1) for leaf in program.scalars}
        self.needs |= {
            name: (output.fmt, "v", self.width) for name, output in zip(self.output_names, program.outputs, strict=True)
        }
        self.needs |= {self.seed: (None, "s", 1), self.index: (None, "v", 1)} if program.stochastic else {}
        self.placed: dict[str, tuple[Register, ...]] = {}
        self.taken: set[Register] = set()

    def layout(self) -> Layout:
        for name in self.placement.keep:
            if name not in self.input_names:
                raise unknown("input to keep", name, self.input_names)
        for name, given in self.placement.registers.items():
            if name not in self.needs:
                raise unknown("name in `registers`", name, self.needs)
            self._place(name, place_port(name, given, self.needs[name][1][0], self._count(name)))
        budgets = {"v": self.placement.vgprs, "s": self.placement.sgprs}
        named = {file: self._named_temporaries(file, given) for file, given in budgets.items()}
        self._check_overlaps(named)  # what is placed from here on goes where it is free to
        self._place_the_rest()
        temporaries = {file: named[file] or self._free_temporaries(file, given) for file, given in budgets.items()}
        symbols = {register.symbol: None for register in (*self.taken, *temporaries["v"], *temporaries["s"])}
        for symbol in sorted(self.alignments.keys() - symbols.keys()):
            raise unknown("symbol in `align`", symbol, sorted(filter(None, symbols)))

        only_read = [name for name in self.needs if name not in (*self.input_names, *self.output_names)]
        return Layout(
            self.target,
            self.placement,
            {name: self._port(name) for name in self.input_names},
            {leaf.attr: self._port(leaf.attr) for leaf in self.program.scalars},
            tuple(map(self._port, self.output_names)),
            self.placed[self.seed][0] if self.program.stochastic else None,
            self.placed[self.index][0] if self.program.stochastic else None,
            frozenset(register for name in (*self.placement.keep, *only_read) for register in self.placed[name]),
            temporaries,
            self.alignments,
        )

    def _stride(self, name: str) -> int:
        fmt = self.needs[name][0]
        return 32 if fmt is None or (fmt.bits == 16 and not self.placement.packed) else fmt.bits

    def _count(self, name: str) -> int:
        return -(-self.needs[name][2] * self._stride(name) // 32)

    def _port(self, name: str) -> Port:
        fmt = self.needs[name][0]
        assert fmt is not None
        return Port(name, fmt, self.placed[name], self._stride(name))

    def _place(self, name: str, registers: tuple[Register, ...]) -> None:
        self._check_exist(name, registers, self.needs[name][1])
        if self._stride(name) == 64:
            for low, high in zip(registers[::2], registers[1::2], strict=True):
                must_be_even = low.file == "s" or self.target.has(Feature.EVEN_TUPLES)
                is_even = low.number % 2 == 0 and (not low.symbol or self.alignments.get(low.symbol, 1) > 1)
                if high != low.shifted(1) or (must_be_even and not is_even):
                    start = " that start at an even one (declare a symbol's with `align`)" if must_be_even else ""
                    raise Error(f"{name} is misaligned at {low}: an f64 needs 2 consecutive registers{start}")
        self.placed[name] = registers
        self.taken.update(registers)

    def _check_exist(self, name: str, registers: Iterable[Register], files: str) -> None:
        for register in registers:
            size = self.target.file_size(register.file)
            if register.file not in files or not size:
                usable = " or ".join(f"{file}N" for file in files if self.target.file_size(file))
                raise Error(f"{name} cannot lie in {register} on {self.target}; use {usable} registers")
            if register.number >= size or (register.number < 0 and not register.symbol):
                raise Error(
                    f"{name} does not fit: it needs {register}, and {self.target} has {size} such registers; "
                    "use a smaller width, or lower registers"
                )

    def _place_the_rest(self) -> None:
        for name in self.needs:
            if name not in self.placed and name not in self.output_names:
                self._place(name, self._free_run(name))
        # An output that is an input unchanged stays where it is; the others take over any input that is big enough.
        written = {register for name in self.output_names for register in self.placed.get(name, ())}
        outputs = sorted(
            zip(self.output_names, self.program.outputs, strict=True), key=lambda o: o[1].value.op is not Op.INPUT
        )
        for name, output in outputs:
            if name in self.placed:
                continue
            hosts = [
                self.placed[host]
                for host in sorted(self.input_names, key=lambda host: host != output.value.attr)
                if host not in self.placement.keep
                and self.placed[host][0].file == "v"
                and (self._stride(host) == self._stride(name) or self._stride(name) < min(self._stride(host), 64))
                and written.isdisjoint(self.placed[host])
            ]
            self._place(name, hosts[0][: self._count(name)] if hosts else self._free_run(name))
            written.update(self.placed[name])

    def _free_run(self, name: str) -> tuple[Register, ...]:
        file, size = self.needs[name][1][0], self._count(name)
        for first in count(0, 2 if size > 1 and self._stride(name) >= 32 else 1):
            run = tuple(Register(file, first + offset) for offset in range(size))
            if self.taken.isdisjoint(run):
                break
        return run

    def _named_temporaries(self, file: str, given: object) -> tuple[Register, ...]:
        if given is None or _as_count(given) is not None:
            return ()
        registers = tuple(read_registers(given, file))
        self._check_exist(f"a temporary in `{file}gprs`", registers, file)
        self.taken.update(registers)
        return registers

    def _free_temporaries(self, file: str, given: object) -> tuple[Register, ...]:
        budget = None if given is None else _as_count(given) or 0
        if budget is not None and budget < 0:
            raise Error(f"`{file}gprs` is a number of temporaries from 0 up, or a list of registers; got {given}")
        registers = (Register(file, number) for number in range(self.target.file_size(file)))
        return tuple(islice((register for register in registers if register not in self.taken), budget))

    def _check_overlaps(self, temporaries: Mapping[str, tuple[Register, ...]]) -> None:
        """An output may lie on an input that is not kept. Nothing else may share."""
        owners: dict[Register, list[str]] = {}
        groups = {**self.placed, "the temporaries": temporaries["v"] + temporaries["s"]}
        for name, registers in groups.items():
            for register in registers:
                owners.setdefault(register, []).append(name)
        free_inputs = set(self.input_names) - set(self.placement.keep)
        for register, names in owners.items():
            in_place = len(names) == 2 and free_inputs.intersection(names) and set(self.output_names) & set(names)
            if len(names) > 1 and not in_place:
                needs = "; ".join(
                    f"{name} needs {len(groups[name])} ({show_registers(groups[name])})"
                    for name in dict.fromkeys(names)
                    if name in self.placed
                )
                raise Error(f"{' and '.join(names)} overlap in {register}: give each its own registers. {needs}")


def _as_count(given: object) -> int | None:
    if isinstance(given, Integral):
        return int(given)
    if isinstance(given, str) and given.strip().removeprefix("-").isdecimal():
        return int(given.strip()[:6])
    return None
