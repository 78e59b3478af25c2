"""`ws.gemm` and `ws.elementwise`, and the kernels that they return."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from wavesmith import toolchain
from wavesmith.api import devices
from wavesmith.api.fitting import fit_program
from wavesmith.api.screening import screened
from wavesmith.arrays import warn_of_idle_seed
from wavesmith.compiler.kernels import launching
from wavesmith.compiler.kernels.abi import Argument, Built, checked_name
from wavesmith.compiler.kernels.assembling import build_chain
from wavesmith.compiler.kernels.chain import Chain
from wavesmith.compiler.kernels.gemm import build_gemm, build_plan
from wavesmith.compiler.kernels.tiling import RUN
from wavesmith.compiler.kernels.tuning import Wishes, tune
from wavesmith.compiler.kernels.views import MOST_RANGES, split_unit
from wavesmith.errors import Error, checked_sizes, excerpt
from wavesmith.judge.listing import Listing, assemble
from wavesmith.language.operation import SEED, Operation
from wavesmith.language.program import Expression
from wavesmith.language.reading import read_operation
from wavesmith.targets import find_target

if TYPE_CHECKING:
    from wavesmith.judge.profiler.results import Profile
    from wavesmith.judge.verify.kernel_reference import KernelReport


@screened()
def gemm(
    expression: Expression,
    target: str,
    *,
    dtype: object = "f16",
    out: object = None,
    rows: str | Iterable[str] = (),
    cols: str | Iterable[str] = (),
    scalars: str | Iterable[str] = (),
    formats: Mapping[str, object] | None = None,
    compute: object = "f32",
    precision: str | float = "standard",
    rounding: str = "nearest",
    saturate: str = "both",
    gate_layout: str = "halves",
    scaled: str | Iterable[str] | None = None,
    transposed: str | Iterable[str] | None = None,
    grouped: bool = False,
    quantize: str | None = None,
    scale_rounding: str | None = None,
    scale_layout: str = "rows",
    limit: float | None = None,
    amax: bool = False,
    split_k: int | None = None,
    shape: str | Iterable[int] | None = None,
    tile: str | Iterable[int] | None = None,
    waves: int | None = None,
    wave: int | None = None,
    name: str = "wavesmith_gemm",
) -> "Kernel":
    """A whole AMD kernel that computes the expression of x = a @ w.T, or of its two parts gate and up.

    dtype: the format of a and w: f16, bf16, i8, an 8-bit float or, if scaled, fp4; or one each, as in "bf8,fp8".
    out: the output format, or one for each result. By default the compute format, or fp8 with `quantize`.
    rows, cols: the names that have one value for each row, or for each column. Other names are whole matrices.
    gate_layout: "halves" if the first half of w's rows is the gate, "interleaved" if the even rows are.
    scaled: a and w come as pairs of codes and scales along K, from the quantiser of this name: "mx", "group" or
        "block", or one for each, as in "group,block".
    transposed: "a", "w" or "a,w": the operands whose slow axis is K, so that a is [K, M], or w is [K, N].
    grouped: w is [E, N, K] and `cols` are [E, N]. `run` also takes `ends`: expert e has the rows before ends[e].
    quantize: scale the first result by "group" (128 columns, f32 scales) or "mx" (32 columns, E8M0 scales),
        "token" (a row), "block" (128 × 128) or "nvfp4" (16 columns, e4m3fn scales).
    scale_rounding, scale_layout, limit: "up" for powers of two that clip nothing; "columns"; the largest code.
    amax: also give the first result's absolute maximum, before its pack.
    split_k: K is shared among this many workgroups. A second launch adds their sums in order, and does the epilogue.
    shape: the M, N and K to choose the tile and the split for. The kernel is still right for any size.
    tile, waves: a workgroup's rows, columns and depth, as in (128, 128, 64), and the waves that share them.

    The other arguments are those of `compile`.
    """
    dtype = "f16" if dtype is None else dtype
    return _kernel(**locals(), multiplies=True)


@screened()
def elementwise(
    expression: Expression,
    target: str,
    *,
    out: object = None,
    rows: str | Iterable[str] = (),
    cols: str | Iterable[str] = (),
    scalars: str | Iterable[str] = (),
    formats: Mapping[str, object] | None = None,
    compute: object = "f32",
    precision: str | float = "standard",
    rounding: str = "nearest",
    saturate: str = "both",
    quantize: str | None = None,
    scale_rounding: str | None = None,
    scale_layout: str = "rows",
    limit: float | None = None,
    amax: bool = False,
    wave: int | None = None,
    name: str = "wavesmith_elementwise",
) -> "Kernel":
    """A whole AMD kernel that computes the expression of matrices in memory.

    The arguments are those of `gemm`.
    """
    return _kernel(**locals())


def _kernel(target: str, wave: int | None, name: str, **said: Any) -> "Kernel":
    chip = find_target(target, wave)
    if not chip.is_amd:
        raise Error(f"whole kernels are AMD assembly; for {chip} use wavesmith.torch, or name a chip such as gfx942")
    wishes = _wishes(*(said.pop(option, None) for option in Wishes._fields))
    all_fp8 = said["out"] is None and said["quantize"] is not None  # in PyTorch only the first result is
    all_fp8 = all_fp8 and str(said["quantize"]).strip().lower() != "nvfp4"
    operation = read_operation(target=chip, **(said | {"out": "fp8"} if all_fp8 else said))
    if all_fp8 and (others := len(operation.outputs) - 1):
        way_out = f"`out` should name each result, as in out='fp8{',f32' * others}'"
        warnings.warn(f"only the first result is scaled, but all are packed to fp8; {way_out}", stacklevel=4)
    return Kernel(_build(operation, checked_name(name), wishes))


def _wishes(tile: Any, waves: Any, split_k: Any, shape: Any) -> Wishes:
    if isinstance(waves, bool) or not isinstance(waves, Integral | None):
        raise Error(f"waves is the number in a workgroup, such as 4; got {excerpt(waves)}")
    is_count = isinstance(split_k, Integral) and not isinstance(split_k, bool) and 1 <= int(split_k) <= MOST_RANGES
    if split_k is not None and not is_count:
        raise Error(f"split_k is the number of ranges of K, from 1 to {MOST_RANGES}; got {excerpt(split_k)}")
    tile = None if tile is None else checked_sizes("tile", tile)
    shape = None if shape is None else checked_sizes("shape", shape)
    return Wishes(tile, None if waves is None else int(waves), split_k and int(split_k), shape)


@lru_cache(maxsize=64)
def _build(operation: Operation, name: str, wishes: Wishes) -> Chain:
    fit = partial(fit_program, target=operation.target, width=RUN)
    if wishes.shape:
        from wavesmith.api.tuning import time_gemm  # the profiler is slow to load

        if choice := tune(operation, wishes, fit, time_gemm):
            return build_chain(operation, name, fit, partial(build_plan, plan=choice.plan), choice.split_k)
    multiply = partial(build_gemm, tile=wishes.tile, waves=wishes.waves)
    return build_chain(operation, name, fit, multiply, wishes.split_k or 1)


class Launch:
    """One function of a kernel's code object."""

    def __init__(self, built: Built, arguments: Iterable[Argument]) -> None:
        self._built = built
        self.name, self.tile = built.name, built.tile
        self.threads = built.threads  # in a workgroup, all along x
        self.arguments = list(arguments)  # the same for every launch of a kernel

    def __repr__(self) -> str:
        return f"<wavesmith launch: {self.name}>"

    @screened()
    def grid(self, m: int, n: int, batch: int = 1) -> tuple[int, int, int]:
        """The workgroups to launch for an m × n result."""
        return self._built.grid(*_whole_numbers(m=m, n=n, batch=batch))


def _whole_numbers(**sizes: int) -> list[int]:
    for name, size in sizes.items():
        if not (isinstance(size, Real) and size >= 0 and size % 1 == 0):
            raise Error(f"{name} is a whole number from 0 up, not {excerpt(size)}")
    return list(map(int, sizes.values()))


class Kernel:
    """A kernel for one chip, for every size. docs/kernels.md says how to launch it.

    `name`, `threads`, `tile` and `grid` are those of its first launch, which for most kernels is the only one.
    """

    def __init__(self, built: Chain) -> None:
        self._built = built

    def __repr__(self) -> str:
        return f"<wavesmith kernel: {self._built.operation.program.text} for {self._built.operation.target}>"

    @property
    def launches(self) -> list[Launch]:
        """To be made in this order, on one stream."""
        return [Launch(each, self.arguments) for each in self._built.launches]

    @property
    def name(self) -> str:
        return self.launches[0].name

    @property
    def asm(self) -> str:
        """The launch contract in comments, the code, the descriptors and the metadata."""
        return self._built.asm

    @cached_property
    def hsaco(self) -> bytes:
        """The code object that hipModuleLoad takes."""
        return toolchain.link(self.asm, self._built.operation.target)

    @property
    def arguments(self) -> list[Argument]:
        """Each argument's name, type, offset and size, in order."""
        return list(self._built.arguments.values())

    @property
    def threads(self) -> int:
        """In a workgroup, all along x."""
        return self.launches[0].threads

    @property
    def tile(self) -> tuple[int, ...]:
        return self.launches[0].tile

    @property
    def stages(self) -> int:
        """The tiles of K that a GEMM holds in LDS."""
        return self._built.launches[0].stages

    @property
    def split_k(self) -> int:
        """Among how many workgroups a GEMM shares K."""
        return self._built.launches[0].layers

    @screened()
    def grid(self, m: int, n: int, batch: int = 1) -> tuple[int, int, int]:
        """The workgroups to launch for an m × n result. With grouped rows, `batch` counts the experts."""
        return self.launches[0].grid(m, n, batch)

    @screened()
    def workspace(self, m: int, n: int, batch: int = 1) -> dict[str, tuple[int, int, int]]:
        """The arguments that only carry values between launches, each with its batches, rows and columns."""
        sizes = _whole_numbers(m=m, n=n, batch=batch)
        return {each.tensor.name: each.shape(*sizes) for each in self._built.workspace}

    @screened()
    def workspace_bytes(self, m: int, n: int, batch: int = 1) -> int:
        return self._built.workspace_bytes(*_whole_numbers(m=m, n=n, batch=batch))

    @screened("values")
    def run(self, /, *arrays: object, **values: object) -> Any:
        """One array, or a tuple: the results, then the scales, then the absolute maximum.

        A GEMM takes a [..., M, K] and w [..., N, K] by position; an elementwise kernel may take its matrices so.
        If they are scaled, each is a pair of codes and scales. A grouped GEMM then takes the groups' ends.
        The run is emulated, unless device="hip". `seed=` seeds stochastic rounding.
        """
        program, target = self._built.operation.program, self._built.operation.target
        names = [leaf.attr for leaf in (*program.inputs, *program.scalars)]
        results = self._run(devices.pop_device(values, names, target), *arrays, **values)
        if values.get(SEED) is not None and SEED not in names and not program.stochastic:
            warn_of_idle_seed(stacklevel=3)
        return results

    def _run(self, device: str, /, *arrays: object, **values: object) -> Any:
        call, target = launching.prepare(self._built, arrays, values), self._built.operation.target
        for built, grid in zip(self._built.launches, call.grids, strict=True):
            if all(grid) and device == "hip":
                from wavesmith.gpu import hip

                hip.launch(self.hsaco, built.name, call.arguments, grid, (built.threads, 1, 1), target=target)
            elif all(grid):
                from wavesmith.judge.verify.kernel_reference import emulate

                emulate(self._listing, call.arguments, grid, built.threads, built.name)
        return call.results if len(call.results) > 1 else call.results[0]

    @screened()
    def verify(self, m: int = 131, n: int = 77, k: int = 200, *, device: str | None = None) -> "KernelReport":
        """Check the code, run it on seeded values for an m × n result, and judge it by the float64 reference."""
        from wavesmith.judge.verify.kernel_reference import verify

        sizes = checked_sizes("the size to verify", (m, n, k if self._built.operation.products else 0))
        operation = self._built.operation
        device = devices.choose_device(device, operation.target)
        label = devices.label(device, operation.target)
        every_range = split_unit(operation.product) * self.split_k - 1 if operation.product and self.split_k > 1 else 0
        judged = partial(verify, operation, self._listing, sizes=sizes, least_k=every_range)
        report = judged(partial(self._run, "cpu"))
        if report.ok and device != "cpu":  # only the emulator sees stray access, which a GPU may not survive
            report = replace(judged(partial(self._run, device)), label=label)
        return report

    @screened()
    def profile(
        self,
        shape: str | Iterable[int] | None = None,
        *,
        waves: int | None = None,
        memory_latency: int | None = None,
        plot: Any = None,
        launch: int = 0,
    ) -> "Profile":
        """The modelled cycles of one of `launches`, as `ws.profile` gives them. Lines are those of `asm`.

        With a `shape`, (M, N, K) or for an elementwise kernel (M, N), the first workgroup of such a launch is emulated.
        """
        from wavesmith.api.profiling import profile

        launches = self._built.launches
        if isinstance(launch, bool) or not isinstance(launch, Integral) or not 0 <= launch < len(launches):
            raise Error(f"launch is a place in this kernel's launches, 0 to {len(launches) - 1}, not {excerpt(launch)}")
        options = {} if shape is None else self._first_tile(shape, launch)
        options |= {"wave": self._built.operation.target.wave, "kernel": launches[launch].name}
        return profile(self.asm, waves=waves, memory_latency=memory_latency, plot=plot, **options)

    def _first_tile(self, shape: object, launch: int) -> dict[str, Any]:
        """A launch on seeded values, whose first workgroup does what that of `shape` would."""
        from wavesmith.judge.verify.kernel_reference import MOST_ELEMENTS
        from wavesmith.judge.verify.kernel_samples import sample, whole_heads

        operation, built = self._built.operation, self._built.launches[launch]
        m, n, k = (*checked_sizes("shape", shape, "MxNxK" if operation.products else "MxN"), 0)[:3]
        rows, k = m, k if built.operation.products else 0
        m, n = min(m, built.rows(m, n) or m), whole_heads(operation, min(n, built.tile[1] or n))
        if max(m * n, m * k, n * k) > MOST_ELEMENTS:
            raise Error(f"a workgroup is emulated on up to {MOST_ELEMENTS:,} elements; give a smaller shape")
        call = launching.prepare(self._built, *sample(operation, m, n, k))
        if operation.grouped:  # the first expert takes all the rows
            call.arguments["ends"] = np.full_like(call.arguments["ends"], m)
        if built.teams:  # how a workgroup shares its rows depends on how many there are in all
            call.arguments["M"] = launching.checked_size("M", rows)
        return {"threads": built.threads, "groups": call.grids[launch], "args": call.arguments}

    @cached_property
    def _listing(self) -> Listing:
        return assemble(self.asm, self._built.operation.target)
