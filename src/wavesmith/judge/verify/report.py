"""What `verify` found: text for people, and a dict for JSON."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

EMULATED = "emulated"


@dataclass(frozen=True)
class Case:
    """One element's inputs and result."""

    inputs: dict[str, float]
    bits: dict[str, str]  # the same inputs in hexadecimal
    push: dict[str, int]  # the ULPs by which each transcendental was made to err
    output: int  # which of the expression's results
    got: float
    want: float  # the reference, packed
    reference: float  # in float64
    low: float  # the least and greatest acceptable output; NaN if no number is
    high: float
    error_over_bound: float

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} = {_number(value)} ({self.bits[name]})" for name, value in self.inputs.items())
        accepted = f", accepted {_number(self.low)} to {_number(self.high)}" if self.low < self.high else ""
        result = f" in result {self.output}" if self.output else ""
        pushed = ", ".join(f"{name} {ulps:+} ULP" for name, ulps in self.push.items())
        given = f"{inputs}, with {pushed}" if pushed else inputs
        return f"{given}\ngot {_number(self.got)}{result}, want {_number(self.want)}{accepted}"


@dataclass(frozen=True)
class Breach:
    """A way in which code breaks its contract."""

    kind: str
    message: str
    line: int | None = None


@dataclass(frozen=True)
class Special:
    """What NaN or an infinity gives where the precision leaves it unspecified."""

    input: str
    value: float
    output: int
    got: float
    standard: float  # what `standard` gives


@dataclass(frozen=True)
class Report:
    expression: str
    target: str
    label: str  # "emulated", or the GPU that ran the code
    precision: str
    formats: tuple[str, ...]  # of the results
    bound: str
    tested: int  # results tried
    misses: int
    worst: Case
    exhaustive: bool = False
    pushed: bool = False  # every transcendental was also made to err by 1 ULP, each way
    slots: int | None = None
    cycles: int | None = None
    registers: dict[str, int] | None = None  # how many the code uses, by file
    checked: tuple[str, ...] = ()  # the parts of the contract that were tried
    findings: tuple[Breach, ...] = ()
    notes: tuple[str, ...] = ()
    specials: tuple[Special, ...] = ()
    unproved: int = 0  # results that did not miss, but whose accepted interval is too wide to mean anything

    @property
    def ok(self) -> bool:
        return not self.misses and not self.findings

    @property
    def error_over_bound(self) -> float:
        return self.worst.error_over_bound

    @property
    def unproved_share(self) -> float:
        return self.unproved / self.tested

    def __bool__(self) -> bool:
        return self.ok

    def as_dict(self) -> dict[str, Any]:
        derived = {"ok": self.ok, "error_over_bound": self.error_over_bound, "unproved_share": self.unproved_share}
        return derived | asdict(self)

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "FAILED"
        what = f"{self.expression} to {', '.join(self.formats)} on {self.target}, precision {self.precision}"
        coverage = "every input: " if self.exhaustive else ""
        pushed = "; transcendentals pushed 1 ULP either way" if self.pushed else ""
        ratio = self.error_over_bound
        rows = {
            "results": f"{coverage}{self.tested:,} tried, {self.misses:,} outside the bound{pushed}",
            "unproved": describe_unproved(self.unproved, self.tested),
            "bound": self.bound,
            "error": f"{ratio:.3g} of the bound, at worst" if math.isfinite(ratio) else "where none is allowed",
            "worst": str(self.worst),
            "cost": self._cost(),
            "contract": "\n".join(f"{each.kind}: {each.message}" for each in self.findings)
            or (self.checked and f"kept: {', '.join(self.checked)}"),
            "notes": "\n".join(self.notes),
            "specials": "\n".join(map(_special, self.specials)),
        }
        lines = [f"  {name:<10}{text}".replace("\n", "\n" + " " * 12) for name, text in rows.items() if text]
        return "\n".join([f"{verdict} ({self.label}): {what}", *lines])

    def _cost(self) -> str:
        registers = ", ".join(
            f"{count} {name[:-1].upper()}s" for name, count in (self.registers or {}).items() if count
        )
        modelled = "" if self.slots is None else f"{self.cycles} cycles, {self.slots} slots (modelled)"
        return "; ".join(filter(None, [modelled, registers]))


def describe_unproved(unproved: int, tested: int) -> str:
    if not unproved:
        return "none"
    return f"{unproved:,} ({100 * unproved / tested:.3g}%), whose accepted interval is too wide to mean anything"


def _special(special: Special) -> str:
    result = f" in result {special.output}" if special.output else ""
    standard = _number(special.standard)
    differs = "" if _number(special.got) == standard else f" (standard gives {standard})"
    return f"{special.input} = {_number(special.value)} gives {_number(special.got)}{result}{differs}"


def _number(value: float) -> str:
    """Ten digits name any f32 or i32. An f64 gets as many as it needs."""
    with np.errstate(over="ignore"):
        is_f32 = float(np.float32(value)) == value
    return f"{value:.10g}" if value.is_integer() and abs(value) < 1e10 else f"{value:.9g}" if is_f32 else repr(value)
