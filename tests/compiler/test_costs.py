"""Modelled cost: counts of instructions, so these are exact and time nothing."""

from statistics import geometric_mean

import pytest
from chips import every_target

import wavesmith as ws
from bench.cases import recorded_cases
from wavesmith.judge.listing import assemble
from wavesmith.judge.verify.cost import count_slots
from wavesmith.targets import find_target

CASES = recorded_cases()


def slots(case):
    return ws.compile(case.expression, **case.options()).slots


def test_no_row_costs_more_than_2_slots_over_its_cheapest_peer():
    assert {
        (case.target, case.label): slots(case) for case in CASES if slots(case) > min(case.recorded.values()) + 2
    } == {}


@pytest.mark.parametrize(
    ("target", "marks"), [("gfx942", (1.65, 1.3)), ("gfx950", (1.75, 1.3)), ("gfx1100", (1.6, 1.15))]
)
def test_the_lead_on_the_headline_rows(target, marks):
    rows = [case for case in CASES if case.target == target and case.headline]
    for peer, mark in zip(("tensilelite", "clang"), marks, strict=True):
        assert geometric_mean(row.recorded[peer] / slots(row) for row in rows if peer in row.recorded) >= mark


@pytest.mark.parametrize(("target", "clang"), [("gfx942", 87), ("gfx1100", 88)])
def test_gelu_costs_no_more_than_clangs(target, clang):
    assert ws.compile("gelu(x)", target, precision="fast").slots <= clang


@every_target
def test_the_stated_cost_is_that_of_llvms_listing(target):
    compiled = ws.compile(
        "gelu(x * a) if x > a else x", target, out="bf16", scalars="a", rounding="stochastic", width=3
    )
    assert compiled.slots == count_slots(assemble(compiled.asm, find_target(target)).instructions)


def test_interleaving_fills_the_waits_that_one_element_needs():
    assert "s_nop" in ws.compile("silu(x)", "gfx942", width=1).body
    assert "s_nop" not in ws.compile("silu(x)", "gfx942").body


@pytest.mark.parametrize(
    ("target", "expression", "most"),
    [("gfx942", "max(x, y, z)", 8), ("gfx1100", "2 * x + 3 * y", 8), ("gfx1100", "tanh(x) * 0.5 + 0.5", 76)],
)
def test_fusions(target, expression, most):
    compiled = ws.compile(expression, target, precision="fast")
    assert compiled.slots <= most
    assert compiled.verify().ok


def test_source_modifiers_and_the_clamp_are_free():
    plain, modified = (
        ws.compile(text, "gfx906", precision="fast").slots for text in ("x * y", "clamp(-abs(x) * y, 0, 1)")
    )
    assert plain == modified == 8
