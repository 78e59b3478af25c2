"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wavesmith.errors import Error, excerpt

Expression = Annotated[str, Argument(help='Such as "gelu(x * scale + bias)". Put -- before one that starts with -.')]
_CHIP = "The chip: gfx942, MI300X, sm_90. See `wavesmith targets`."
Target = Annotated[str, Option("--target", "-t", help=_CHIP)]
Targets = Annotated[list[str], Option("--target", "-t", metavar="CHIP", help=_CHIP)]
Out = Annotated[str | None, Option(help="Output format, or one for each result: fp8,bf16. Default: as --compute.")]
Scalars = Annotated[list[str] | None, Option("--scalar", metavar="NAME", help="A run-time scalar. Repeatable.")]
Formats = Annotated[
    list[str] | None, Option("--format", metavar="NAME=FORMAT", help="The format that an input arrives in. Repeatable.")
]
Compute = Annotated[str, Option(help="The arithmetic: f32, f16, bf16, f64 or i32.")]
Width = Annotated[int, Option(help="Elements in each lane, 1 to 256.")]
Precision = Annotated[str, Option(help="standard, fast, accurate, or a tolerance such as 2e-3.")]
Rounding = Annotated[str, Option(help="nearest or stochastic.")]
Saturate = Annotated[str, Option(help="The ends at which i8 and u8 saturate: both, upper, lower or none.")]
Wave = Annotated[int | None, Option(help="Wave size, 32 or 64. Default: the chip's own.")]
Registers = Annotated[
    list[str] | None,
    Option(
        "--register",
        metavar="NAME=PLACE",
        help="Where an input, a scalar or `out` lies: x=v10, x=a[0:7], alpha=s[sgprAlpha]. Repeatable.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
OutputFile = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write to FILE.")]


def assignments(flag: str, items: list[str] | None) -> dict[str, str]:
    """The values of a repeatable NAME=VALUE option."""
    found: dict[str, str] = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise Error(f"{flag} takes NAME=VALUE, not {excerpt(item)}")
        if found.setdefault(name, value) != value:
            raise Error(f"{flag} gives {name} twice, as {found[name]} and as {value}; keep one")
    return found
