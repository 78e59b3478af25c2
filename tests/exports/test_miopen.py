"""neuron.inc, in a caller written as MIOpen's is: under .altmacro and its float mode, with its own symbols."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from chips import CHIPS, chip_id
from exports.hosts import LANES, Caller, assert_close, samples
from exports.miopen_modes import ALPHA, BETA, GAMMA, MODES

import wavesmith as ws
from wavesmith import toolchain
from wavesmith.fragment import FloatMode
from wavesmith.judge.listing import assemble
from wavesmith.judge.verify.cost import count_slots
from wavesmith.targets import GFX90A, GFX942, GFX1100, TARGETS, Target, find_target

FLOAT_MODE = FloatMode(ieee=False, dx10_clamp=False, f32_denormals=False)
POWER = 6
TYPES = {"float": (np.float32, 1), "half": (np.float16, 2)}
SYMBOLS = ".altmacro\nalpha = 9\nbeta = 4\ngamma = 7\nvtmp = 41\nvtmp2 = 36\n"


@cache
def include(precision="fast"):
    return ws.export.miopen(precision=precision)


def call(kind, mode, first):
    return f"acc = {first}\nactiv_mode = {mode}\nactiv_f_{kind} acc, activ_mode, alpha, beta, gamma, vtmp, vtmp2\n"


def check_every_mode(target, kind, text, first=10):
    dtype, width = TYPES[kind]
    # Each result is read at once, as MIOpen's store does.
    calls = "".join(f"{call(kind, mode, first + mode)}v_mov_b32 v{50 + mode}, v[acc]\n" for mode in range(10))
    x = samples(dtype, LANES, width)
    scalars = {number: np.full(width, value, dtype) for number, value in ((9, ALPHA), (4, BETA), (7, GAMMA))}
    caller = Caller(text + SYMBOLS + calls, target, FLOAT_MODE).run({first + mode: x for mode in range(10)}, scalars)
    for mode, reference in enumerate(MODES):
        want = reference(x[caller.on].astype(float))
        assert_close(caller.read(50 + mode, dtype, width), want, 20 if mode == POWER else 6, message=f"mode {mode}")
    assert caller.written("v") <= {*range(first + 1, first + 10), *range(50, 60), 36, 41}
    assert caller.written("s") == set()


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("target", CHIPS, ids=chip_id)
def test_every_mode_from_one_file(target, kind):
    check_every_mode(target, kind, include())


@pytest.mark.parametrize("wave", [32, 64])
def test_registers_that_short_encodings_cannot_reach(wave):
    check_every_mode(find_target("gfx1100", wave), "half", f"WAVESMITH_WAVE = {wave}\n{include()}", first=200)


def test_standard_precision_keeps_nan():
    text = ws.export.miopen("gfx942", precision="standard")
    for kind, (dtype, width) in TYPES.items():
        check_every_mode(GFX942, kind, text)
        caller = Caller(text + SYMBOLS + call(kind, 3, 0), GFX942, FLOAT_MODE)
        assert np.isnan(caller.run({0: np.full((LANES, width), np.nan, dtype)}).read(0, dtype, width)).all()


@pytest.mark.parametrize("kind", TYPES)
def test_power_is_zero_unless_its_base_exceeds_epsilon(kind):
    dtype, width = TYPES[kind]
    epsilon = np.array(0x358637BD if kind == "float" else 0x10, f"u{4 // width}").view(dtype)
    x = np.resize(np.array([epsilon, np.nextafter(epsilon, dtype(1)), -2, 0], dtype), (LANES, width))
    scalars = {9: np.zeros(width, dtype), 4: np.ones(width, dtype), 7: np.zeros(width, dtype)}
    caller = Caller(include() + SYMBOLS + call(kind, POWER, 0), GFX90A, FLOAT_MODE).run({0: x}, scalars)
    assert (caller.read(0, dtype, width) == (x > epsilon)[caller.on]).all()


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("target", [GFX942, GFX1100], ids=str)
def test_helpers(target, kind):
    dtype, width = TYPES[kind]
    x = np.random.default_rng(0).uniform(0.1, 4, (LANES, width)).astype(dtype)
    text = f"{include()}.altmacro\nexp_f_{kind} 0, 1, 9\nexp_f_{kind} 1, -1, 9\nln_f_{kind} 2, 9\n"
    caller = Caller(text, target, FLOAT_MODE).run(dict.fromkeys(range(3), x))
    x = x[caller.on].astype(float)
    for register, want in enumerate((np.exp(x), np.exp(-x), np.log(x))):
        assert_close(caller.read(register, dtype, width), want, 13)


def test_constants_and_the_callers_symbols():
    names = "PASTHRU LOGISTIC TANH RELU SOFTRELU ABS POWER CLIPPED_RELU LEAKY_RELU ELU"
    facts = {f"MIOPEN_NEURON_{name}": number for number, name in enumerate(names.split())}
    facts |= {"EPSILON_float": 0x358637BD, "EPSILON_half": 0x00100010, "k": 1, "nb": 2, "chunk": 3, "acc": 4}
    tests = "".join(f'.if {name} - {value}\n.error "{name}"\n.endif\n' for name, value in facts.items())
    text = f"k = 1\nnb = 2\nchunk = 3\n{include()}{SYMBOLS}{call('half', 0, 4)}{call('float', 0, 4)}{tests}"
    assert assemble(text, GFX90A).instructions == ()


@pytest.mark.parametrize("name", ["gfx802", "gfx90c", "gfx1036", "gfx1151", "gfx1201", "gfx1251"])
def test_siblings_assemble_with_default_flags(name):
    text = include() + SYMBOLS + "".join(call(kind, mode, 0) for kind in TYPES for mode in range(10))
    assert toolchain.run(
        "clang", ["-cc1as", "-triple", "amdgcn-amd-amdhsa", "-target-cpu", name, "-filetype", "asm", "-o", "-"], text
    )


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        (call("float", 10, 0), GFX942, "unknown activation mode"),
        (call("half", -1, 0), GFX942, "unknown activation mode"),
        (call("float", 4, 41), GFX942, "a register of their own"),
        ("", Target("gfx1010", TARGETS["gfx1030"].family, frozenset()), "no code for this chip"),
    ],
)
def test_the_assembler_refuses(text, target, message):
    with pytest.raises(ws.Error, match=message):
        assemble(include() + SYMBOLS + text, target)


RECORDED_MODES = {
    "sigmoid(x)": 1,
    "beta * tanh(alpha * x)": 2,
    "relu(x)": 3,
    "softplus(x)": 4,
    "abs(x)": 5,
    "leaky_relu(x, alpha)": 8,
    "elu(x, alpha)": 9,
}


def test_no_mode_costs_more_than_the_original():
    """The original lacks the wait states, so they are not counted."""
    with (Path(__file__).parents[2] / "bench/peer_costs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["miopen"]]
    assert len(rows) > 60
    for name in dict.fromkeys(row["target"] for row in rows):
        own = [row for row in rows if row["target"] == name]
        calls = (call("float" if row["compute"] == "f32" else "half", RECORDED_MODES[row["expr"]], 0) for row in own)
        listing = assemble(
            include() + SYMBOLS + "".join(f"row{at}: {text}" for at, text in enumerate(calls)), TARGETS[name]
        )
        for at, row in enumerate(own):
            code = listing.instructions[listing.labels[f"row{at}"] : listing.labels.get(f"row{at + 1}")]
            slots = count_slots(each for each in code if not each.opcode.endswith("_nop"))
            assert 0 < slots * (8 if row["compute"] == "f32" else 4) <= int(row["miopen"]), row


def test_command(cli, tmp_path):
    assert cli("export", "miopen", "-t", "MI300X", "-o", tmp_path / "neuron.inc").status == 0
    assert (tmp_path / "neuron.inc").read_text() == ws.export.miopen(["gfx942"])
    assert "NVIDIA" in cli("export", "miopen", "-t", "sm_90").err
