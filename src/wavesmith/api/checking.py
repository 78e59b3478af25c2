"""`ws.check`: anyone's AMD assembly, through the checker."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from wavesmith.checker import Finding, check_listing
from wavesmith.listing import assemble
from wavesmith.source import choose_target


def check(
    text: str,
    /,
    target: str | None = None,
    *,
    wave: int | None = None,
    include: Iterable[str | Path] = (),
    defsym: Mapping[str, int] | None = None,
    strict: bool = False,
) -> list[Finding]:
    """The findings in a fragment or a whole kernel, in the order of the code."""
    listing = assemble(text, choose_target(text, target, wave), include=include, defsym=defsym)
    return check_listing(listing, strict=strict)
