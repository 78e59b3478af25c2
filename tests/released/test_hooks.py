"""Hooks that users copied into Tensile and TensileLite keep working. Each is loaded and asked for code, which runs."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from exports.hosts import LANES, Caller, samples
from references import gelu

from wavesmith.targets import GFX942

ISA = (9, 4, 2)
HOOKS = Path(__file__).with_name("hooks")


def test_tensile(monkeypatch):
    monkeypatch.setitem(sys.modules, "Tensile.Component", SimpleNamespace(MAC=object))
    names = {"__package__": "Tensile.Components"}
    exec((HOOKS / "tensile.py").read_text(), names)

    single = SimpleNamespace(isHalf=lambda: False, toChar=lambda: "S")
    switches = dict.fromkeys(["HighPrecisionAccumulate", "ComplexConjugateA", "ComplexConjugateB"], False)
    kernel = {"ProblemType": {"DataType": single, **switches}, "ThreadTile0": 2, "ThreadTile1": 3}
    kernel |= {"WavefrontSize": 64, "LocalDotLayout": 1, "AggressivePerfMode": 1, "VectorWidth": 1}
    writer = SimpleNamespace(kernel=kernel, version=ISA, tPA={"tileIdx": 0})
    text = "vgprValuC = 0\nvgprValuA_X0_I0 = 8\nvgprValuB_X0_I0 = 12\n" + names["MAC_Wavesmith"]()(writer, 0, 1)

    c, a, b = (np.tile(np.float32(row), (LANES, 1)) for row in ([1] * 6, [2, 3], [5, 7, 11]))
    assert (Caller(text, GFX942).run({0: c, 8: a, 12: b}).read(0, np.float32, 6) == [11, 16, 15, 22, 23, 34]).all()


class Module(list):
    add = list.append

    def __init__(self, name):
        self.name = name


def test_tensilelite(monkeypatch):
    activation = type("ActivationModule", (), {"usePK": True, "saturateI8": False, "vgprPrefixFormat": ""})
    packs = {f"PackData_{name}": type(name, (), {}) for name in ("F16", "BF16", "FLOAT8", "BF8", "INT8")}
    state = SimpleNamespace(getKernel=lambda: SimpleNamespace(isa=ISA, wavefrontSize=64))
    modules = {
        "Activation": SimpleNamespace(ActivationModule=activation),
        "Components": SimpleNamespace(PackData=SimpleNamespace(**packs)),
        "TensileInstructions": SimpleNamespace(Module=Module, TensileInstructions=lambda: state, TextBlock=str),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"Tensile.{name}", module)
    exec((HOOKS / "tensilelite.py").read_text(), {})

    assert activation().getAllGprUsage("S", "gelu")["gelu"]["sgpr"] == 0
    texts = activation().assignGpr(activation().getModule("S", "gelu", 4, 4), 10, None)
    texts += packs["PackData_F16"]()(1, 0, 4)
    x = samples(np.float32, LANES, 1)
    got = Caller("\n".join(texts), GFX942).run({4: x}).read(0, np.float16, 1)
    np.testing.assert_allclose(got, gelu(x[Caller.on]), rtol=1e-3, atol=1e-6)
