"""wavesmith.torch on a GPU, beside cuBLAS and torch.compile in the same run. Every result is checked first.

python -m bench.gpu_torch [elementwise] [linear] [backward] [call]
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from statistics import geometric_mean

import torch
import torch.nn.functional as F

import wavesmith.torch as wt
from bench.gpu_timing import seconds

FP8, TOLERANCE = torch.float8_e4m3fn, 2e-3
PRECISIONS = (TOLERANCE, "standard")
MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
SHAPES = [(4096, 4096, 4096), (8192, 16384, 4096), (16384, 4096, 1024), (32768, 3072, 768)]
CHECKED_ROWS = slice(None, None, 61)

timed = partial(seconds, synchronize=torch.cuda.synchronize)
gelu = partial(F.gelu, approximate="tanh")


def random(*shape: int, scale: float = 1) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(FP8)


def to_mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.unflatten(-1, (-1, 32))
    byte = ((blocks.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - 8).clamp(min=0)
    codes = to_fp8(blocks * ((254 - byte) << 23).view(torch.float32))
    return codes.flatten(-2), byte.squeeze(-1).to(torch.uint8)


def check(result: torch.Tensor | tuple[torch.Tensor, ...], want: torch.Tensor) -> None:
    """Against f32, allowing for the rounding to fp8, and for a peer that rounds the product to bf16 first."""
    if isinstance(result, tuple):
        codes, scales = (each.view(torch.uint8)[CHECKED_ROWS] for each in result)
        got, step = codes.view(FP8).float() * torch.exp2(scales - 127.0).repeat_interleave(32, -1), 2**-3
    else:
        got, step = result[CHECKED_ROWS].float(), 2**-4
    torch.testing.assert_close(got, want, rtol=step + 0.02, atol=0.02)


def peers(function: Callable, *arguments: torch.Tensor, modes: dict[str, str] = MODES) -> dict[str, Callable]:
    work = {}
    for label, mode in modes.items():
        work[label] = partial(torch.compile(function, mode=mode, dynamic=False, fullgraph=True), *arguments)
    return work


def ours(make: Callable, *arguments: torch.Tensor, **operands: torch.Tensor) -> dict[str, Callable]:
    return {f"ours {each}": partial(make(precision=each), *arguments, **operands) for each in PRECISIONS}


def checked(work: dict[str, Callable], want: torch.Tensor) -> dict[str, Callable]:
    for call in work.values():
        check(call(), want)
    return work


def show(label: str, values: dict[str, float], form: str = "{:.3f}") -> None:
    print(f"  {label:28}", " | ".join(f"{name} {form.format(value)}" for name, value in values.items()), flush=True)


def show_times(label: str, times: dict[str, float], unit: float = 1e-3) -> None:
    show(label, {name: time / unit for name, time in times.items()})


def on_device(call: Callable, repeats: int) -> float:
    """Seconds by the device's clock, behind one more call, during which the others queue up."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def peak_bytes(call: Callable) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def elementwise() -> None:
    print("elementwise, bf16, 16384 x 28672: TB/s of bytes read and written, and the share of a copy's")
    gate, up, copy = (random(16384, 28672) for _ in range(3))
    rows = gate[CHECKED_ROWS].float(), up[CHECKED_ROWS].float()
    cases = {
        "gelu to fp8": ("gelu(x)", None, 1, gelu, lambda x: to_fp8(gelu(x.float()))),
        "swiglu to fp8": ("silu(g) * u", None, 2, swiglu, lambda g, u: to_fp8(swiglu(g.float(), u.float()))),
        "swiglu to MXFP8": ("silu(g) * u", "mx", 2, swiglu, lambda g, u: to_mxfp8(swiglu(g.float(), u.float()))),
    }
    for label, (expression, quantize, count, reference, peer) in cases.items():
        inputs = (gate, up)[:count]
        work = ours(partial(wt.elementwise, expression, out="fp8", quantize=quantize), *inputs)
        work = checked(work | peers(peer, *inputs, modes={"compile": "default"}), reference(*rows[:count]))
        times = timed(work | {"copy": partial(copy.copy_, gate)})
        moved = dict.fromkeys(work, 2 * count + 1 + (1 / 32 if quantize else 0)) | {"copy": 4}
        rates = {name: moved[name] * gate.numel() / time / 1e12 for name, time in times.items()}
        show(label, rates, "{:.2f}")
        show("", {name: rates[name] / rates["copy"] for name in work}, "{:.1%}")


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def mlp(a: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return to_fp8(gelu(F.linear(a, w, bias).float()))


def matrices(m: int, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return random(m, k), random(n, k, scale=k**-0.5), random(n)


def fused_mlp(a: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> dict[str, Callable]:
    work = ours(partial(wt.linear, "gelu(x + bias)", out="fp8", cols="bias"), a, w, bias=bias)
    return checked(work, mlp_reference(a, w, bias))


def mlp_reference(a: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return gelu(F.linear(a[CHECKED_ROWS].float(), w.float(), bias.float()))


def linear() -> None:
    print("bf16 linear + bias + gelu to fp8: ms, time over a bare GEMM's, and peak MiB allocated")
    speedups = {f"ours {each}": [] for each in PRECISIONS}
    for shape in SHAPES:
        torch.compiler.reset()
        a, w, _ = inputs = matrices(*shape)
        work = fused_mlp(*inputs) | checked(peers(mlp, *inputs), mlp_reference(*inputs))
        times = timed(work | {"bare GEMM": partial(F.linear, a, w)})
        show_times(" x ".join(map(str, shape)), times)
        show("", {name: times[name] / times["bare GEMM"] for name in work})
        show("", {name: peak_bytes(call) / 2**20 for name, call in work.items()}, "{:.0f}")
        for name, ratios in speedups.items():
            ratios.append(min(times[mode] for mode in MODES) / times[name])
    show("over the best torch.compile", {name: geometric_mean(ratios) for name, ratios in speedups.items()})


def backward() -> None:
    print("forward and backward in bf16: ms")
    inputs = a, w, bias = [each.requires_grad_() for each in matrices(16384, 4096, 1024)]
    alone, with_second = (wt.linear(f"gelu(x + b){more}", out="bf16", cols="b") for more in ("", ", x + b"))
    fused = {"ours": lambda: alone(a, w, b=bias), "ours, second result": lambda: with_second(a, w, b=bias)[0]}
    train("linear, 16384 x 4096 x 1024", fused, lambda a, w, bias: gelu(F.linear(a, w, bias)), inputs)
    inputs = [random(16384, 14336).requires_grad_() for _ in range(2)]
    fused = {"ours": partial(wt.elementwise("silu(g) * u", out="bf16"), *inputs)}
    train("swiglu, 16384 x 14336", fused, swiglu, inputs)


def train(label: str, fused: dict[str, Callable], plain: Callable, inputs: list[torch.Tensor]) -> None:
    forwards = fused | peers(plain, *inputs, modes={"compile": "default"}) | {"eager": partial(plain, *inputs)}
    weights = torch.randn_like(plain(*inputs))
    work = {name: lambda f=f: torch.autograd.grad(f(), inputs, weights) for name, f in forwards.items()}
    for call in work.values():
        for got, want in zip(call(), work["eager"](), strict=True):
            assert (got - want).float().norm() < 0.01 * want.float().norm()
    show_times(label, timed(work))


def captured(calls: list[Callable]) -> Callable:
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    with torch.cuda.graph(graph):
        for each in calls:
            each()
    return graph.replay


def call() -> None:
    print("one call from Python, on tensors too small to matter: microseconds")
    inputs = a, w, bias = matrices(16, 64, 64)
    act, fused = wt.elementwise("silu(g) * u", out="bf16"), wt.linear("gelu(x + bias)", out="fp8", cols="bias")
    to_bf16 = wt.linear("gelu(x + bias)", out="bf16", cols="bias")
    for label, own, plain, arguments in (
        ("swiglu", partial(act, g=a, u=a), swiglu, (a, a)),
        ("linear to fp8", partial(fused, a, w, bias=bias), mlp, inputs),
        ("linear to bf16", partial(to_bf16, a, w, bias=bias), lambda *given: gelu(F.linear(*given)), inputs),
    ):
        torch.compiler.reset()
        work = {"ours": own} | peers(plain, *arguments, modes={"compile": "default"})
        show_times(label, timed(work | {"eager": partial(plain, *arguments)}), unit=1e-6)


def run_sections(*every: Callable[[], None], packages: Sequence[str] = ()) -> None:
    """Those that the command line names, or all."""
    sections = {section.__name__: section for section in every}
    if not set(sys.argv[1:]) <= set(sections):
        sys.exit(f"error: the sections are {', '.join(sections)}")
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    print(torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in ("torch", *packages)), sep=", ")
    for name in sys.argv[1:] or sections:
        sections[name]()


if __name__ == "__main__":
    run_sections(elementwise, linear, backward, call)
