"""The caller's registers. These drive the emulator by hand, so they rely on nothing but the printed contract."""

import re

import numpy as np
import pytest
from chips import every_target

import wavesmith as ws

LANES = 70


def data(seed):
    return np.random.default_rng(seed).integers(-99, 99, LANES).astype(np.float32)


def test_the_default_places():
    compiled = ws.compile("gelu(x * scale + bias)", target="gfx942", out="fp8", scalars=["scale"])
    assert compiled.inputs == {"x": list(range(8)), "bias": list(range(8, 16))}
    assert (compiled.scalars, compiled.outputs) == ({"scale": 0}, [0, 1])


@every_target
@pytest.mark.parametrize(
    ("first_in", "outputs"),
    [(10, [20, 21, 22, 23]), (10, [11, 12, 13, 14]), (1, [0, 1, 2, 3]), (0, [3, 2, 1, 0]), (4, [9, 0, 30, 5])],
    ids=["apart", "shifted up", "shifted down to v0", "reversed", "scattered"],
)
def test_results_land_in_the_output_registers(target, first_in, outputs):
    xs = [data(element) for element in range(4)]
    for expression, want in (("x", lambda x: x), ("x * x - x", lambda x: x * x - x)):
        compiled = ws.compile(expression, target, width=4, registers={"x": first_in, "out": outputs})
        after = ws.emulate(
            compiled.asm, target=target, vgprs={first_in + n: x.view(np.uint32) for n, x in enumerate(xs)}
        )
        for register, x in zip(outputs, xs, strict=True):
            np.testing.assert_array_equal(after[register].view(np.float32), want(x))


@every_target
def test_both_halves_of_an_f64_are_written(target):
    x = np.random.default_rng(0).standard_normal(LANES)
    compiled = ws.compile("abs(x)", target, compute="f64", width=1, registers={"x": "v10", "out": "v20"})
    words = x.view(np.uint32).reshape(-1, 2)
    after = ws.emulate(compiled.asm, target=target, vgprs={10: words[:, 0].copy(), 11: words[:, 1].copy()})
    np.testing.assert_array_equal(np.stack([after[20], after[21]], axis=1).view(np.float64).ravel(), np.abs(x))


@every_target
def test_kept_inputs_survive_and_nothing_else_is_touched(target):
    compiled = ws.compile("gelu(x) * y", target, width=3, keep=["x"], vgprs="v[40:47]", registers={"out": 30})
    before = {number: data(number).view(np.uint32) for number in range(50)}
    after = ws.emulate(compiled.asm, target=target, vgprs=before)
    changed = {number for number in after if not np.array_equal(after[number], before[number])}
    assert {30, 31, 32} <= changed <= {30, 31, 32, *compiled.inputs["y"], *range(40, 48)}
    assert {f"v{number}" for number in changed - {30, 31, 32}} <= set(compiled.clobbers)
    assert "exec" not in compiled.body + compiled.setup


@every_target
def test_each_half_of_a_packed_register_gets_the_constants_and_scalars(target):
    x = np.random.default_rng(0).integers(-9, 9, (LANES, 2)).astype(np.float16)
    compiled = ws.compile("max(x * 2.0 + a, 3) * 1.5", target, compute="f16", width=2, scalars=["a"])
    sgprs = {0: 0xDEAD0000 | int(np.float16(5).view(np.uint16))}
    after = ws.emulate(compiled.asm, target=target, vgprs={0: x.view(np.uint32).ravel()}, sgprs=sgprs)
    np.testing.assert_array_equal(after[0].view(np.float16).reshape(-1, 2), np.maximum(x * 2 + 5, 3) * 1.5)


@every_target
@pytest.mark.parametrize("compute", ["f32", "f16"])
def test_the_least_budget_is_named_and_is_enough(target, compute):
    options = {"compute": compute, "scalars": ["a"], "sgprs": 0, "setup": False, "width": 4}
    with pytest.raises(ws.Error, match=r"needs \d+ temporary VGPRs? and has 0") as refusal:
        ws.compile("gelu(x) if x > a else tanh(x)", target, vgprs=0, **options)
    need = int(re.search(r"\d+", str(refusal.value))[0])
    compiled = ws.compile("gelu(x) if x > a else tanh(x)", target, vgprs=need, **options)
    assert (compiled.vgprs, compiled.sgprs, compiled.setup) == (need, 0, "")
    assert compiled.verify().ok


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_the_count_known_before_placement_holds_after_it(target):
    options = {"out": "bf16", "scalars": ["alpha"]}
    free = ws.compile("silu(x * alpha)", target, **options)
    placed = ws.compile(
        "silu(x * alpha)",
        target,
        registers={"x": "v[vgprValuC+4]", "alpha": "s[sgprAlpha]"},
        vgprs=f"v[tmp:tmp+{free.vgprs - 1}]",
        sgprs=f"s[stmp:stmp+{free.sgprs}]",
        align=dict.fromkeys(["vgprValuC", "tmp", "stmp", "sgprAlpha"], 2),
        **options,
    )
    assert placed.slots == free.slots
    assert (placed.inputs["x"][1], placed.scalars) == ("v[vgprValuC+5]", {"alpha": "s[sgprAlpha+0]"})
    assert placed.verify().ok


def test_the_assembler_enforces_what_is_assumed_of_symbols():
    options = {"registers": {"x": "v[acc]"}, "vgprs": "v[tmp:tmp+7]"}
    assert "v_pk_" not in ws.compile("silu(x)", "gfx942", **options).body
    paired = ws.compile("silu(x)", "gfx942", align={"acc": 2, "tmp": 2}, **options).asm
    assert "v_pk_" in paired
    assert ws.check(".set acc, 2\n.set tmp, 10\n" + paired, target="gfx942") == []
    with pytest.raises(ws.Error, match="acc must be a multiple of 2"):
        ws.check(".set acc, 1\n.set tmp, 10\n" + paired, target="gfx942")
    with pytest.raises(ws.Error, match="must not overlap"):
        ws.check(".set acc, 4\n.set tmp, 10\n" + paired, target="gfx942")


@pytest.mark.parametrize("target", ["gfx908", "gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("expression", ["x", "relu(x) + y"])
def test_inputs_in_agprs(target, expression):
    compiled = ws.compile(expression, target, registers={"x": "a[4:11]"})
    assert compiled.inputs["x"][0] == "a4"
    assert compiled.verify().ok


def test_unpacked_halves_lie_one_to_a_register():
    compiled = ws.compile("sigmoid(x)", "gfx90a", compute="f16", packed=False, width=3)
    assert compiled.inputs["x"] == compiled.outputs == [0, 1, 2]
    assert compiled.verify().ok


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1250"])
def test_a_stochastic_pack_fits_three_temporaries(target):
    assert ws.compile("x", target, out="fp8", rounding="stochastic", vgprs=3, sgprs=4, precision="fast").verify().ok


def test_the_widest_fragments():
    assert ws.compile("relu(x)", "gfx942", width=256, precision="fast").slots == 256
    assert ws.compile("gelu(x)", "gfx942", width=254, out="fp8").run(x=[0, 16]).tolist() == [0, 16]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"registers": {"x": 0, "y": 4}}, "x and y overlap in v4.*needs 8"),
        ({"registers": {"x": 0, "out": 0}, "keep": "x"}, "overlap"),
        ({"registers": {"x": 0}, "vgprs": "v[6:9]"}, "x and the temporaries overlap"),
        ({"registers": {"x": "v[0:2]"}}, "needs 8 register"),
        ({"registers": {"x": 250}}, "does not fit"),
        ({"registers": {"x": "s0"}}, "cannot lie in s0"),
        ({"registers": {"x": "v1"}, "compute": "f64"}, "misaligned at v1"),
        ({"registers": {"z": 0}}, "unknown name"),
        ({"registers": {"x": "v[a\n.error]"}}, "cannot read"),
        ({"registers": {"x": "v[acc]"}, "align": {"acc": 3}}, "power of two"),
        ({"align": {"acc": 2}}, "unknown symbol"),
        ({"keep": "z"}, "unknown input"),
        ({"vgprs": -1}, "from 0 up"),
        ({"width": 200}, "smaller width"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ws.Error, match=message):
        ws.compile("x + y", "gfx942", **options)


@pytest.mark.parametrize(
    ("expression", "target", "options"),
    [
        ("x * 0 if 1 < 0 else 3", "gfx950", {"out": "bf8", "width": 2}),  # one convert, which may follow itself
        ("clipped_relu(x, y, 0.5)", "gfx803", {"compute": "f16", "width": 2, "sgprs": 0}),  # an SDWA compare
        ("x * 1e100", "gfx906", {"compute": "f64", "out": "bf16", "rounding": "stochastic"}),
    ],
)
def test_corners(expression, target, options):
    report = ws.compile(expression, target, **options).verify()
    assert report.ok, report
