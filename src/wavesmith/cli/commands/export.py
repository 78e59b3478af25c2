"""`wavesmith export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from wavesmith.cli import options
from wavesmith.cli.output import write
from wavesmith.errors import Error

_Targets = Annotated[
    list[str] | None, Option("--target", "-t", help="A chip to serve. Repeatable. Default: every AMD chip.")
]
_Numbering = Annotated[str, Option(help="The enum's values: current, or old (no drelu, swish or clamp).")]
_Gradient = Annotated[bool, Option("--gradient", help="The gradient variant: dgelu and drelu.")]
_ACTIVATION = "One activation, all, or hipblaslt_all."


def register(app: typer.Typer) -> None:
    export = typer.Typer(help="Write drop-in files for MIOpen, TensileLite and Tensile.", no_args_is_help=True)
    for command in (miopen, tensilelite, epilogue, mac):
        export.command()(command)
    app.add_typer(export, name="export")


def miopen(target: _Targets = None, precision: options.Precision = "fast", output: options.OutputFile = None) -> None:
    """MIOpen's neuron.inc, for every chip at once."""
    from wavesmith.api import export

    write(export.miopen(target or "all", precision=precision), output)


def tensilelite(
    target: _Targets = None,
    compute: Annotated[str | None, Option(help="f32 (the default), f16, f64, bf16, i32 or i8.")] = None,
    activation: Annotated[str | None, Option(help=f"{_ACTIVATION} Default: all.")] = None,
    gradient: _Gradient = False,
    no_guard: Annotated[bool, Option("--no-guard", help="The ActivationNoGuard variant of a gradient.")] = False,
    numbering: _Numbering = "current",
    precision: options.Precision = "fast",
    problem: Annotated[
        Path | None, Option(metavar="FILE", help="Take the choices from a config, a logic file or a custom kernel.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Write the files into DIR, instead of printing them.")
    ] = None,
) -> None:
    """TensileLite's activation enum and function headers."""
    from wavesmith.api import export

    files = export.tensilelite(
        target or "all",
        compute=compute,
        activation=activation,
        gradient=gradient,
        no_guard=no_guard,
        numbering=numbering,
        precision=precision,
        problem=problem,
    )
    if output is None or str(output) == "-":
        write("\n".join(files.values()), None)
        return
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as refusal:
        raise Error(f"cannot make the folder {output}: {refusal.strerror}; -o names a folder here") from None
    for name, text in files.items():
        write(text, output / name)


def epilogue(
    target: options.Target,
    compute: Annotated[str, Option(help="f32, f16, f64, bf16 or i32.")] = "f32",
    activation: Annotated[str, Option(help=_ACTIVATION)] = "all",
    width: Annotated[list[int] | None, Option(help="A vector width. Repeatable. Default: 4.")] = None,
    call: Annotated[bool, Option("--call/--inline", help="Routines and a dispatch, or inline blocks.")] = False,
    gradient: _Gradient = False,
    out: Annotated[str | None, Option(help="Add a pack to f16, bf16, fp8, bf8 or i8.")] = None,
    rounding: options.Rounding = "nearest",
    saturate: options.Saturate = "both",
    prefix: Annotated[str, Option(help="What names the data's registers. Empty for plain numbers.")] = "ValuC+",
    offset: Annotated[int, Option(help="What to subtract from a register's number after the prefix.")] = 0,
    numbering: _Numbering = "current",
    precision: options.Precision = "fast",
    wave: options.Wave = None,
    output: options.OutputFile = None,
) -> None:
    """TensileLite's assembly epilogue, as macros."""
    from wavesmith.api import export

    text = export.epilogue(
        target,
        compute=compute,
        activation=activation,
        widths=width or 4,
        call=call,
        gradient=gradient,
        out=out,
        rounding=rounding,
        saturate=saturate,
        prefix=prefix,
        offset=offset,
        numbering=numbering,
        precision=precision,
        wave=wave,
    )
    write(text, output)


def mac(
    target: options.Target,
    tile: Annotated[str, Option(metavar="MxN", help="ThreadTile, such as 4x6.")],
    dtype: Annotated[str, Option(help="f16, bf16, f32, f64, complex64, complex128, i8 or i8x4.")] = "f16",
    accumulate: Annotated[str | None, Option(help="f16, for f16 sums of f16. Default: f32 for 16-bit floats.")] = None,
    inner_unroll: Annotated[int, Option(help="InnerUnroll: steps of k in one block.")] = 1,
    dot_layout: Annotated[int, Option(help="LocalDotLayout: steps of k in one register.")] = 1,
    buffer: Annotated[int, Option(help="The local-read buffer.")] = 0,
    swap: Annotated[bool, Option("--swap", help="A follows the tile's second index.")] = False,
    tail: Annotated[bool, Option("--tail", help="The one-step _OneIUI macro.")] = False,
    setprio: Annotated[bool, Option(help="Raise the wave's priority during the block.")] = True,
    conjugate: Annotated[str, Option(help="The complex factors to conjugate: a, b or ab.")] = "",
    vector_width: Annotated[int, Option(help="How many i8 one local read leaves in a register.")] = 4,
    temporaries: Annotated[str | None, Option(metavar="PLACE", help="VGPRs, for a chip that must convert.")] = None,
    wave: options.Wave = None,
    macro: Annotated[bool, Option(help="Wrap the instructions in their macro.")] = True,
    output: options.OutputFile = None,
) -> None:
    """Tensile's multiply-accumulate macro."""
    from wavesmith.api import export

    text = export.mac(
        target,
        tile=tile,
        dtype=dtype,
        accumulate=accumulate,
        inner_unroll=inner_unroll,
        dot_layout=dot_layout,
        buffer=buffer,
        swap=swap,
        tail=tail,
        setprio=setprio,
        conjugate=conjugate,
        vector_width=vector_width,
        temporaries=temporaries,
        wave=wave,
        macro=macro,
    )
    write(text, output)
