"""Answers the plug-in, from our own environment. A line of JSON asks, and a line answers.

An answer has `code`, or `kept` with the reason why the host's code stays, or `error`.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from wavesmith.api.fitting import fit_program
from wavesmith.compiler.emit import hip, tensile_mac
from wavesmith.compiler.emit.precisions import attainable
from wavesmith.compiler.emit.tensilelite import blocks, catalog
from wavesmith.compiler.emit.tensilelite.activation import Activations, between
from wavesmith.compiler.emit.tensilelite.catalog import Activation, DataType
from wavesmith.compiler.emit.tensilelite.headers import inline_body
from wavesmith.compiler.emit.tensilelite.packs import Packer
from wavesmith.compiler.emit.text import as_file
from wavesmith.compiler.machine.ir import Instruction
from wavesmith.errors import Error
from wavesmith.formats import F32, I32
from wavesmith.fragment import Register
from wavesmith.hosts import added
from wavesmith.targets import Feature, Target, find_target

# Ten hold a pair of constants and four chains, which fill each other's wait states. More would gain little, and they
# come out of the registers that hold a batch of results.
USUAL_VGPRS, MOST_VGPRS = 10, 48
LEAST_VGPRS = 2  # the host keeps as many for itself, and they hold the two limits of i8
_WIDEST = 16
_fit = cache(fit_program)


class Kept(Exception):
    """Its message is the reason."""


class Answers:
    """Each public method is a request."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._precision = settings, settings.get("precision")
        self._activations = dict(catalog.BY_NAME)
        if not settings.get("clips_zero"):
            clipped = self._activations["clippedrelu"]
            self._activations[clipped.name] = replace(clipped, expression="min(x, beta) if x > alpha else 0")
        self._too_wide: set[tuple[object, ...]] = set()  # the compiler remembers only what it could make
        self._activations |= {name: added.activation(name, text) for name, text, _ in settings.get("added", ())}

    def temporaries(self, chip: str, wave: int, kind: str, name: str, lean: bool = False) -> int:
        """How many VGPRs the host must set aside. We take no SGPR: in call mode it would hand us s0."""
        target, data = self._writable(chip, wave), catalog.find_data_type(kind)
        row, place = self._activation(name, data), Register("v", 0)
        for count in range(LEAST_VGPRS if lean else USUAL_VGPRS, MOST_VGPRS + 1, 1 if lean else 2):
            try:
                self._block(target, row, data, max(1, 32 // data.fmt.bits), (place, place), 100, count, False)
                return count
            except Error as problem:
                refusal = problem
        raise refusal

    def activation(
        self,
        chip: str,
        wave: int,
        kind: str,
        name: str,
        width: int,
        source: int | str,
        result: int | str,
        saturate: bool,
        first: int,
        count: int,
    ) -> str:
        """`width` elements, with `count` temporaries from `first`."""
        target, data = self._writable(chip, wave), catalog.find_data_type(kind)
        places = blocks.register("v", source, "vgprIn"), blocks.register("v", result, "vgprOut")
        code = self._blocks(target, self._activation(name, data), data, width, places, first, count, saturate)
        return as_file([self._signed(f"{name}, {width} x {data.fmt}"), *blocks.printed(code, target)])

    def pack(self, chip: str, wave: int, name: str, arguments: dict[str, Any]) -> str:
        out, rounding = self._settings["packs"][name]
        code = _packer(self._writable(chip, wave), out, rounding, self._precision).call()(**arguments)
        return as_file([self._signed(f"pack, {arguments['gwvw']} x {out}")]) + code

    def inline(self, chip: str, kind: str, name: str, spaces: int) -> str:
        target, data = _served(chip, None), catalog.find_data_type(kind)
        body = inline_body(
            self._activation(name, data), data, target, attainable(self._precision, data.fmt), _fit, spaces
        )
        return as_file([" " * spaces + self._signed(name), *body])

    def prelude(self) -> str:
        return as_file(hip.PRELUDE)

    def mac(self, chip: str, wave: int, **options: Any) -> str:
        _served(chip, wave)
        code = tensile_mac.mac(chip, wave=wave, macro=False, **options)
        if tensile_mac.TEMPORARIES in code:
            raise Kept(f"on {chip}, some {options['dtype']} blocks need temporaries that Tensile does not reserve")
        return code

    def _signed(self, what: str) -> str:
        return f"// wavesmith: {what}, precision {self._precision}"

    def _writable(self, chip: str, wave: int) -> Target:
        target = _served(chip, wave)
        if target.has(Feature.CVT_SCALE_PK8):
            raise Kept(f"TensileLite reschedules and renumbers {chip} assembly in a pass that cannot read ours")
        return target

    def _activation(self, name: str, kind: DataType) -> Activation:
        if name not in self._activations or kind.char not in self._activations[name].types.split():
            raise Error(f"there is no activation {name} in {kind.fmt}")
        return self._activations[name]

    def _blocks(
        self,
        target: Target,
        row: Activation,
        kind: DataType,
        width: int,
        places: tuple[Register, Register],
        first: int,
        *rest: Any,
    ) -> list[Instruction]:
        """One block, or where the temporaries are too few for that, one for each half."""
        registers = width * kind.fmt.bits // 32
        unit = max(1, kind.fmt.bits // 32)
        shape = target, row, kind, width, places[0] == places[1], places[0].number % 2, first % 2, *rest
        if width <= _WIDEST and shape not in self._too_wide:
            try:
                return self._block(target, row, kind, width, places, first, *rest)
            except Error:
                if registers <= unit:
                    raise
                self._too_wide.add(shape)
        shift = registers // unit // 2 * unit
        lower, later = shift * 32 // kind.fmt.bits, (places[0].shifted(shift), places[1].shifted(shift))
        halves = ((lower, places), (width - lower, later))
        return [each for half in halves for each in self._blocks(target, row, kind, *half, first, *rest)]

    def _block(
        self,
        target: Target,
        row: Activation,
        kind: DataType,
        width: int,
        places: tuple[Register, Register],
        first: int,
        count: int,
        saturate: bool,
    ) -> list[Instruction]:
        if first % 2 and width * kind.fmt.bits > 32 and kind.fmt.bits >= 32:  # pairs start at even registers
            first, count = first + 1, count - 1
        module = Activations(target, attainable(self._precision, kind.fmt), "current", {"v": count, "s": 0}, _fit)
        module.setSaturationForInt8(saturate)
        return between(module, row, kind, width, *places, first, None)


@cache
def _packer(target: Target, out: str, rounding: str, precision: object) -> Packer:
    packer = Packer(target, out, rounding, attainable(precision, I32 if out == "i8" else F32))
    packer.in_host = True
    return packer


def _served(chip: str, wave: int | None) -> Target:
    try:
        target = find_target(chip)
    except Error:
        raise Kept(f"{chip} is not served") from None
    return find_target(target, wave if target.has(Feature.WAVE32) else None)


def answer(answers: Answers, request: str, arguments: dict[str, Any]) -> dict[str, Any]:
    method: Callable[..., object] = getattr(answers, request)
    try:
        return {"code": method(**arguments)}
    except Kept as reason:
        return {"kept": str(reason)}
    except Error as problem:
        return {"error": str(problem)}


def main() -> None:
    """The first line has the settings. The end of the input is the end of the host's process."""
    answers = Answers(json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        print(json.dumps(answer(answers, *json.loads(line))), flush=True)
