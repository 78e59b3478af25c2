"""`ws.export`: the compiler's code in the forms that other projects take. Equal requests give equal text."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from wavesmith.api.compiling import is_beside_matrix
from wavesmith.api.fitting import fit_program
from wavesmith.api.screening import screened
from wavesmith.compiler.amdgpu.placement import Placement, checked_width
from wavesmith.compiler.emit import tensile_mac
from wavesmith.compiler.emit.hip import PRELUDE, hip_header
from wavesmith.compiler.emit.macro import checked_budget, macro_file
from wavesmith.compiler.emit.miopen import neuron_include
from wavesmith.compiler.emit.tensilelite import catalog
from wavesmith.compiler.emit.tensilelite.activation import Activations
from wavesmith.compiler.emit.tensilelite.epilogue import Epilogue
from wavesmith.compiler.emit.tensilelite.headers import Unit, headers, inline_body
from wavesmith.compiler.emit.tensilelite.packs import Packer
from wavesmith.compiler.emit.tensilelite.types import ActivationType
from wavesmith.compiler.emit.text import as_file
from wavesmith.errors import Error, choose, excerpt
from wavesmith.files import checked_path
from wavesmith.formats import F32, I8
from wavesmith.language.precision import OUTPUT, Precision, find_precision
from wavesmith.language.program import ROUNDINGS, SATURATIONS, Expression, Program, make_program, split_names
from wavesmith.targets import TARGETS, Target, find_target

__all__ = ["ActivationModule", "PackData", "emit", "epilogue", "mac", "miopen", "tensilelite"]
__all__ += ["ActivationInline", "ActivationType"]

Targets = str | Iterable[str]

mac = screened()(tensile_mac.mac)


@screened()
def emit(
    kind: str,
    expression: Expression,
    targets: Targets,
    name: str = "epilogue",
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
    vgprs: object = None,
    sgprs: object = None,
    keep: str | Iterable[str] = (),
    packed: bool = True,
    beside: str | None = None,
) -> str:
    """An expression as an assembler "macro", a "hip" device function or a "triton" function.

    The first two serve several chips at once. The options are those of `compile`; `vgprs`, `sgprs`, `keep` and
    `packed` shape only a macro.
    """
    kind, width = choose("form", kind, ("macro", "hip", "triton")), checked_width(width)
    placement = Placement(width, vgprs=vgprs, sgprs=sgprs, keep=split_names(keep), packed=packed)
    if kind != "macro" and placement != Placement(width):
        raise Error(f"in a {kind} function the compiler places the registers; drop vgprs, sgprs, keep and packed")
    chips = _chips(targets, wave, amd_only=kind != "triton")
    beside_matrix = all(is_beside_matrix(beside, chip) for chip in chips)
    meaning: dict[str, Any] = {"out": out, "scalars": split_names(scalars), "formats": formats, "compute": compute}

    @cache
    def program_for(target: Target) -> Program:
        program = make_program(expression, target, precision=precision, rounding=rounding, saturate=saturate, **meaning)
        return fit_program(program, target, width, beside_matrix)

    if kind == "macro":
        return macro_file(program_for, chips, name, replace(placement, beside_matrix=beside_matrix))
    if kind == "hip":
        return hip_header(program_for, chips, name, width, wave, beside_matrix)
    if len(chips) > 1:
        raise Error(f"a Triton function serves one chip, not {len(chips)}; emit one for each")
    from wavesmith.compiler.emit.triton import triton_function

    return triton_function(program_for(chips[0]), chips[0], name, width)  # it never has packed f32


@screened()
def miopen(targets: Targets = "all", *, precision: str | float = "fast") -> str:
    """The text of MIOpen's `neuron.inc`. The assembler picks the code for its chip."""
    return neuron_include(_chips(targets), _of_activations(precision), fit_program)


@screened()
def tensilelite(
    targets: Targets = "all",
    *,
    compute: object = None,
    activation: str | None = None,
    gradient: bool = False,
    no_guard: bool = False,
    numbering: str = "current",
    precision: str | float = "fast",
    problem: str | os.PathLike[str] | None = None,
) -> dict[str, str]:
    """TensileLite's enum and function headers: each file's name and text.

    compute: ActivationComputeDataType; f32 by default.
    activation: one name, "hipblaslt_all", or "all", the default.
    numbering: "current", or "old" for releases without drelu, swish and clamp.
    problem: a benchmark config, logic file or custom kernel, which gives each choice that is not made here.
    """
    numbering, chips = catalog.find_numbering(numbering), _chips(targets)
    kind = None if compute is None else catalog.find_data_type(compute)
    name = None if activation is None else catalog.find_name(activation)
    if problem is None:
        units = [Unit(kind or catalog.find_data_type(F32), name or "all", gradient, no_guard)]
    else:
        from wavesmith.compiler.emit.tensilelite.problem import read_units

        overrides = {"kind": kind, "activation": name, "gradient": gradient, "no_guard": no_guard}
        units = read_units(checked_path("problem", problem), overrides, numbering)
    return headers(units, chips, numbering, _of_activations(precision), fit_program)


@screened()
def epilogue(
    target: str,
    *,
    compute: object = "f32",
    activation: str = "all",
    widths: int | Iterable[int] = 4,
    call: bool = False,
    gradient: bool = False,
    out: object = None,
    rounding: str = "nearest",
    saturate: str = "both",
    prefix: str = "ValuC+",
    offset: int = 0,
    numbering: str = "current",
    precision: str | float = "fast",
    wave: int | None = None,
) -> str:
    """TensileLite's assembly epilogue, as macros for each vector width, with the temporaries that each needs.

    call: a routine for each activation and a dispatch, instead of inline blocks.
    out: add a pack to this format. With i8, abs and relu saturate their own results.
    prefix, offset: a macro's argument N stands for the register named by the prefix and N - offset.
    """
    (chip,) = _chips([target], wave, several=False)
    kind, name = catalog.find_data_type(compute), catalog.find_name(activation)
    numbering, saturate = catalog.find_numbering(numbering), choose("saturate", saturate, SATURATIONS)
    rounding = choose("rounding", rounding, ROUNDINGS)
    if out is None and (rounding != "nearest" or saturate != "both"):
        raise Error("rounding and saturate shape a pack; name its format with `out`")
    if not isinstance(offset, int) or not 0 <= offset < 256:
        raise Error(f"offset is a register's number from 0 to 255, not {excerpt(offset)}")
    if not isinstance(prefix, str | None):
        raise Error(f"prefix is text such as 'ValuC+', not {excerpt(prefix)}")
    packer = None if out is None else Packer(chip, out, rounding, precision, kind.fmt)
    module = ActivationModule(target, wave=wave, precision=precision, numbering=numbering)
    module.setSaturationForInt8(packer is not None and packer.fmt is I8)
    counts = sorted(set(map(checked_width, widths if isinstance(widths, list | tuple | set | range) else [widths])))
    members = catalog.nonempty_members(name, kind, gradient, numbering)
    return Epilogue(chip, module, kind, name, members, numbering, counts, call, packer, saturate, prefix, offset).text()


class ActivationModule(Activations):
    """Stands in for TensileLite's class of this name. Where that returns a Module, this returns text.

    vgprs, sgprs: the most temporaries that an activation may take.
    """

    @screened()
    def __init__(
        self,
        target: str,
        *,
        wave: int | None = None,
        precision: str | float = "fast",
        numbering: str = "current",
        vgprs: int = 32,
        sgprs: int = 4,
    ) -> None:
        (chip,) = _chips([target], wave, several=False)
        budgets = {"v": checked_budget("v", vgprs), "s": checked_budget("s", sgprs)}
        super().__init__(chip, _of_activations(precision), numbering, budgets, fit_program)


for _name, _method in vars(Activations).items():
    if not _name.startswith("_"):
        setattr(ActivationModule, _name, screened()(_method))


class ActivationInline:
    """Stands in for TensileLite's class of this name, for one chip. `enableGuard` changes nothing.

    Write `prelude` once, before the function that holds a body.
    """

    prelude = as_file(PRELUDE)

    @screened()
    def __init__(
        self, target: str, dataType: object, enableGuard: bool = False, *, precision: str | float = "fast"
    ) -> None:
        (self._target,) = _chips([target], several=False)
        self._kind, self._precision = catalog.find_data_type(dataType), find_precision(precision, F32)

    @screened()
    def generateInlineAssemblyBody(self, spaces: int, activationType: object) -> str:
        """HIP statements that apply the activation to `value` in place, with the parameters `alpha` and `beta`."""
        if not isinstance(spaces, int) or not 0 <= spaces <= 200:
            raise Error(f"spaces is an indentation from 0 to 200, not {excerpt(spaces)}")
        activation = catalog.find_one(activationType, self._kind, "current")
        return as_file(inline_body(activation, self._kind, self._target, self._precision, fit_program, spaces))


@screened()
def PackData(
    target: str, out: object, *, stochastic: bool = False, wave: int | None = None, precision: str | float = "fast"
) -> Callable[..., str]:
    """A function that takes the arguments of TensileLite's PackData component for this DestDataType, and gives text."""
    (chip,) = _chips([target], wave, several=False)
    return screened()(Packer(chip, out, "stochastic" if stochastic else "nearest", precision).call())


def _of_activations(given: object) -> Precision:
    precision = find_precision(given, F32)
    if precision == OUTPUT:
        raise Error(
            "precision 'output' must know the format, and a library's activation is packed apart from it; "
            "give a tolerance, or emit the whole expression with `out`"
        )
    return precision


def _chips(given: Targets, wave: int | None = None, *, amd_only: bool = True, several: bool = True) -> list[Target]:
    """In the order of the table, so that the order of a request changes nothing."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    names = [
        name for item in items for name in (item.replace(";", ",").split(",") if isinstance(item, str) else [item])
    ]
    found: set[str] = set()
    for name in names:
        if several and str(name).strip().lower() == "all":
            found |= {target.name for target in TARGETS.values() if target.is_amd}
        elif str(name).strip():
            found.add(find_target(name).name)
    if not found or (len(found) > 1 and not several):
        raise Error(f"name {'at least ' * several}one target, such as gfx942")
    chips = [find_target(name, wave) for name in TARGETS if name in found]
    for chip in chips:
        if amd_only and not chip.is_amd:
            raise Error(f"this form holds AMD assembly, and {chip} is an NVIDIA chip; name one such as gfx942")
    return chips
