"""Findings for people, with repeats told once, and for programs, as JSON and SARIF."""

import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wavesmith import Finding, Site, __version__
from wavesmith.errors import counted

_MOST_PLACES = 8


@dataclass
class _Cause:
    example: Finding
    count: int = 0
    files: set[str] = field(default_factory=set)
    lines: list[int] = field(default_factory=list)  # the first few, in the example's file

    def __str__(self) -> str:
        if self.count == 1:
            return str(self.example)
        lines = ", ".join(map(str, dict.fromkeys(self.lines))) + ", ..." * (len(self.lines) < self.count)
        spread = f" in {len(self.files):,} files" * (len(self.files) > 1)
        return f"{self.example}\n  count:  {self.count:,}{spread}, at line{'s' * (len(set(self.lines)) > 1)} {lines}"


class Digest:
    """Keeps one example of each cause, so that thousands of files take little memory."""

    def __init__(self) -> None:
        self._causes: dict[object, _Cause] = {}
        self.severities, self._kinds = Counter[str](), Counter[str]()

    def add(self, finding: Finding) -> None:
        cause = self._causes.setdefault(_cause(finding), _Cause(finding))
        cause.count += 1
        cause.files.add(finding.file)
        if finding.file == cause.example.file and len(cause.lines) < _MOST_PLACES:
            cause.lines.append(finding.line)
        self.severities[finding.severity] += 1
        self._kinds[finding.kind] += 1

    def rows(self) -> list[str]:
        return [str(cause) for cause in sorted(self._causes.values(), key=lambda one: one.example.severity != "error")]

    def summary(self) -> str:
        if not self._kinds:
            return "no findings"
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self._kinds.most_common())
        errors, warnings = self.severities["error"], self.severities["warning"]
        shares = f" ({counted(errors, 'error')}, {counted(warnings, 'warning')})" * (warnings > 0)
        return f"{counted(errors + warnings, 'finding')}{shares}: {kinds}"


def _cause(finding: Finding) -> object:
    """An error repeats between the same two opcodes of one file. A warning is a habit, in whatever file."""
    first = finding.first.text.split()[0] if finding.first else ""
    if finding.severity == "error":
        return finding.rule, finding.file, first, finding.second.text.split()[0]
    return finding.rule, *first.split("_")[:2]


def as_record(finding: Finding) -> dict[str, Any]:
    return {"file": finding.file, "line": finding.line, **asdict(finding)}


def as_sarif(findings: list[Finding], failures: list[str]) -> dict[str, Any]:
    """SARIF 2.1.0, which code-scanning services read."""
    rules = [
        {"id": kind, "shortDescription": {"text": one.rule}, "help": {"text": f"{one.rule} ({one.source})"}}
        for kind, one in sorted({one.kind: one for one in findings}.items())
    ]
    results = [
        {
            "ruleId": one.kind,
            "level": one.severity,
            "message": {"text": f"{one.message}. Cure: {one.cure}"},
            "locations": [_location(one.second)],
            "relatedLocations": [_location(one.first)] if one.first else [],
        }
        for one in findings
    ]
    notices = [{"level": "error", "message": {"text": failure}} for failure in failures]
    run = {
        "tool": {"driver": {"name": "wavesmith", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": not failures, "toolExecutionNotifications": notices}],
        "results": results,
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _location(site: Site) -> dict[str, Any]:
    path = Path(site.file or "stdin")
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    region = {"startLine": max(site.line, 1), "snippet": {"text": site.text}}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}
