import ml_dtypes
import numpy as np
import pytest

import wavesmith as ws
from wavesmith.formats import FORMATS, find_format
from wavesmith.targets import SIBLINGS, find_target


@pytest.mark.parametrize(
    "name",
    ["GFX942", " gfx942\n", "gfx942:sramecc+:xnack-", "MI300X", "AMD Instinct MI300X", "amdgcn-amd-amdhsa--gfx942"],
)
def test_spellings_of_one_target(name):
    assert find_target(name).name == "gfx942"


@pytest.mark.parametrize(
    ("name", "message"),
    [("gfx924", "Did you mean 'gfx9"), ("MI305X", "Did you mean 'MI3"), ("gfx942:xnak+", "xnack"), (942, "a name")],
)
def test_unknown_targets(name, message):
    with pytest.raises(ws.Error, match=message):
        find_target(name)


@pytest.mark.parametrize(
    ("want", "names"),
    [
        ("f16", ["half", "FP16", "float16", np.float16, np.dtype("float16"), "torch.float16"]),
        ("bf16", ["BF16", "bfloat16", ml_dtypes.bfloat16]),
        ("e4m3fn", ["fp8", "E4M3", "float8_e4m3fn", "fp8-e4m3", ml_dtypes.float8_e4m3fn]),
        ("e5m2", ["bf8", "float8_e5m2"]),
        ("i8", ["int8", np.int8]),
    ],
)
def test_spellings_of_one_format(want, names):
    assert {find_format(name, find_target("gfx950")).name for name in names} == {want}


def test_fp8_is_the_targets_own_and_the_output_says_which():
    assert "e4m3fnuz" in ws.compile("x", "gfx942", out="fp8").asm
    assert ws.compile("x", "gfx950", out="bf8").run(x=1).dtype == ml_dtypes.float8_e5m2
    with pytest.raises(ws.Error, match="ambiguous"):
        ws.compile("x", "gfx942", out="e4m3")


@pytest.mark.parametrize("fmt", [fmt for fmt in FORMATS.values() if fmt.is_float], ids=str)
def test_format_rows_agree_with_ml_dtypes(fmt):
    info = ml_dtypes.finfo(fmt.dtype)
    assert (fmt.bits, fmt.mantissa_bits, fmt.smallest_normal) == (info.bits, info.nmant, float(info.smallest_normal))


@pytest.mark.parametrize("name", [name for main, names in SIBLINGS.items() if main.is_amd for name in names])
def test_llvm_takes_each_siblings_code(name):
    compiled = ws.compile("silu(x) * y", name, formats={"y": "f16"}, out="fp8")
    assert compiled.run(x=[0, 100], y=2).tolist() == [0, 192]
    assert ws.check(compiled.asm, target=name) == []
