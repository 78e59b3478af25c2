"""Check many files at once, each with its findings and cures, or the reason that it has none."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from wavesmith import Finding, Site, check, files, processes
from wavesmith.cli.cures import cured
from wavesmith.errors import Error
from wavesmith.source import NoCodeError, is_binary_file, read_file

_SUFFIXES = (".s", ".asm", ".amdgcn", ".co", ".hsaco")
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's 700, looking for cycles in a listing takes a fifth of the time
_FEWEST_FOR_A_POOL = 4


class Job(NamedTuple):
    code: Path | bytes
    is_named: bool  # by the user, and not found in a folder


@dataclass
class Outcome:
    job: Job
    findings: list[Finding] = field(default_factory=list)
    failure: str = ""
    is_skipped: bool = False  # found in a folder, with no code for the chip
    texts: tuple[str, str] | None = None  # before and after its cures
    inputs: list[Path] = field(default_factory=list)


def jobs_for(given: Sequence[Path | bytes]) -> list[Job]:
    """Folders are searched to any depth, hidden ones aside. A file that is given twice is checked once."""
    jobs: dict[object, Job] = {}
    for code in given:
        if isinstance(code, bytes) or not os.path.isdir(code):  # noqa: PTH112 (the name may be too long)
            jobs[code if isinstance(code, bytes) else os.path.realpath(code)] = Job(code, is_named=True)
            continue
        if not (found := sorted(_code_in(code))):
            raise Error(f"the folder {code} holds no {', '.join(_SUFFIXES)} file, and no binary")
        for path in found:
            jobs.setdefault(os.path.realpath(path), Job(path, is_named=False))
    return list(jobs.values())


def _code_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names)
        yield from (one for one in paths if one.is_file() and (one.suffix.lower() in _SUFFIXES or is_binary_file(one)))


def check_all(jobs: Sequence[Job], workers: int | None, fixes: bool, **options: Any) -> Iterator[Outcome]:
    """In the order given. `options` are those of `check`."""
    workers = min(workers or processes.cores(), len(jobs))
    with processes.pool(workers) if workers > 1 and len(jobs) >= _FEWEST_FOR_A_POOL else nullcontext(map) as spread:
        for outcome in spread(partial(_apart, fixes=fixes, options=options), jobs):
            for path in outcome.inputs:
                files.claim(path, files.INPUT)
            yield outcome


def _apart(job: Job, fixes: bool, options: dict[str, Any]) -> Outcome:
    """Outside the caller's transaction: an output that would overwrite an input ends the command, not just one job."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return Context().run(_check_one, job, fixes, options)


def _check_one(job: Job, fixes: bool, options: dict[str, Any]) -> Outcome:
    outcome = Outcome(job)
    with files.transaction() as transaction:
        try:
            if fixes and isinstance(job.code, Path) and not is_binary_file(job.code):
                outcome.texts, outcome.findings = _cure(job.code, options)
            elif fixes and job.is_named:
                raise Error("--fix needs a file of assembly, not a binary or standard input")
            else:
                outcome.findings = check(job.code, **options)
        except Error as problem:
            outcome.is_skipped = isinstance(problem, NoCodeError) and not job.is_named
            outcome.failure = "" if outcome.is_skipped else str(problem)
        outcome.inputs = [path for _, path in transaction.claims.values()]
    return outcome


def _cure(path: Path, options: dict[str, Any]) -> tuple[tuple[str, str], list[Finding]]:
    options = options | {"include": [*options.get("include", ()), path.parent]}
    text = read_file(path).decode(errors="surrogateescape")
    try:
        mended, findings = cured(text, lambda code: check(files.encoded(code), **options))
    except Error:
        check(path, **options)  # if the file itself is at fault, this says so with its name
        raise

    def named(site: Site) -> Site:
        return replace(site, file=site.file or str(path))

    return (text, mended), [
        replace(one, first=one.first and named(one.first), second=named(one.second)) for one in findings
    ]
