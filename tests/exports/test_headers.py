"""TensileLite's headers, in kernels written as its conversion kernels are."""

import re
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from chips import CHIPS, chip_id
from exports.hosts import FORWARD, LANES, PIECEWISE, TENSILE, HipCaller, assert_close, samples

import wavesmith as ws
from wavesmith import toolchain
from wavesmith.targets import GFX90A, GFX942, GFX950, GFX1100

TYPES = {
    "S": ("float", np.float32, FORWARD),
    "H": ("tensile_half", np.float16, FORWARD),
    "D": ("double", np.float64, PIECEWISE),
    "I": ("int32_t", np.int32, PIECEWISE),
    "B": ("tensile_bfloat16", ml_dtypes.bfloat16, [0, 1]),
    "I8": ("int8_t", np.int8, [0]),
}
HOST_TYPES = """
#define __device__ __attribute__((device))
typedef unsigned uint32_t; typedef int int32_t; typedef signed char int8_t; typedef _Float16 tensile_half;
struct tensile_bfloat16 { __device__ tensile_bfloat16() : data(0) {} unsigned short data; };
"""


@cache
def joined(target="all", **options):
    return "".join(ws.export.tensilelite(target, **options).values())


def conversion_kernel(char, function="activation", gradient=""):
    kind = TYPES[char][0]
    return f"""
KERNEL {function}_{gradient}{char}({kind} *d, const {kind} *w, const {kind} *args,
    Tensile::{gradient}ActivationType_{char} type) {{
  if (item() % 5 != 2) d[item()] = {function}(w[item()], type, args[0], args[1]);
}}"""


def check_activations(caller, kernel, dtype, numbers):
    x, on = samples(dtype, LANES), np.arange(LANES) % 5 != 2
    parameters = np.array([3, 100] if np.issubdtype(dtype, np.integer) else [0.75, 1.5], dtype)
    for number in (*numbers, 77):
        got = np.ones_like(x)
        caller.run(kernel, got, x, parameters, number)
        name, reference = TENSILE.get(number, TENSILE[0])
        assert_close(got, np.where(on, reference(x.astype(float), *parameters.astype(float)), 1), 9, message=name)


@pytest.mark.parametrize("target", CHIPS, ids=chip_id)
def test_every_type_and_activation_in_one_program(target):
    headers = [joined(target.name, compute=char) for char in TYPES]
    headers += [joined(target.name, gradient=True, no_guard=no_guard) for no_guard in (False, True)]
    kernels = [conversion_kernel(char) for char in TYPES]
    kernels += [conversion_kernel("S", function, "Gradient") for function in ("activation", "activationNG")]
    caller = HipCaller(HOST_TYPES + "".join(headers + kernels), target)
    for char, (_, dtype, numbers) in TYPES.items():
        check_activations(caller, f"activation_{char}", dtype, numbers)
    for function in ("activation", "activationNG"):
        check_activations(caller, f"{function}_GradientS", np.float32, [8, 9])


@pytest.mark.parametrize("target", [GFX90A, GFX942, GFX950], ids=str)
def test_straight_from_an_mfma(target):
    kernel = """
KERNEL fused(vec<float, 16> *d, const vec<half, 4> *a, const vec<half, 4> *b, Tensile::ActivationType_S type, int raw) {
  auto sum = __builtin_amdgcn_mfma_f32_32x32x8f16(a[item()], b[item()], vec<float, 16>{}, 0, 0, 0);
  if (!raw) for (int i = 0; i < 16; i++) sum[i] = activation(sum[i]);
  d[item()] = sum;
}"""
    caller = HipCaller(HOST_TYPES + joined(target.name, activation="gelu") + kernel, target)
    a, b = np.random.default_rng(0).normal(size=(2, LANES, 4)).astype(np.float16)
    sums, got = np.zeros((2, LANES, 16), np.float32)
    caller.run("fused", sums, a, b, 0, 1)
    caller.run("fused", got, a, b, 0, 0)
    assert_close(got, TENSILE[3][1](sums.astype(float), 0, 0))


def enum_of(**options):
    (text,) = (text for name, text in ws.export.tensilelite("gfx90a", **options).items() if "Enum" in name)
    return {name: int(number) for name, number in re.findall(r"^  (\w+) = (\d+),", text, re.MULTILINE)}


def test_numberings():
    assert enum_of() == {TENSILE[number][0].capitalize(): number for number in FORWARD}
    assert list(enum_of(numbering="old").items())[-3:] == [("Tanh", 7), ("Geluscaling", 9), ("Silu", 10)]
    assert enum_of(activation="hipblaslt_all", numbering="old") == {"None": 0, "Gelu": 3, "Relu": 5}
    assert list(enum_of(activation="hipblaslt_all").values()) == [0, 3, 5, 6, 11, 13]
    assert enum_of(gradient=True) == {"Dgelu": 8, "Drelu": 9}
    assert enum_of(gradient=True, numbering="old") == {"Dgelu": 8}


@pytest.mark.parametrize(
    ("options", "name", "signature"),
    [
        ({"activation": "Gelu"}, "TensileActivation_S_Gelu.h", "float activation(float value)"),
        (
            {"activation": "leaky_relu", "compute": "d"},
            "TensileActivation_D_Leakyrelu.h",
            "(double value, double const alpha)",
        ),
        (
            {"activation": "dgelu", "no_guard": True},
            "TensileGradientActivationNG_S_Dgelu.h",
            "activationNG(float value)",
        ),
        (
            {"activation": "HIPBLASLT_ALL", "compute": "f16"},
            "TensileActivation_H_Hipblaslt_all.h",
            "ActivationType_H const",
        ),
    ],
)
def test_names(options, name, signature):
    assert signature in ws.export.tensilelite("gfx942", **options)[name]


def test_files_as_the_build_includes_them(cli, tmp_path):
    folder = tmp_path / "Kernels"
    command = ["export", "tensilelite", "--compute", "f32", "--activation", "all"]
    assert cli(*command, "--target", "gfx90a", "--target", "gfx942", "-o", folder).status == 0
    files = {path.name: path.read_text() for path in sorted(folder.iterdir())}
    assert list(files) == ["TensileActivationEnum_S.h", "TensileActivation_S_All.h"]
    assert cli(*command, "--target", "GFX942;gfx90a:xnack-").out == "\n".join(files.values())
    assert "#if defined(__gfx90a__) || defined(__gfx942__)\n" in files["TensileActivation_S_All.h"]

    source = HOST_TYPES + '#include "TensileActivation_S_All.h"\n' * 2
    check_activations(
        HipCaller(source + conversion_kernel("S"), GFX942, f"-I{folder}"), "activation_S", np.float32, [3]
    )
    host_pass = ["-x", "hip", "-nogpulib", "-nogpuinc", "--offload-host-only", "-Wall", "-Werror", f"-I{folder}"]
    toolchain.run("clang", [*host_pass, "-fsyntax-only", "-"], source)
    with pytest.raises(ws.Error, match="no code for this chip, only for gfx90a, gfx942"):
        HipCaller(source, GFX1100, f"-I{folder}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--activation gleu", "Did you mean 'gelu'"),
        ("--activation gelu --compute i32", "no gelu in i32"),
        ("--activation swish --numbering old", "old numbering has no swish"),
        ("--activation relu --gradient", "relu is not a gradient"),
        ("--gradient --compute f16", "no gradient in f16"),
        ("--no-guard", "only for gradients"),
        ("--compute fp8", "computes no activation in 'fp8'"),
        ("--compute f16 --precision accurate", "needs f32"),
        ("--target gfx999", "unknown target"),
    ],
)
def test_refusals_write_nothing(cli, tmp_path, arguments, message):
    outcome = cli("export", "tensilelite", *arguments.split(), "-o", tmp_path / "new")
    assert (outcome.status, message in outcome.err, list(tmp_path.iterdir())) == (2, True, [])
