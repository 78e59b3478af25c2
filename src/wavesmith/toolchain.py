"""Run LLVM: the user's own when WAVESMITH_LLVM names its folder, else the one in the ziglang wheel.

Every run is bounded in time, and on Linux in memory and output too, so no input can exhaust the machine.
"""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wavesmith.errors import Error
from wavesmith.files import explained
from wavesmith.source import TRIPLE, Source, prepare
from wavesmith.targets import Feature, Target

ASSEMBLER_SECONDS = 20  # of CPU time
ASSEMBLER_MEMORY = 1 << 30
ASSEMBLER_OUTPUT = 96 << 20
_DIAGNOSTIC_BYTES = 1 << 14
_OBJDUMP = re.compile(r"llvm-objdump(-\d+)?(\.exe)?")
_GET_OBJDUMP = (
    "get one with ROCm, `apt install llvm-22` or `conda install -c conda-forge llvm-tools`, "
    "and put it on PATH or name its folder in WAVESMITH_LLVM; or give the .s file"
)


def tool(name: str) -> list[str]:
    """The command that starts `clang`, `ld.lld` or `llvm-objdump`."""
    if name == "llvm-objdump":  # the wheel has none
        if found := _disassemblers():
            return [found[0]]
        raise Error(f"a code object needs llvm-objdump; {_GET_OBJDUMP}")
    if folder := os.environ.get("WAVESMITH_LLVM"):
        if program := shutil.which(name, path=os.pathsep.join([folder, str(Path(folder, "bin"))])):
            return [program]
        raise Error(f"WAVESMITH_LLVM={folder} holds no {name}; name LLVM's bin folder, or unset the variable")
    return [_zig(), name]


@cache
def _zig() -> str:
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise Error("AMD code needs LLVM: `pip install ziglang`, or set WAVESMITH_LLVM to LLVM's bin folder")
    return str(Path(spec.origin).with_name("zig"))


def _disassemblers() -> list[str]:
    """The one in WAVESMITH_LLVM, then every other from the newest down."""
    return _search(*(os.environ.get(name, "") for name in ("WAVESMITH_LLVM", "ROCM_PATH", "PATH")))


@cache
def _search(own: str, rocm: str, path: str) -> list[str]:
    folders = [*filter(None, path.split(os.pathsep)), str(Path(rocm or "/opt/rocm", "llvm", "bin"))]
    named = (each for folder in folders for each in sorted(Path(folder).glob("llvm-objdump*")))
    programs = {each.resolve(): str(each) for each in named if _OBJDUMP.fullmatch(each.name) and shutil.which(each)}
    chosen = own and shutil.which("llvm-objdump", path=os.pathsep.join([own, str(Path(own, "bin"))]))
    others = sorted(programs.values(), key=_release, reverse=True)
    return [chosen, *others] if chosen else others


def _release(program: str) -> int:
    with suppress(OSError, subprocess.TimeoutExpired):
        printed = subprocess.run([program, "--version"], capture_output=True, timeout=30).stdout
        if found := re.search(rb"LLVM version (\d+)", printed):
            return int(found[1])
    return 0


def disassemble(content: bytes, what: str, target: Target) -> str:
    """`llvm-objdump -d` of a code object, by the first one that knows the chip."""
    programs = _disassemblers() or tool("llvm-objdump")  # which says how to get one
    flags = [f"--mcpu={target}", *([f"--mattr=+wavefrontsize{target.wave}"] if target.has(Feature.WAVE32) else [])]
    with scratch_folder() as folder:
        Path(folder, "code.hsaco").write_bytes(content)
        for program in programs:
            with suppress(OSError, subprocess.TimeoutExpired):
                command = [program, "-d", *flags, str(Path(folder, "code.hsaco"))]
                done = subprocess.run(command, capture_output=True, timeout=120)
                if done.returncode == 0 and b"not a recognized processor" not in done.stderr:
                    return done.stdout.decode(errors="replace")
    tried = ", ".join(programs)
    raise Error(f"{tried} cannot disassemble {what} for {target}; if it is older than the chip, {_GET_OBJDUMP}")


@contextmanager
def scratch_folder() -> Iterator[str]:
    with explained("use the temporary folder (TMPDIR names another)"), TemporaryDirectory() as folder:
        yield folder


def _check_room(diagnostics: str) -> None:
    """Within `scratch_folder`: a tool that could not write is no fault of the code's."""
    for number in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(number) in diagnostics:
            raise OSError(number, os.strerror(number))


def run(name: str, arguments: Sequence[str], source: str = "", seconds: float = 120) -> bytes:
    """What the tool prints, given `source` on its standard input."""
    try:
        done = subprocess.run([*tool(name), *arguments], input=source.encode(), capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Error(f"{name} did not finish within {seconds:g} s") from None
    except OSError as problem:
        raise Error(f"cannot start {name}: {problem.strerror}") from None
    if done.returncode != 0:
        diagnostics = done.stderr.decode(errors="replace")
        _check_room(diagnostics)
        raise Error(f"LLVM refused the code:\n{diagnostics[:2000]}")
    return done.stdout


def print_listing(source: str, target: Target, **assembler: Any) -> str:
    """LLVM's own listing: macros expanded, symbols resolved, and each instruction's line and encoding shown.

    Wherever `assembler` appears, it holds the keywords of `source.prepare`.
    """
    prepared = prepare(source, mark_lines=True, **assembler)
    printed = _assemble(prepared, target, ["-filetype", "asm", "-show-encoding"])
    return prepared.heading(target) + printed.decode(errors="replace")


def link(source: str, target: Target, **assembler: Any) -> bytes:
    """The code object (`.hsaco`) that HIP loads."""
    prepared = prepare(source, mark_lines=False, **assembler)
    with scratch_folder() as folder:
        relocatable, linked = Path(folder, "code.o"), Path(folder, "code.hsaco")
        relocatable.write_bytes(_assemble(prepared, target, ["-filetype", "obj"]))
        run("ld.lld", ["-shared", "--no-undefined", "--threads=1", str(relocatable), "-o", str(linked)])
        return linked.read_bytes()


def _assemble(source: Source, target: Target, flags: list[str]) -> bytes:
    if not target.is_amd:
        raise Error(f"{target} has no AMD assembly; name an AMD chip such as gfx942")
    features = [f"+wavefrontsize{target.wave}"] if target.has(Feature.WAVE32) else []
    features += [setting[-1] + setting[:-1] for setting in source.settings]
    if target.has(Feature.WMMA) and source.names_halves:
        features.append("+real-true16")
    command = [*tool("clang"), "-cc1as", "-triple", TRIPLE, "-target-cpu", target.name, "-massembler-no-warn"]
    command += [word for feature in features for word in ("-target-feature", feature)]
    with scratch_folder() as folder:
        output = Path(folder, "output")
        status, diagnostics = _run_bounded([*command, *source.flags, *flags, "-o", str(output)], source.text)
        if status == 0:
            return output.read_bytes()
        _check_room(diagnostics)
        if sys.platform == "linux" and status == -signal.SIGXFSZ and _largest_file() < ASSEMBLER_OUTPUT:
            raise OSError(errno.EFBIG, "a file there passed the limit that ulimit -f sets")
    if cause := source.explain(diagnostics, target):
        raise Error(cause)
    raise Error(
        f"the assembler crashed, or passed its limits of {ASSEMBLER_SECONDS} s, {ASSEMBLER_MEMORY >> 20} MiB of memory "
        f"and {ASSEMBLER_OUTPUT >> 20} MiB of output; look for a huge .rept or .fill, or a macro that expands itself"
    )


def _run_bounded(command: list[str], text: str) -> tuple[int, str]:
    """The exit status and the first diagnostics. A flood of them ends the run."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe)
    except OSError as problem:
        raise Error(f"cannot start {command[0]}: {problem.strerror}") from None
    assert process.stdin and process.stderr
    deadline = threading.Timer(6 * ASSEMBLER_SECONDS, process.kill)
    deadline.start()
    try:
        with suppress(OSError), process.stdin:  # it may have refused its flags and gone
            _limit(process.pid)  # in time: the assembler waits for its input
            process.stdin.write(text.encode(errors="replace"))
        with process.stderr:
            diagnostics = process.stderr.read(_DIAGNOSTIC_BYTES)
        if len(diagnostics) == _DIAGNOSTIC_BYTES:
            process.kill()
        return process.wait(), diagnostics.decode(errors="replace")
    finally:
        deadline.cancel()
        process.kill()
        process.wait()


def _largest_file() -> float:
    import resource

    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    return float("inf") if most == resource.RLIM_INFINITY else most


def _limit(pid: int) -> None:
    if sys.platform != "linux":
        return
    import resource

    limits = {
        resource.RLIMIT_CPU: ASSEMBLER_SECONDS,
        resource.RLIMIT_AS: ASSEMBLER_MEMORY,
        resource.RLIMIT_FSIZE: ASSEMBLER_OUTPUT,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(OSError):  # the user's own limit is lower
            resource.prlimit(pid, kind, (limit, limit))
