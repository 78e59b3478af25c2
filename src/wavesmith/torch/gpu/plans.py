"""The GPU path. The first call with a layout checks, compiles and tunes; later ones only allocate and launch.

Layouts that differ only in their number of rows are a family. A new member takes the plan of one with nearly as many
rows, which has the same tile. Failing that, its first call borrows another tile's, and only a second call waits for
its own: a tile takes a second to compile, and many sizes never come again.
"""

import math
from collections.abc import Hashable, Sequence
from threading import Lock
from typing import TypeAlias

import torch
from torch import Tensor

from wavesmith.torch.call import Call
from wavesmith.torch.definition import load
from wavesmith.torch.gpu.arguments import ALIGNMENT
from wavesmith.torch.gpu.choosing import rounded_rows
from wavesmith.torch.gpu.compiled import look_ahead
from wavesmith.torch.gpu.detours import Plan, detour
from wavesmith.torch.gpu.pieces import Pieces

Family: TypeAlias = dict[int, Pieces]  # by rounded rows

_MAX_PLANS = 4096
_PLANS: dict[Hashable, Plan | None] = {}  # None once a layout has borrowed
_FAMILIES: dict[Hashable, Family] = {}
_PLANNING = Lock()  # or threads would time their tiles against each other


def run(definition: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return planned(definition, tensors)[0](tensors)


def planned(definition: str, tensors: Sequence[Tensor]) -> tuple[Plan, bool]:
    """Also whether later calls may use it."""
    layouts = [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT) for t in tensors]
    if plan := _PLANS.get(key := (definition, *layouts)):
        return plan, True
    with _PLANNING:
        if plan := _PLANS.get(key):
            return plan, True
        if len(_PLANS) >= _MAX_PLANS:
            forget()
        leading, family = tensors[0].shape[:-1], _family(definition, tensors, layouts)
        rows = leading.numel()
        if (near := family.get(rounded_rows(rows))) and rows in near.rows:
            plan = near.resized(leading)
        elif key not in _PLANS and (lender := _lender(family, rows)):
            _PLANS[key] = None
            return lender.resized(leading), False
        else:
            look_ahead()
            call = Call(load(definition), tensors)
            plan = detour(call, run) or Pieces(call)
            if isinstance(plan, Pieces) and plan.rows and call.shape[:-1] == leading:
                family[rounded_rows(rows)] = plan
        _PLANS[key] = plan
        return plan, True


def forget() -> None:
    _PLANS.clear()
    _FAMILIES.clear()


def _family(definition: str, tensors: Sequence[Tensor], layouts: Sequence[tuple[object, ...]]) -> Family:
    """One of its own, unless each tensor has either all the rows, evenly spaced, or one that they share."""
    leading, factors, kinds = tensors[0].shape[:-1], len(load(definition).factors), list(layouts)
    rows = leading.numel()
    for place, each in enumerate(tensors):
        own = each.shape[:-1]
        if 0 < place < factors:
            if len(own) > 1:  # its batches would have to be checked
                return {}
            continue
        if own and own.numel() == rows > 0 and own == leading[-len(own) :] and (len(own) == 1 or each.is_contiguous()):
            kinds[place] = len(own), each.shape[-1], len(own) == 1 and each.stride(), *layouts[place][2:]
        elif own.numel() != 1 or not place:
            return {}
    return _FAMILIES.setdefault((definition, *kinds), {})


def _lender(family: Family, rows: int) -> Pieces | None:
    """A graph that is being captured will run again."""
    able = [own for own, each in family.items() if each.lends and rows in each.rows]
    if not able or torch.cuda.is_current_stream_capturing():
        return None
    return family[min(able, key=lambda own: abs(math.log(own / rows)))]
