"""`wavesmith compile`."""

from typing import TYPE_CHECKING, Any

import typer

from wavesmith.cli import options
from wavesmith.cli.output import as_json, write
from wavesmith.cli.request import Request, with_request

if TYPE_CHECKING:
    from wavesmith.api.compiling import Compiled


def register(app: typer.Typer) -> None:
    app.command("compile")(compile_command)


@with_request
def compile_command(
    expression: options.Expression, request: Request, json: options.Json = False, output: options.OutputFile = None
) -> None:
    """Compile an expression to AMD assembly, or to PTX.

    \b
    wavesmith compile "gelu(x * scale + bias)" --target gfx942 --out fp8 --scalar scale
    """
    compiled = request.compile(expression)
    write(as_json(_described(compiled)) if json else compiled.asm, output)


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
