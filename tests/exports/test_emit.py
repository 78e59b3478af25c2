"""Any expression as a macro or a HIP function. The witness is the plain fragment, which `verify` covers."""

import re

import ml_dtypes
import numpy as np
import pytest
from chips import CHIPS, chip_id
from exports.hosts import LANES, Caller, HipCaller, assert_close, samples
from references import gelu

import wavesmith as ws
from wavesmith.formats import own_fp8
from wavesmith.judge.listing import assemble
from wavesmith.targets import GFX90A, GFX942, GFX950, GFX1100, GFX1200, GFX1250, find_target

EXPRESSION = "gelu(x * scale + bias)"


def inputs(width):
    x = samples(np.float32, LANES, width)
    return x, np.roll(x, 7) / 8


@pytest.mark.parametrize("target", [find_target("gfx803"), GFX942, *CHIPS[-5:]], ids=chip_id)
def test_hip_functions(target):
    source = ws.export.emit("hip", EXPRESSION, [target.name], scalars="scale", width=4)
    source += ws.export.emit("hip", "x * y if x > y else -x, abs(y)", target.name, "wide", compute="f64", width=1)
    source += ws.export.emit(
        "hip", "relu(int) * v", target.name, "bytes", scalars="v", formats={"int": "f16"}, out="fp8", width=3
    )
    source += """
KERNEL many(float *out, const float *x, const float *bias, float scale) {
  for (int at = item() * 8; at < item() * 8 + 8; at += 4) epilogue(x + at, bias + at, scale, out + at);
}
KERNEL one(float *out, const float *x, const float *bias) {
  out[item()] = epilogue(x[item()], bias[item()], lane() & 1);
}
KERNEL doubles(double *x, double *y) { wide(x[item()], y[item()], x[item()], y[item()]); }
KERNEL narrow(unsigned char *out, const half *x, float v) {
  if (item() % 3) bytes(x + item() * 3, v, out + item() * 3);
}"""
    caller, (x, bias) = HipCaller(source, target), inputs(8)
    got = np.zeros_like(x)
    caller.run("many", got, x, bias, 0.5)
    assert_close(got, gelu(x * 0.5 + bias.astype(float)), 8)
    caller.run("one", got, x, bias)
    assert_close(
        got.ravel()[:LANES], gelu(x.ravel()[:LANES] * (np.arange(LANES) & 1) + bias.ravel()[:LANES].astype(float)), 8
    )

    a, b = np.random.default_rng(0).normal(size=(2, LANES))
    want = np.where(a > b, a * b, -a), abs(b)
    caller.run("doubles", a, b)
    assert (a == want[0]).all() and (b == want[1]).all()

    halves, fmt = samples(np.float16, LANES, 3), own_fp8(target)[0]
    codes = np.zeros((LANES, 3), np.uint8)
    caller.run("narrow", codes, halves, 8.0)
    want = np.clip(halves.astype(float) * 8, 0, fmt.max).astype(fmt.dtype).view(np.uint8)
    assert (codes == want * (np.arange(LANES) % 3 != 0)[:, None]).all()


def test_a_hip_function_with_temporaries_in_f64():
    source = ws.export.emit("hip", "x / y", "gfx942", precision="accurate", width=2)
    assert "v_rcp_f64" in source
    x, y = np.random.default_rng(0).normal(size=(2, LANES, 2)).astype(np.float32)
    want, kernel = (
        x / y,
        "KERNEL k(float *x, const float *y) { int at = item() * 2; epilogue(x + at, y + at, x + at); }",
    )
    HipCaller(source + kernel, GFX942).run("k", x, y)
    assert (x == want).all()


MATRIX_CALLER = """
KERNEL fused(vec<float, SIZE> *d, const vec<half, DEPTH> *a, const vec<half, DEPTH> *b, int raw) {
  vec<float, SIZE> first = MATRIX(a[item()], b[item()], (vec<float, SIZE>{}));
  vec<float, SIZE> sum = MATRIX(b[item()], a[item()], first);
  if (raw) { d[item()] = sum; return; }
  float x[SIZE];
  for (int i = 0; i < SIZE; i++) x[i] = sum[i];
  for (int i = 0; i < SIZE; i += WIDTH) CALL;
  for (int i = 0; i < SIZE; i++) sum[i] = x[i];
  d[item()] = MATRIX(a[item()] * 0, b[item()], sum);
}"""
MFMA = (16, 4, "__builtin_amdgcn_mfma_f32_32x32x8f16(a, b, c, 0, 0, 0)")
MATRICES = {
    GFX90A: MFMA,
    GFX942: MFMA,
    GFX950: MFMA,
    GFX1200: (8, 8, "__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)"),
    GFX1250: (8, 16, "__builtin_amdgcn_wmma_f32_16x16x32_f16(false, a, false, b, 0, c, false, false)"),
}


def matrix_caller(target, width, header):
    size, depth, instruction = MATRICES[target]
    call = "x[i] = epilogue(x[i])" if width == 1 else "epilogue(x + i, x + i)"
    macros = {"SIZE": size, "DEPTH": depth, "WIDTH": width, "CALL": call, "MATRIX(a, b, c)": instruction}
    return HipCaller(
        header + "".join(f"#define {name} {text}\n" for name, text in macros.items()) + MATRIX_CALLER, target
    )


@pytest.mark.parametrize(("target", "width"), [*((target, 1) for target in MATRICES), (GFX942, 16), (GFX1250, 8)])
def test_hip_between_matrix_instructions(target, width):
    caller = matrix_caller(target, width, ws.export.emit("hip", "gelu(x)", target.name, width=width))
    size, depth, _ = MATRICES[target]
    a, b = np.random.default_rng(0).normal(size=(2, LANES, depth)).astype(np.float16)
    sums, got = np.zeros((2, LANES, size), np.float32)
    caller.run("fused", sums, a, b, 1)
    caller.run("fused", got, a, b, 0)
    assert_close(got, gelu(sums.astype(float)), 8)


@pytest.mark.parametrize(
    ("width", "guard"), [(1, r" \^ wavesmith_zero\(\)"), (16, r'"s_nop 15\\n"'), (1, r'"s_nop 1\\n"')]
)
def test_each_guard_around_a_block_is_needed(width, guard):
    header, removed = re.subn(guard, "", ws.export.emit("hip", "gelu(x)", "gfx942", width=width))
    assert removed and matrix_caller(GFX942, width, header).findings


def test_one_hip_header_serves_several_chips_and_no_other():
    header = ws.export.emit("hip", "relu(x)", ["gfx1100", "MI300X", "gfx1101"], precision="fast", width=1)
    assert "defined(__gfx1100__) || defined(__gfx1101__)" in header
    for target in (GFX942, GFX1100):
        HipCaller(header + header + "KERNEL k(float *x) { *x = epilogue(*x); }", target, "-O0")
    with pytest.raises(ws.Error, match="no code for this chip"):
        HipCaller(header, GFX950)


@pytest.mark.parametrize("target", [GFX942, GFX1200], ids=str)
def test_hip_stochastic_rounding(target):
    options = {"out": "bf16", "rounding": "stochastic", "width": 4}
    source = ws.export.emit("hip", "x", target.name, **options)
    kernel = """KERNEL k(__bf16 *out, const float *x, unsigned seed) {
      epilogue(x + item() * 4, seed, item() * 4, out + item() * 4);
    }"""
    x, got = samples(np.float32, LANES * 4), np.zeros(LANES * 4, np.uint16)
    HipCaller(source + kernel, target).run("k", got, x, 7)
    assert (got == ws.compile("x", target.name, **options).run(x, seed=7).view(np.uint16)).all()


@pytest.mark.parametrize("target", [find_target("gfx803"), GFX942, GFX1100, find_target("gfx1200", 64)], ids=chip_id)
def test_a_macro_on_any_registers(target):
    text = ws.export.emit(
        "macro", EXPRESSION, target.name, "act", scalars="scale", width=4, out="bf16", wave=target.wave
    )
    places = [(10, 14, 10), (21, 25, 21), (30, 34, 38), (41, 46, 51)]
    calls = [f"act {x}, {bias}, 3, {out}, {100 + x % 2}, {10 + x % 2}" for x, bias, out in places]
    calls += ["act 60, 64, 3, 60, 100, 10", "act x=70, bias=74, scale=3, out=70, vtmp=100, stmp=10, setup=0"]
    places += [(60, 64, 60), (70, 74, 70)]
    x, bias = inputs(4)
    vgprs = {first: values for place in places for first, values in zip(place, (x, bias), strict=False)}
    for mode in ("", ".altmacro\n"):
        caller = Caller(text + mode + "\n".join(calls), target).run(vgprs, {3: np.float32(0.5)})
        for _, _, out in places:
            assert_close(caller.read(out, ml_dtypes.bfloat16, 4), gelu(x * 0.5 + bias.astype(float))[caller.on], 1.01)
    sizes = {file: int(re.search(rf"act_{file.upper()}GPRS = (\d+)", text)[1]) for file in "vs"}
    assert max(caller.written("v")) <= 100 + sizes["v"] and max(caller.written("s"), default=0) <= 10 + sizes["s"]


def test_a_macro_that_needs_an_f64_only_inside():
    x = samples(np.int32, LANES, 1) * 99991
    text = ws.export.emit("macro", "x", "gfx90a", compute="i32", out="bf16", width=1) + "epilogue 0, 0, 2, 0"
    got = Caller(text, GFX90A).run({0: x}).read(0, ml_dtypes.bfloat16, 1)
    assert_close(got, x[Caller.on].astype(float), 1)


def test_a_macro_whose_names_are_the_assemblers():
    text = ws.export.emit("macro", "v + s * vcc + vtmp, v", "gfx942", compute="f64", width=1, scalars="s", keep="v")
    x = np.random.default_rng(0).integers(-99, 99, (LANES, 3)).astype(float)
    caller = Caller(f"{text}.altmacro\nepilogue 0, 2, 4, 6, 10, 12, 20, 20\n", GFX942).run({0: x}, {6: 2.0})
    assert (caller.read(10, float, 2) == np.stack([x @ [1, 2, 1], x[:, 0]], 1)[caller.on]).all()
    with pytest.raises(ws.Error, match="even numbers"):
        assemble(f"{text}epilogue 0, 2, 4, 6, 11, 14, 20, 20\n", GFX942)


@pytest.mark.parametrize(
    ("call", "target", "message"),
    [
        ("epilogue 0, 2, 20, 0", GFX942, "x and out overlap"),
        ("epilogue 0, 0, 3, 0", GFX942, "x and vtmp overlap"),
        ("epilogue 0, 0, 20, 0\nepilogue 4, 4, 20, 8, setup=0", GFX942, "other constants"),
        ("", GFX950, "no code for this chip"),
    ],
)
def test_the_assembler_refuses(call, target, message):
    with pytest.raises(ws.Error, match=message):
        assemble(ws.export.emit("macro", "gelu(x)", "gfx942", width=4) + call, target)


@pytest.mark.parametrize("kind", ["macro", "hip"])
def test_text_stays_text(kind):
    for name in ("a b", "9x", 'x"\n.error', "", "é", None, "float" if kind == "hip" else "v_mov_b32"):
        with pytest.raises(ws.Error, match="name"):
            ws.export.emit(kind, "x", "gfx942", name)
    text = ws.export.emit(kind, "relu(é)  # */ \\\n# .error\n", "gfx942", width=1)
    if kind == "hip":
        HipCaller(text + "KERNEL k(float *x) { *x = epilogue(*x); }", GFX942)
    else:
        assemble(text + "epilogue 0, 0", GFX942)
    assert ".error\n" not in text and "*/" not in text


def test_command(cli):
    outcome = cli(
        "compile", "silu(x)", "--emit", "hip", "--name", "f", "-t", "gfx90a", "-t", "gfx942", "--precision", "fast"
    )
    assert outcome.out == ws.export.emit("hip", "silu(x)", "gfx942,gfx90a", "f", precision="fast")


def test_a_tolerance_is_fitted():
    assert "v_exp" not in ws.export.emit("macro", "gelu(x)", "gfx906", precision=1e-2)
