"""Run LLVM: the user's own when WAVESMITH_LLVM names its folder, else the one in the ziglang wheel."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from wavesmith.errors import Error
from wavesmith.targets import Feature, Target

TRIPLE = "amdgcn-amd-amdhsa"


def tool(name: str) -> list[str]:
    """The command that starts `clang` or `ld.lld`."""
    if folder := os.environ.get("WAVESMITH_LLVM"):
        found = shutil.which(name, path=os.pathsep.join([folder, str(Path(folder, "bin"))]))
        if found is None:
            raise Error(f"WAVESMITH_LLVM={folder} holds no {name}; name LLVM's bin folder, or unset the variable")
        return [found]
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise Error("AMD code needs LLVM: `pip install ziglang`, or set WAVESMITH_LLVM to LLVM's bin folder")
    return [str(Path(spec.origin).with_name("zig")), name]


def run(name: str, arguments: Sequence[str], source: str = "", seconds: float = 120) -> bytes:
    """What the tool prints, given `source` on its standard input."""
    try:
        done = subprocess.run([*tool(name), *arguments], input=source.encode(), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Error(f"{name} did not finish within {seconds:g} s") from None
    if done.returncode != 0:
        raise Error(f"LLVM refused the code:\n{done.stderr.decode(errors='replace')[:2000]}")
    return done.stdout


def _assembler_flags(target: Target) -> list[str]:
    wave = ["-target-feature", f"+wavefrontsize{target.wave}"] if target.has(Feature.WAVE32) else []
    return ["-cc1as", "-triple", TRIPLE, "-target-cpu", target.name, *wave]


def print_listing(source: str, target: Target) -> str:
    """LLVM's own listing: macros expanded, symbols resolved, and each instruction's line and encoding shown."""
    flags = ["-filetype", "asm", "-show-encoding", "-debug-info-kind=limited", "-dwarf-version=5", "-o", "-"]
    return run("clang", [*_assembler_flags(target), *flags], source).decode(errors="replace")


def compile_hip(source: str, target: Target, flags: Sequence[str] = ()) -> str:
    """The assembly that clang -O3 makes of HIP device code. ROCm's headers and libraries are not used."""
    wave = ["-mwavefrontsize64"] if target.has(Feature.WAVE32) and target.wave == 64 else []
    device_only = ["-x", "hip", "-nogpulib", "-nogpuinc", "--offload-device-only", f"--offload-arch={target.name}"]
    return run("clang", [*device_only, *wave, "-O3", "-S", *flags, "-o", "-", "-"], source).decode()
