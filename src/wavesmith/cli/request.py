"""The options that say what to compile, declared once for `compile`, `run` and `verify`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from wavesmith.cli import options
from wavesmith.errors import Error

if TYPE_CHECKING:
    from wavesmith.api.compiling import Compiled

_Vgprs = Annotated[str | None, Option(metavar="N|PLACE", help="Temporary VGPRs: a budget, or which, as in v[20:23].")]
_Sgprs = Annotated[str | None, Option(metavar="N|PLACE", help="Temporary SGPRs: a budget, or which, as in s[8:11].")]


@dataclass
class Request:
    targets: options.Targets
    out: options.Out = None
    scalar: options.Scalars = None
    format: options.Formats = None
    compute: options.Compute = "f32"
    width: options.Width = 8
    precision: options.Precision = "standard"
    rounding: options.Rounding = "nearest"
    saturate: options.Saturate = "both"
    wave: options.Wave = None
    register: options.Registers = None
    vgprs: _Vgprs = None
    sgprs: _Sgprs = None
    align: Annotated[
        list[str] | None, Option(metavar="SYMBOL=N", help="What a symbol's value is a multiple of. Repeatable.")
    ] = None
    keep: Annotated[list[str] | None, Option(metavar="NAME", help="An input that must survive. Repeatable.")] = None
    packed: Annotated[bool, Option("--packed/--unpacked", help="Whether 16-bit values lie two to a register.")] = True
    setup: Annotated[bool, Option("--setup/--no-setup", help="Whether constants are loaded ahead of the body.")] = True

    @property
    def target(self) -> str:
        if len(self.targets) > 1:
            raise Error("give one --target; only `compile --emit macro` and `--emit hip` serve several at once")
        return self.targets[0]

    def meaning(self) -> dict[str, Any]:
        """The arguments of `make_program`."""
        return {
            "out": self.out,
            "scalars": self.scalar or (),
            "compute": self.compute,
            "formats": options.assignments("--format", self.format),
            "precision": self.precision,
            "rounding": self.rounding,
            "saturate": self.saturate,
        }

    def compile(self, expression: str) -> "Compiled":
        from wavesmith.api.compiling import compile

        return compile(
            expression,
            target=self.target,
            wave=self.wave,
            width=self.width,
            registers=options.assignments("--register", self.register),
            vgprs=self.vgprs,
            sgprs=self.sgprs,
            align=options.assignments("--align", self.align),
            keep=self.keep or (),
            packed=self.packed,
            setup=self.setup,
            **self.meaning(),
        )


def with_request(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's `request: Request` parameter to Typer as the options that it holds."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        command(request=Request(**{field.name: given.pop(field.name) for field in fields(Request)}), **given)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        expanded = inspect.signature(Request).parameters.values() if parameter.name == "request" else [parameter]
        parameters += [each.replace(kind=each.KEYWORD_ONLY) for each in expanded]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
