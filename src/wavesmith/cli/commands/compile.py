"""`wavesmith compile`."""

from typing import Annotated

import typer

import wavesmith as ws
from wavesmith.cli import options
from wavesmith.cli.groups import Request
from wavesmith.cli.output import as_json, write
from wavesmith.errors import Error, choose

_FORMS = ("asm", "macro", "hip", "triton")
_FACTS = ("slots", "cycles", "inputs", "scalars", "outputs", "clobbers", "vgprs", "sgprs", "setup", "body", "asm")


def compile(
    expression: options.Expression,
    targets: options.Targets,
    request: Request,
    emit: Annotated[
        str, typer.Option(help="asm; or, for each --target given, an assembler macro, a hip or a triton function.")
    ] = "asm",
    name: Annotated[str, typer.Option(help="The name of the macro or function.")] = "epilogue",
    json: options.Json = False,
    output: options.OutputFile = None,
) -> None:
    """Compile an expression to AMD assembly, or to PTX.

    \b
    wavesmith compile "gelu(x * scale + bias)" --target gfx942 --out fp8 --scalar scale
    wavesmith compile "silu(gate) * up" --target gfx90a --target gfx942 --emit hip --name swiglu
    """
    keywords, form = request.keywords(), choose("form for --emit", emit, _FORMS)
    if form == "asm":
        f = ws.compile(expression, options.one_target(targets), **keywords)
        asked = {"expression": f.expression, "target": f.target, "precision": f.precision, "out": ",".join(f.out)}
        write(as_json(asked | {fact: getattr(f, fact) for fact in _FACTS}) if json else f.asm, output)
        return
    if not keywords.pop("setup") or request.registers or request.align:
        raise Error(f"with --emit {form} the caller passes the registers; drop --register, --align and --no-setup")
    text = ws.export.emit(form, expression, targets, name, **keywords)
    write(as_json({"emit": form, "name": name, "text": text}) if json else text, output)
