"""`wavesmith compile`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from wavesmith.cli import options
from wavesmith.cli.output import as_json, write
from wavesmith.cli.request import Request, with_request
from wavesmith.errors import Error

if TYPE_CHECKING:
    from wavesmith.api.compiling import Compiled


def register(app: typer.Typer) -> None:
    app.command("compile")(compile_command)


@with_request
def compile_command(
    expression: options.Expression,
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
    from wavesmith.language.program import choose

    form = choose("form for --emit", emit, ("asm", "macro", "hip", "triton"))
    if form == "asm":
        compiled = request.compile(expression)
        write(as_json(_described(compiled)) if json else compiled.asm, output)
    else:
        text = _wrapped(form, name, expression, request)
        write(as_json({"emit": form, "name": name, "text": text}) if json else text, output)


def _wrapped(form: str, name: str, expression: str, request: Request) -> str:
    from wavesmith.api import export

    if request.register or request.align or not request.setup:
        raise Error(f"with --emit {form} the caller passes the registers; drop --register, --align and --no-setup")
    shape = {key: getattr(request, key) for key in ("width", "wave", "vgprs", "sgprs", "packed")}
    return export.emit(form, expression, request.targets, name, keep=request.keep or (), **shape, **request.meaning())


def _described(compiled: "Compiled") -> dict[str, Any]:
    program = compiled._program
    facts = ("slots", "inputs", "scalars", "outputs", "clobbers", "vgprs", "sgprs", "setup", "body", "asm")
    return {
        "expression": program.text,
        "target": compiled._target.name,
        "precision": str(program.precision),
        "out": ",".join(output.fmt.name for output in program.outputs),
        **{name: getattr(compiled, name) for name in facts},
    }
