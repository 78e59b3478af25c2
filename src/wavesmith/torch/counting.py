"""The operators' FLOPs, for torch.utils.flop_counter. As in PyTorch's own counts, only products have any."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import wavesmith.torch.blocks
import wavesmith.torch.expert_products
import wavesmith.torch.library  # noqa: F401 (they define the operators)
from wavesmith.torch.call import Call
from wavesmith.torch.definition import load


@register_flop_formula(torch.ops.wavesmith.linear, get_raw=True)
def _of_linear(definition: str, tensors: Sequence[Tensor], **_: object) -> int:
    """Every row of a grouped product counts, since its ends are not read."""
    call = Call(load(definition), tensors)
    return 2 * math.prod(call.shape) * len(call.definition.products) * call.depth


@register_flop_formula(torch.ops.wavesmith.linear_gradients)
def _of_gradients(_block: str, shapes: Sequence[torch.Size], of_a: bool, of_w: bool, **_: object) -> int:
    """The product is made again, before each wanted gradient's own."""
    return (1 + of_a + of_w) * 2 * math.prod(shapes[0]) * shapes[1][0]


@register_flop_formula(torch.ops.wavesmith.expert_sums)
def _of_expert_sums(left: torch.Size, right: torch.Size | None, _ends: torch.Size, **_: object) -> int:
    return 0 if right is None else 2 * math.prod(left) * right[1]
