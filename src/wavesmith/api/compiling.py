"""`ws.compile`, and the compiled expression that it returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from wavesmith import arrays
from wavesmith.api.devices import pop_device
from wavesmith.api.fitting import fit_program
from wavesmith.api.screening import screened
from wavesmith.compiler import amdgpu
from wavesmith.compiler.amdgpu.placement import Placement, checked_width
from wavesmith.errors import Error, checked_mapping, choose
from wavesmith.fragment import Fragment, Port
from wavesmith.language.program import Expression, Program, make_program, split_names
from wavesmith.targets import Target, find_target

if TYPE_CHECKING:
    from wavesmith.compiler.ptx import Kernel
    from wavesmith.judge.verify import Report

Place = int | str  # a register's number, or its full name if it is an AGPR, a scalar in a VGPR, or has a symbol


@screened()
def compile(
    expression: Expression,
    target: str,
    *,
    out: object = None,
    scalars: str | Iterable[str] = (),
    formats: Mapping[str, object] | None = None,
    compute: object = "f32",
    width: int = 8,
    precision: str | float = "standard",
    rounding: str = "nearest",
    saturate: str = "both",
    wave: int | None = None,
    registers: Mapping[str, object] | None = None,
    vgprs: object = None,
    sgprs: object = None,
    align: Mapping[str, object] | None = None,
    keep: str | Iterable[str] = (),
    packed: bool = True,
    setup: bool = True,
    beside: str | None = None,
) -> "Compiled":
    """Compile an expression, as text or a Python function, for one chip.

    out: the output format, or one for each result. By default, the compute format.
    scalars: the names that are one number for all elements. Every other name is a per-element input.
    formats: the format that an input or scalar arrives in, where that is not the compute format.
    width: elements in each lane.
    precision: "standard", "fast", "accurate", "output" (what `out` can hold), or a tolerance.
    rounding: "nearest" or "stochastic"; for bf16 also "away" (ties away from zero) and "zero".
    saturate: the ends at which i8 and u8 saturate: "both", "upper", "lower" or "none".
    registers: where inputs, scalars, "out", "seed" and "index" lie, as in {"x": "v[vgprValuC+4]", "out": 20}.
    vgprs, sgprs: the temporaries, as a budget or as registers.
    align: what each symbol's value is a multiple of. Packed f32 needs 2.
    keep: the inputs that must survive.
    packed: whether 16-bit elements lie two to a register.
    setup: False puts constants and scalar maths in the body too.
    beside: "matrix" if the code will share its SIMD with matrix instructions, which packed f32 cannot overlap.
    """
    chip = find_target(target, wave)
    meaning: dict[str, Any] = {"out": out, "scalars": scalars, "formats": formats, "compute": compute}
    program = make_program(expression, chip, precision=precision, rounding=rounding, saturate=saturate, **meaning)
    placement = read_placement(width, registers, vgprs, sgprs, align, keep, packed, setup)
    if not chip.is_amd and placement != Placement(placement.width):
        raise Error(f"{chip} compiles to PTX, which has no registers to place; drop the placement options")
    placement = replace(placement, beside_matrix=is_beside_matrix(beside, chip))
    code = _generate(program, chip, _Request(repr(placement), placement))
    if isinstance(code, Fragment) and code.rough_quotients:
        amdgpu.warn_of_rough_quotients([code], stacklevel=3)
        program = program.with_rough_quotients()
    return Compiled(program, chip, code)


def read_placement(
    width: object, registers: Any, vgprs: object, sgprs: object, align: Any, keep: Any, packed: bool, setup: bool
) -> Placement:
    registers, align = checked_mapping("`registers`", registers), checked_mapping("`align`", align)
    return Placement(checked_width(width), registers, vgprs, sgprs, align, split_names(keep), packed, setup)


def is_beside_matrix(beside: Any, target: Target) -> bool:
    if beside is not None and not target.is_amd:
        raise Error(f"`beside` chooses among AMD instructions, and {target} is no AMD chip; drop it")
    return beside is not None and bool(choose("value for `beside`", beside, ("matrix",)))


@dataclass(frozen=True)
class _Request:
    """A placement as a cache key: it may hold lists."""

    key: str
    placement: Placement = field(compare=False)


@lru_cache(maxsize=256)
def _generate(program: Program, target: Target, request: _Request) -> "Fragment | Kernel":
    program = fit_program(program, target, request.placement.width, request.placement.beside_matrix)
    if target.is_amd:
        return amdgpu.generate(program, target, request.placement)
    from wavesmith.compiler.ptx import compile_ptx

    return compile_ptx(program, target)


class Compiled:
    """An expression's code for one chip. PTX has no cycles, slots or registers, and runs on an NVIDIA GPU."""

    expression: str
    target: str
    precision: str
    formats: dict[str, str]  # of each input, and then of each scalar
    out: tuple[str, ...]  # the format of each result
    asm: str  # the contract, setup and body; for an NVIDIA target, a PTX kernel
    setup: str = ""  # constants and scalar-only maths. Run it once, with every lane on that the body will have
    body: str
    slots: int | None = None  # the modelled cost of setup and body, as a count of issues
    cycles: int | None = None  # and as the time that one wave takes, alone on its SIMD
    inputs: dict[str, list[Place]]
    scalars: dict[str, Place]  # for an f64, the first of two registers
    outputs: list[Place]  # the registers of each result, one result after another
    clobbers: list[str]  # every register that the code writes, other than its outputs
    vgprs: int | None = None  # the temporaries that the code needs, beside its inputs and outputs
    sgprs: int | None = None

    def __init__(self, program: Program, target: Target, code: "Fragment | Kernel") -> None:
        self._program, self._target, self._code = program, target, code
        self._fragment = code if isinstance(code, Fragment) else None
        self.expression, self.target, self.precision = program.text, target.name, str(program.precision)
        self.formats = {leaf.attr: leaf.fmt.name for leaf in (*program.inputs, *program.scalars)}
        self.out = tuple(output.fmt.name for output in program.outputs)
        if not isinstance(code, Fragment):
            self.asm = self.body = code.text
            self.inputs, self.scalars, self.outputs, self.clobbers = {}, {}, [], []
            return
        self.asm, self.setup, self.body = code.asm, code.setup, code.body
        self.slots, self.cycles = code.slots, code.cycles
        self.inputs = {port.name: _places(port, "v") for port in code.inputs}
        self.scalars = {port.name: _places(port, "s")[0] for port in code.scalars}
        self.outputs = [place for port in code.outputs for place in _places(port, "v")]
        self.clobbers = [*map(str, (*code.constants, *code.clobbers)), *[target.vcc] * code.clobbers_vcc]
        self.vgprs, self.sgprs = code.temporaries["v"], code.temporaries["s"]

    def __repr__(self) -> str:
        cost = f", {self.cycles} cycles, {self.slots} slots (modelled)" if self._fragment else ""
        return f"<wavesmith: {self.expression} for {self.target}{cost}>"

    @screened("values")
    def run(self, /, *inputs: object, **values: object) -> Any:
        """The result for arrays of any shapes that broadcast, in the output format; a tuple for several results.

        AMD code is emulated, unless device="hip". `seed=` seeds stochastic rounding. Inputs may be given by position.
        """
        names = list(self.formats)
        device = pop_device(values, names, self._target)
        seed_name = self._program.own_name("seed") if "seed" in names[len(inputs) :] else "seed"
        given_seed = values.pop(seed_name, None)
        seed = arrays.checked_seed(given_seed)
        if given_seed is not None and not self._program.stochastic:
            arrays.warn_of_idle_seed(stacklevel=3)
        if len(inputs) > len(self._program.inputs) or any(name in values for name in names[: len(inputs)]):
            raise Error(f"too many values; give each of {', '.join(names)} once, by name")
        flat, shape = arrays.flatten(self._program, dict(zip(names, inputs, strict=False)) | values)
        if self._fragment and self._fragment.assumes_scalar_range:
            arrays.warn_of_scalars_out_of_range(self._program, flat, stacklevel=3)
        results = tuple(result.reshape(shape) for result in self._run(flat, seed, device))
        return results if len(results) > 1 else results[0]

    @screened()
    def verify(self, **options: Any) -> "Report":
        """Compare the assembled code with the float64 reference, and check its contract."""
        from wavesmith.api.verifying import verify

        return verify(self._program, self._target, self._code, options)

    def _run(self, values: Mapping[str, np.ndarray], seed: int, device: str) -> tuple[np.ndarray, ...]:
        from wavesmith.gpu import cuda, hip
        from wavesmith.judge.emulator.fragment import run_fragment

        if not isinstance(self._code, Fragment):
            return cuda.run(self._code, values, seed)
        return (hip.run_fragment if device == "hip" else run_fragment)(self._code, values, seed)


def _places(port: Port, file: str) -> list[Place]:
    return [
        str(register) if register.symbol or register.file != file else register.number for register in port.registers
    ]
