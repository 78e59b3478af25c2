"""The options of commands that read hand-written assembly."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wavesmith.cli.options import assignments
from wavesmith.errors import Error

Include = Annotated[list[Path] | None, Option("--include", "-I", metavar="FOLDER", help="Where .include looks.")]
Defsym = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Set an assembler symbol. Repeatable.")]


def symbols(items: list[str] | None) -> dict[str, int]:
    try:
        return {name: int(value, 0) for name, value in assignments("--defsym", items).items()}
    except ValueError as problem:
        raise Error(f"--defsym gives a symbol an integer: {problem}") from None
