"""Scaled, transposed, grouped and batched products, and gates over two weights, in the forward direction."""

import pickle

import pytest
import torch
from triton_stand_in import operators_on

from wavesmith.targets import GFX942

from . import product_cases as cases
from .product_cases import CASES, agree


@pytest.mark.parametrize("case", CASES)
def test_a_product_agrees_with_float64(case, device):
    op, factors, operands, wanted = case()
    agree(op(*factors, **operands), wanted)
    agree(pickle.loads(pickle.dumps(op))(*factors, **operands), wanted)


@pytest.mark.parametrize("case", [cases.mx_mixed, cases.batched, cases.two_scaled_weights, cases.expert_sums])
def test_a_product_is_traced_whole_with_symbolic_sizes(case, device):
    op, factors, operands, wanted = case()
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: op(*given, **operands), backend="aot_eager", fullgraph=True, dynamic=True)
    agree(compiled(*factors), wanted)


@pytest.mark.parametrize("case", CASES)
def test_the_gfx942_build_agrees_with_float64(case):
    torch.manual_seed(0)
    op, factors, operands, wanted = case()
    with operators_on(GFX942) as gpu:
        agree(op(*factors, **operands), wanted)
    assert "v_mfma" in gpu.loaded[0]
