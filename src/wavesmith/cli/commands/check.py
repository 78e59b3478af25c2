"""`wavesmith check`"""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from wavesmith import Error
from wavesmith import files as user_files
from wavesmith.cli import options
from wavesmith.cli.code import Code, source
from wavesmith.cli.options import Several
from wavesmith.cli.output import as_json, tell, write
from wavesmith.cli.progress import progress_bar
from wavesmith.errors import counted

if TYPE_CHECKING:
    from wavesmith.cli.batch import Outcome

_FILES = "AMD assembly, code objects, bundles, HIP libraries, or folders of them; - reads standard input."
_FEWEST_FOR_PROGRESS = 20


@dataclass
class _Check(Code):
    ignore: Annotated[Several, Option(metavar="KIND", help="Leave out a kind of finding. Repeatable.")] = None
    strict: Annotated[bool, Option("--strict", help="Hold LLVM's own output to rules that it does not keep.")] = False


def check(
    files: Annotated[list[Path], Argument(metavar="FILE...", help=_FILES)],
    asked: _Check,
    targets: Annotated[Several, options.target_option("The chip. Default: the one that the code names.")] = None,
    fail_on: Annotated[
        Literal["warning", "error"], Option(case_sensitive=False, help="The least severity that exits with 1.")
    ] = "warning",
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Leave out the findings of this --json report.")
    ] = None,
    fix: Annotated[bool, Option("--fix", help="Show the cures as a diff.")] = False,
    in_place: Annotated[bool, Option("--write", help="With --fix: change the files.")] = False,
    jobs: Annotated[int | None, Option("--jobs", "-j", min=1, help="Files at a time. Default: one a core.")] = None,
    json: options.Json = False,
    sarif: Annotated[bool, Option("--sarif", help="Print SARIF, for code scanning.")] = False,
    output: options.OutputFile = None,
) -> None:
    """Find hazards and missing waits in AMD assembly and binaries.

    Unwritten registers and broken limits are found too. The exit status is 1 if there is any finding, and 2 if a file
    cannot be checked.
    """
    from wavesmith.cli.baseline import Baseline
    from wavesmith.cli.batch import check_all, jobs_for
    from wavesmith.cli.findings import Digest, as_record, as_sarif

    shows_diff = fix and not in_place
    if json + sarif + shows_diff > 1:
        raise Error("--json, --sarif and the diff of --fix are each the whole output; give one")
    if in_place and not fix:
        raise Error("--write goes with --fix")
    target, known = options.one_target(targets) if targets else None, Baseline(baseline)
    work = jobs_for([source(file) for file in files])
    digest, kept, failures, diffs, tally = Digest(), [], [], [], Counter[str]()
    for outcome in _with_progress(check_all(work, jobs, fix, target=target, **asked.keywords()), len(work)):
        findings = known.new(outcome.findings)
        for finding in findings:
            digest.add(finding)
        kept += findings if json or sarif else []
        failures += [_named(outcome, len(work))] if outcome.failure else []
        tally[_verdict(outcome, {finding.severity for finding in findings})] += 1
        if outcome.texts and outcome.texts[0] != outcome.texts[1]:
            diffs.append(_diff(str(outcome.job.code), *outcome.texts))
            if in_place and isinstance(outcome.job.code, Path):
                user_files.write(outcome.texts[1], outcome.job.code, user_files.INPUT)
    if len(failures) + tally["skipped"] == len(work):
        raise Error("\n".join(dict.fromkeys(failures)) or f"no file holds an instruction for {target or 'any chip'}")

    notes = [f"{counted(len(work), 'file')}: {', '.join(f'{n:,} {what}' for what, n in tally.most_common() if n)}"]
    notes = notes * (len(work) > 1) + [f"{known.matched:,} known from {baseline}"] * (known.matched > 0)
    if fix:
        changed = counted(len(diffs), "file")
        notes.append(f"changed {changed}; what remains:" if in_place else f"--write would change {changed}, and leave:")
    report = "".join(f"{row}\n" for row in (*digest.rows(), *notes, digest.summary()))
    if json:
        write(as_json({"version": 1, "findings": list(map(as_record, kept)), "failures": failures}), output)
    elif sarif:
        write(as_json(as_sarif(kept, failures)), output)
    elif shows_diff:
        write("".join(diffs), output)
        tell(report.rstrip())
    else:
        write(report, output)
    for failure in failures:
        tell(f"wavesmith: error: {failure}")
    fails = digest.severities["error"] or (fail_on == "warning" and digest.severities["warning"])
    raise typer.Exit(2 if failures else 1 if fails or (shows_diff and diffs) else 0)


def _with_progress(outcomes: Iterable["Outcome"], total: int) -> Iterator["Outcome"]:
    with progress_bar("files") if total >= _FEWEST_FOR_PROGRESS else nullcontext() as show:
        for done, outcome in enumerate(outcomes, 1):
            if show:
                show(done, total)
            yield outcome


def _named(outcome: "Outcome", total: int) -> str:
    name = str(outcome.job.code) if isinstance(outcome.job.code, Path) else "standard input"
    return outcome.failure if total == 1 or name in outcome.failure else f"{name}: {outcome.failure}"


def _verdict(outcome: "Outcome", severities: set[str]) -> str:
    if outcome.failure or outcome.is_skipped:
        return "not checked" if outcome.failure else "skipped"
    return "with errors" if "error" in severities else "with only warnings" if severities else "clean"


def _diff(name: str, before: str, after: str) -> str:
    """As `patch` takes it."""
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after))
    rows = difflib.unified_diff(old, new, name, name)
    return "".join(row if row.endswith("\n") else f"{row}\n\\ No newline at end of file\n" for row in rows)
