"""Scaled, transposed, grouped and batched products, and gates over two weights, in the forward direction."""

import pickle

import pytest
import torch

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
