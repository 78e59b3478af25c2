"""`wavesmith gemm`: a whole kernel, as assembly or as a code object."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from wavesmith.cli import options, output
from wavesmith.errors import Error

_CODE_OBJECTS = (".hsaco", ".co")


def register(app: typer.Typer) -> None:
    app.command()(gemm)


def gemm(
    target: options.Target,
    expression: Annotated[str, Argument(help='Of x = a @ w.T, or of gate and up: "silu(gate) * up".')] = "x",
    dtype: Annotated[str, Option(help="The format of a and w: f16, bf16, fp8, bf8 or i8.")] = "f16",
    out: options.Out = None,
    row: Annotated[
        list[str] | None, Option("--row", "--rows", metavar="NAME", help="One value for each row. Repeatable.")
    ] = None,
    col: Annotated[
        list[str] | None, Option("--col", "--cols", metavar="NAME", help="One value for each column. Repeatable.")
    ] = None,
    scalar: options.Scalars = None,
    format: options.Formats = None,
    compute: options.Compute = "f32",
    precision: options.Precision = "standard",
    rounding: options.Rounding = "nearest",
    saturate: options.Saturate = "both",
    gate_layout: Annotated[str, Option(help="Which rows of w are the gate: halves or interleaved.")] = "halves",
    quantize: Annotated[str | None, Option(help="Scale the first result by: group (128 columns) or mx (32).")] = None,
    amax: Annotated[bool, Option("--amax", help="Also give the first result's absolute maximum.")] = False,
    tile: Annotated[str | None, Option(metavar="MxNxK", help="A workgroup's tile. Default: the chip's own.")] = None,
    waves: Annotated[int | None, Option(help="Waves in a workgroup. Default: 4, if they can hold the tile.")] = None,
    wave: options.Wave = None,
    name: Annotated[str, Option(help="The kernel's symbol.")] = "wavesmith_gemm",
    verify: Annotated[
        list[str] | None,
        Option(metavar="MxNxK", help="Check the code, emulate it at this size, and judge it. Repeatable."),
    ] = None,
    path: options.OutputFile = None,
    json: options.Json = False,
) -> None:
    """Build a GEMM kernel with an epilogue. -o takes a .s or a .hsaco file."""
    from wavesmith.api import kernels

    is_code_object = path is not None and path.suffix.lower() in _CODE_OBJECTS
    sizes = [kernels.read_sizes("--verify", each) for each in verify or ()]
    if path is not None and path.suffix.lower() == ".o":
        raise Error(f"{path} names an object file; write assembly to a .s file, or a code object to a .hsaco file")
    kernel = kernels.gemm(
        expression,
        target,
        dtype=dtype,
        out=out,
        rows=row or (),
        cols=col or (),
        scalars=scalar or (),
        formats=options.assignments("--format", format),
        compute=compute,
        precision=precision,
        rounding=rounding,
        saturate=saturate,
        gate_layout=gate_layout,
        quantize=quantize,
        amax=amax,
        tile=tile,
        waves=waves,
        wave=wave,
        name=name,
    )
    reports = [kernel.verify(*each) for each in sizes]
    to_stdout = str(path) == "-"
    if path is not None and all(reports) and not (json and to_stdout):
        output.write(kernel.hsaco if is_code_object else kernel.asm, path)
    if json:
        described = {
            "name": kernel.name,
            "tile": kernel.tile,
            "threads": kernel.threads,
            "arguments": [each._asdict() for each in kernel.arguments],
            "verified": [
                {"size": size, "ok": each.ok, "failures": each.failures}
                for size, each in zip(sizes, reports, strict=True)
            ],
            "asm": kernel.asm,
        }
        output.write(output.as_json(described), None)
    elif reports:
        print(*reports, sep="\n", file=sys.stderr if to_stdout else sys.stdout)
    elif path is None:
        output.write(kernel.asm, None)
    if not all(reports):
        raise typer.Exit(1)
