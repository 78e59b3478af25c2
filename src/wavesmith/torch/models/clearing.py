"""Whether an epilogue may follow experts. Rows past their last end are 0 in all of the operator's results.

PyTorch leaves those rows of its product unwritten. What a model makes of that is undefined too, unless it selects
something else there. Then that must come to 0.
"""

import math

import numpy as np

from wavesmith.language.functions import FUNCTIONS
from wavesmith.torch.models.terms import ANALYTIC, GATED, Term, under

_ANY = math.inf  # stands for any value
_EXACT = ANALYTIC | {name: function.reference for name, function in FUNCTIONS.items()}


def may_be_cleared(result: Term) -> bool:
    known: dict[Term, float | None] = {}
    for each in under([result]):
        known[each] = _past_the_end(each, [known[arg] for arg in each.args])
    return not known[result]


def _past_the_end(whole: Term, args: list[float | None]) -> float | None:
    """Its value wherever it has one, and None if it has none."""
    match whole.op:
        case "name":
            return None if whole.text in ("x", *GATED) else _ANY
        case "number":
            return float(whole.text)
        case "col_sum":  # the operator would sum each expert's rows apart
            return _ANY
        case "if":
            chosen = {each for each in args[1:] if each is not None}
            return _ANY if len(chosen) > 1 else next(iter(chosen), None)
        case "*" if 0 in args or (None in args and _ANY in args):  # a model may clear the rows with a factor
            return 0
        case "and" | "or":
            return None if args == [None, None] else _ANY
    if None in args:
        return None
    if whole.op not in _EXACT or _ANY in args:
        return _ANY
    with np.errstate(all="ignore"):
        found = float(_EXACT[whole.op](*map(np.float64, args)))
    return found if math.isfinite(found) else _ANY
