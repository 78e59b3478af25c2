"""The one exception that wavesmith raises, help with wording it, and the checks of plain options."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any


class Error(Exception):
    """A refusal. The message names the cause and the way out."""

    __module__ = "wavesmith"


def excerpt(value: object) -> str:
    """Quote what the user gave on one short line."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # Python prints no number of thousands of digits
        text = f"a huge {type(value).__name__}"
    return text if len(text) <= 60 else text[:59] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def checked_flag(name: str, given: Any) -> bool:
    """Text is refused, since "no" would count as True."""
    is_number = isinstance(given, Real | None) or (getattr(given, "shape", None) == () and given.dtype.kind in "biuf")
    if not is_number:
        raise Error(f"{name} is True or False, not {excerpt(given)}")
    return bool(given)


def checked_mapping(name: str, given: object, example: str = "{'x': 4}") -> dict[Any, Any]:
    if not isinstance(given, Mapping | None):
        raise Error(f"{name} maps names to values, as in {example}; got {excerpt(given)}")
    return dict(given or {})


def checked_sizes(what: str, given: object, axes: str = "MxNxK") -> Any:
    """A size for each of `axes`, as numbers or as text such as 128x128x64."""
    items = re.split(r"\s*[x×*,]\s*|\s+", given.strip().lower()) if isinstance(given, str) else given
    texts = [str(item) for item in items] if isinstance(items, Iterable) else []
    if len(texts) != len(axes.split("x")) or not all(re.fullmatch(r"[0-9]{1,10}", text) for text in texts):
        count, example = ("two", "131x77") if axes == "MxN" else ("three", "128x128x64")
        raise Error(f"{what} is {count} whole numbers, {axes}, as in {example}; got {excerpt(given)}")
    return tuple(map(int, texts))


def choose(kind: str, given: object, choices: Sequence[str]) -> str:
    """One of `choices`, in any letter case."""
    text = str(given).strip().lower()
    if text not in choices:
        raise unknown(kind, given, choices)
    return text


def unknown(kind: str, name: object, choices: Iterable[str]) -> Error:
    """The error for a name that is not among `choices`, with the nearest one."""
    from difflib import get_close_matches

    known = list(choices)
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = get_close_matches(str(name).lower()[:80], by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    listed = f" Choose from: {', '.join(known)}." if known else " There is none to choose from."
    return Error(f"unknown {kind} {excerpt(name)}.{hint}{listed}")
