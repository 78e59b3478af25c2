"""What the hosts' activations mean, written apart from the package, and ways to run a caller."""

import numpy as np
from corpus import loader
from references import gelu
from scipy.special import expit

import wavesmith as ws
from bench import errata
from bench.hip_source import compile_hip
from wavesmith.fragment import FloatMode, Register
from wavesmith.judge.checker import check_listing
from wavesmith.judge.emulator.launch import launch
from wavesmith.judge.emulator.machine import Machine
from wavesmith.judge.emulator.program import Program
from wavesmith.judge.listing import assemble

LANES = 256
NEWER_THAN_CLANG = ("vopd-parity", "packed-select", "kernel-opening")


def dgelu(x):
    return (gelu(x + 1e-5) - gelu(x - 1e-5)) / 2e-5


# By TensileLite's current number
TENSILE = {
    0: ("none", lambda x, a, b: x),
    1: ("abs", lambda x, a, b: abs(x)),
    2: ("clippedrelu", lambda x, a, b: np.minimum(np.where(x > a, x, 0), b)),
    3: ("gelu", lambda x, a, b: gelu(x)),
    4: ("leakyrelu", lambda x, a, b: np.where(x > 0, x, a * x)),
    5: ("relu", lambda x, a, b: np.maximum(x, 0)),
    6: ("sigmoid", lambda x, a, b: expit(x)),
    7: ("tanh", lambda x, a, b: b * np.tanh(a * x)),
    8: ("dgelu", lambda x, a, b: dgelu(x)),
    9: ("drelu", lambda x, a, b: 1.0 * (x > 0)),
    10: ("geluscaling", lambda x, a, b: a * gelu(x)),
    11: ("silu", lambda x, a, b: x * expit(x)),
    12: ("swish", lambda x, a, b: x * expit(a * x)),
    13: ("clamp", lambda x, a, b: np.maximum(a, np.minimum(x, b))),
}
FORWARD = [number for number in TENSILE if number not in (8, 9)]
PIECEWISE = [0, 1, 2, 4, 5, 13]


def samples(dtype, *shape):
    """Different in every lane and half, with the inputs at which the hosts' own formulas overflow."""
    values = np.random.default_rng(1).normal(0, 3, shape)
    values.flat[3:36:4] = [10.5, 50, -50, 89, -89, 12, 0, 12.96, -17]
    return (values * 40 if np.issubdtype(dtype, np.integer) else values).astype(dtype)


def assert_close(got, want, roundoffs=6, scale=1, message=""):
    unit = (
        0 if np.issubdtype(got.dtype, np.integer) else 2.0**-8 if "bf" in got.dtype.name else np.finfo(got.dtype).epsneg
    )
    error = abs(got.astype(float) - want) / np.maximum(abs(want), scale)
    assert error.max() <= roundoffs * float(unit), (
        f"{message}: {got.flat[error.argmax()]}, not {want.flat[error.argmax()]}"
    )


def words(values):
    """Registers, first index, from values by lane and element. Elements lie as in memory."""
    raw = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    return np.pad(raw, ((0, 0), (0, -raw.shape[1] % 4)), constant_values=0x7B).view(np.uint32).T


class Caller:
    """Assembly that has passed the checker, and runs with a fifth of its lanes off."""

    on = np.arange(LANES) % 5 != 2

    def __init__(self, text, target, mode=None):
        self.target, self.mode = target, mode or FloatMode()
        self.listing = assemble(text, target)
        findings = check_listing(self.listing, strict=True)
        assert findings == [], "\n".join(map(str, findings))
        self.program = Program(self.listing)

    def run(self, vgprs, sgprs=None):
        """Each maps a first register to its values."""
        self.machine = Machine(self.target, LANES // self.target.wave, mode=self.mode)
        for first, values in vgprs.items():
            for at, word in enumerate(words(values)):
                self.machine.write(Register("v", first + at), word)
        for first, value in (sgprs or {}).items():
            for at, word in enumerate(words(np.reshape(value, (1, -1)))):
                self.machine.write(Register("s", first + at), word.reshape(()))
        self.machine.set_exec(self.on)
        self.before = dict(self.machine.v), dict(self.machine.s)
        self.program.run(self.machine)
        return self

    def read(self, first, dtype, count):
        """The lanes that are on."""
        size = count * np.dtype(dtype).itemsize
        registers = [self.machine.read(Register("v", first + at)) for at in range(-(-size // 4))]
        return np.stack(registers, 1).view(np.uint8)[self.on, :size].copy().view(dtype)

    def written(self, file):
        before, now = self.before["vs".index(file)], getattr(self.machine, file)
        numbered = (register.number for register in self.machine.written() if register.file == file)
        return {
            number
            for number in numbered
            if before.get(number) is not now[number] and number < self.target.file_size(file)
        }


class HipCaller:
    """Device code, compiled by clang, that has passed the checker."""

    def __init__(self, source, target, *flags):
        flags = ["-I", str(loader.FOLDER), "-Wall", "-Werror", "-Wno-unused-function", *flags]
        self.text = compile_hip(f'#include "common.h"\n{source}', target, flags)
        # Clang's own code breaks the strict form of the rule on replay, and holds errata that it does not know.
        found = ws.check(self.text, target.name, wave=target.wave, strict=True, ignore=["replay"])
        ours = errata.inline_assembly(self.text)
        self.findings = [one for one in found if one.line in ours or one.kind not in NEWER_THAN_CLANG]
        self.listing = assemble(self.text, target)

    def run(self, kernel, *arguments):
        assert self.findings == [], "\n".join(map(str, self.findings))
        assert launch(self.listing, dict(enumerate(arguments)), 1, LANES, kernel=kernel) == []
