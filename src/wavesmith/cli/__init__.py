"""The command line. Exit status: 0, 1 for a finding or a missed bound, 2 for bad input."""

import functools
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from wavesmith import Error, __version__, files
from wavesmith.cli.commands import check, compile, export, install, kernels, profile, run, targets, verify
from wavesmith.cli.dashes import TakesExpression
from wavesmith.cli.groups import with_groups
from wavesmith.cli.output import names_file, tell, write

REFUSED, INTERRUPTED = 2, 130


def _print_version(asked: bool) -> None:
    if asked:
        write(f"wavesmith {__version__}\n", None)
        raise typer.Exit


def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None: ...


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Its files are one transaction, which a finding does not undo."""
    command = with_groups(function)

    @functools.wraps(command)
    def guarded(**given: Any) -> None:
        status = 0
        try:
            with files.transaction():
                if names_file(given.get("output")):
                    files.reserve(given["output"])
                try:
                    command(**given)
                except typer.Exit as stop:
                    status = stop.exit_code
        except KeyboardInterrupt:
            tell("wavesmith: interrupted")
            status = INTERRUPTED
        raise typer.Exit(status)

    return guarded


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Compile GEMM epilogues to tuned AMD GPU assembly, and prove them right with no GPU.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich takes longer to load than the help takes to print
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    for command in (compile.compile, run.run, verify.verify, kernels.gemm, kernels.elementwise):
        settings = {"ignore_unknown_options": command is run.run}  # it has its own message for them
        app.command(cls=TakesExpression, context_settings=settings)(_command(command))
    app.command()(_command(check.check))
    app.command()(_command(profile.profile))
    app.command()(_command(targets.targets))
    app.command()(install.install)  # it reports only once its own transaction has ended
    exports = typer.Typer(help="Write drop-in files for MIOpen, TensileLite and Tensile.", no_args_is_help=True)
    for exporter in (export.miopen, export.tensilelite, export.epilogue, export.mac):
        exports.command()(_command(exporter))
    app.add_typer(exports, name="export")
    return app


@functools.cache
def _program() -> Callable[..., object]:
    """Typer would read every command's signature again at each call."""
    return typer.main.get_command(make_app())


def main(arguments: list[str] | None = None) -> None:
    try:
        with warnings.catch_warnings(), files.explained("go on"):
            warnings.showwarning = lambda message, *where, **more: tell(f"wavesmith: warning: {message}")
            _program()(arguments, prog_name="wavesmith")
    except (Error, MemoryError) as refusal:
        tell(f"wavesmith: error: {refusal if isinstance(refusal, Error) else 'out of memory; give a smaller case'}")
        sys.exit(REFUSED)
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again on its way out, and change the exit status
                with suppress(OSError):
                    stream.close()
