"""The kernel's text, what NVIDIA's assembler makes of it, and running it with no GPU."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from ptx.kernels import kernel

import wavesmith as ws
from wavesmith.gpu import cuda
from wavesmith.language.functions import FUNCTIONS, public_functions
from wavesmith.targets import PTX_TARGETS


def test_the_text_opens_with_its_contract():
    text = kernel("relu(größe * scale + bias)", out="fp8", scalars="scale", formats={"größe": "bf16"}).text
    contract = text[: text.index(".version")]
    assert text.isascii()
    for fact in ("sm_90", "pointer to bf16", "input bias", "pointer to e4m3fn", "scalar scale: f32", "launch:"):
        assert fact in contract


def test_accesses_are_wide_and_f16_is_paired():
    text = kernel("relu(x * y)", compute="f16").text
    assert "ld.global.v4.b32" in text and "st.global.v4.b32" in text
    assert "mul.rn.f16x2" in text and "mul.rn.f16 " not in text


def test_scalar_arithmetic_is_done_once():
    setup, body = kernel("x * (a + b)", scalars="a b").text.split("@ragged")
    assert "add.rn.f32" in setup and "add.rn.f32" not in body


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas, from the CUDA toolkit")
@pytest.mark.parametrize("target", PTX_TARGETS, ids=str)
def test_ptxas_accepts_every_kind_of_kernel(target, tmp_path):
    narrow = {"a": "e4m3fn", "b": "e5m2fnuz", "c": "i8", "d": "bf16", "e": "f16", "s": "e5m2", "t": "f16", "u": "u8"}
    outs = ["f64", "f32", "f16", "bf16", "i32", "i8", "u8", "e4m3fn", "e5m2", "e4m3fnuz"]
    mixed = "y = clamp(a + b * c, d, e) * s * t + u; " + ", ".join("y" * len(outs))
    kernels = [
        kernel(mixed, target, compute=c, scalars="s t u", formats=narrow, out=outs) for c in ("f32", "f16", "f64")
    ]
    kernels.append(kernel("abs(x) * y, x", target, compute="i32", formats={"x": "i8", "y": "u8"}, out="i8,bf16"))
    kernels.append(kernel("x, x", target, out="fp8,bf16", rounding="stochastic"))
    calls = [f"{name}({', '.join('xyz'[: len(FUNCTIONS[name].parameters)])})" for name in public_functions()]
    kernels.append(kernel(" + ".join(calls), target, scalars="y z"))
    for each in kernels:
        (tmp_path / "k.ptx").write_text(each.text)
        command = ["ptxas", "-O0", "-Werror", f"-arch={target}", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_without_cupy_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    cuda._cupy.cache_clear()
    with pytest.raises(ws.Error, match=r"NVIDIA GPU.*wavesmith\[cuda\]"):
        cuda.run(kernel("x"), {"x": np.zeros(4, np.float32)})
