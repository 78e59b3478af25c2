"""Norms, losses and rotary embeddings on a GPU, beside Liger-Kernel and torch.compile in the same run.

python -m bench.gpu_reductions [rows] [linears] [loss]

Every result and gradient is checked first, against PyTorch in f32. It needs `pip install liger-kernel`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import wavesmith.torch as wt
from bench.gpu_timing import in_turns
from bench.gpu_torch import FP8, on_device, peak_bytes, random, run_sections, show, show_times

WIDTHS = (1024, 4096, 7168, 16384, 32768, 131072)
ELEMENTS = 1 << 28
ROUNDS = 5
EPS, IGNORED = 1e-6, -100
LOSS = "logsumexp(x) - row_sum(x if column() == t else 0) if t >= 0 else 0"
LINEARS = [(4096, 4096, 4096), (8192, 6144, 4096)]


class Case(NamedTuple):
    """Each contender takes the inputs in order."""

    inputs: Sequence[Tensor]
    ours: Callable
    plain: Callable
    liger: Callable
    forward_bytes: int  # for each element, the least that must be read and written
    backward_bytes: int = 0


timed = partial(in_turns, sample=on_device)


def liger(name: str) -> Callable:
    from liger_kernel.transformers import functional

    return getattr(functional, f"liger_{name}")


def plain_add_rms_norm(x: Tensor, res: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    h = x + res
    return F.rms_norm(h, g.shape, g, EPS), h


def to_tokens(y: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = y.float().abs().amax(-1, keepdim=True) / 448
    return (y.float() / scales).to(FP8), h, scales


def add_rms_norm(m: int, n: int) -> Case:
    ours = wt.elementwise(f"h = x + res; rms_norm(h, {EPS}) * g, h", cols="g", out="bf16")
    theirs = partial(liger("fused_add_rms_norm"), eps=EPS, in_place=False)
    return Case([random(m, n), random(m, n), random(n)], ours, plain_add_rms_norm, theirs, 8, 8)


def add_rms_norm_fp8(m: int, n: int) -> Case:
    """Liger has no quantiser, so a compiled one follows its kernel."""
    ours = wt.elementwise(f"h = x + res; rms_norm(h, {EPS}) * g, h", cols="g", out="fp8,bf16", quantize="token")
    inputs, _, plain, theirs, *_ = add_rms_norm(m, n)
    quantise = torch.compile(to_tokens, dynamic=False)
    return Case(inputs, ours, lambda *given: to_tokens(*plain(*given)), lambda *given: quantise(*theirs(*given)), 7)


def layer_norm(m: int, n: int) -> Case:
    ours = wt.elementwise(f"layer_norm(x, {EPS}) * g + b", cols="g,b", out="bf16")
    inputs, theirs = [random(m, n), random(n), random(n)], partial(liger("layer_norm"), eps=EPS)
    return Case(inputs, ours, lambda x, g, b: F.layer_norm(x, g.shape, g, b, EPS), theirs, 4, 6)


def softmax(m: int, n: int) -> Case:
    return Case(
        [random(m, n)], wt.elementwise("softmax(x)", out="bf16"), lambda x: x.softmax(-1), liger("softmax"), 4, 6
    )


def cross_entropy(m: int, n: int) -> Case:
    """A loss for each row. When it trains, Liger's forward pass writes the gradient over the logits."""
    theirs = partial(liger("cross_entropy"), reduction="none")
    inputs, ours = [random(m, n), labels(m, n)], wt.elementwise(LOSS, rows="t")
    return Case(inputs, ours, lambda x, t: F.cross_entropy(x.float(), t, reduction="none"), theirs, 2, 4)


CASES = (add_rms_norm, add_rms_norm_fp8, layer_norm, softmax, cross_entropy)


def labels(m: int, n: int) -> Tensor:
    chosen = torch.randint(n, (m,), device="cuda")
    chosen[::997] = IGNORED
    return chosen


def as_tuple(results: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def widened(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().float().requires_grad_() if each.is_floating_point() else each for each in inputs]


def check(name: str, results: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    """By norm, allowing for a few roundings to bf16, or one to fp8."""
    for got, want in zip(results, wanted, strict=True):
        error = (got.float() - want.float()).norm() / want.float().norm()
        assert error < (0.04 if got.dtype is FP8 else 0.01), f"{name} is off by {error:.3g}"


def contenders(case: Case) -> dict[str, Callable]:
    torch.compiler.reset()
    work = {"ours": case.ours, "Liger": case.liger, "compile": torch.compile(case.plain, dynamic=False, fullgraph=True)}
    if case.inputs[0].shape[-1] > 65536 and case.inputs[-1].shape == case.inputs[0].shape[-1:]:
        del work["Liger"]  # its norms refuse longer rows
    return work


def forwards(case: Case) -> dict[str, Callable]:
    return {name: partial(function, *case.inputs) for name, function in contenders(case).items()}


def backward(function: Callable, inputs: Sequence[Tensor]) -> Callable:
    """The backward pass alone, to be run again and again, from the same random gradients for everyone."""
    inputs = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in inputs]
    results = as_tuple(function(*inputs))
    torch.manual_seed(1)
    incoming = [random(*each.shape).to(each.dtype) for each in results]
    learned = [each for each in inputs if each.requires_grad]
    return partial(torch.autograd.grad, results, learned, incoming, retain_graph=True)


def backwards(case: Case) -> dict[str, Callable]:
    with torch._functorch.config.patch(donated_buffer=False):
        work = {name: backward(function, case.inputs) for name, function in contenders(case).items()}
        for call in work.values():
            call()
    return work


def report(label: str, work: dict[str, Callable], reference: Callable, matrix: Tensor, least_bytes: int) -> None:
    wanted = as_tuple(reference())
    for name, call in work.items():
        check(f"{label}: {name}", as_tuple(call()), wanted)
    times = timed(work | {"copy": partial(torch.empty_like(matrix).copy_, matrix)}, rounds=ROUNDS)
    show(label, {name: least_bytes / 4 * times["copy"] / times[name] for name in work}, "{:.1%}")


def one_row_case(make: Callable[[int, int], Case], width: int) -> None:
    case = make(ELEMENTS // width, width)
    matrix, exact = case.inputs[0], widened(case.inputs)
    with torch.no_grad():
        report(f"{make.__name__} {width}", forwards(case), partial(case.plain, *exact), matrix, case.forward_bytes)
    if case.backward_bytes:
        report("  backward", backwards(case), backward(case.plain, exact), matrix, case.backward_bytes)


def rows() -> None:
    print("bf16, 2^28 elements, by row length: the least bytes that must move, as a share of a copy's bandwidth")
    for make in CASES:
        for width in WIDTHS:
            one_row_case(make, width)


def turned(x: Tensor, cos: Tensor, sin: Tensor, columns: int) -> Tensor:
    first, second = x[:, :columns].unflatten(1, (-1, 2, 64)).unbind(2)
    cos, sin = cos[:, None], sin[:, None]
    heads = torch.stack([first * cos - second * sin, second * cos + first * sin], 2)
    return torch.cat([heads.flatten(1), x[:, columns:]], 1)


def one_linear(m: int, n: int, k: int) -> None:
    a, w, angles = random(m, k), random(n, k, scale=k**-0.5), random(m, 64).float()
    x, columns, tables = a.float() @ w.float().T, n - 1024, {"cos": angles.cos(), "sin": angles.sin()}
    cases = {
        "plain": ("x", "bf16", {}, [x]),
        "sum of squares": ("x, row_sum(x * x)", "bf16,f32", {}, [x, x.square().sum(1)]),
        "column sum": ("x, col_sum(x)", "bf16,f32", {}, [x, x.sum(0)]),
        "rope": (f"rope(x, cos, sin, columns={columns})", "bf16", tables, [turned(x, **tables, columns=columns)]),
    }
    work = {}
    for name, (expression, out, operands, wanted) in cases.items():
        work[name] = partial(wt.linear(expression, out=out), a, w, **operands)
        check(name, as_tuple(work[name]()), wanted)
    times = timed(work | {"cuBLAS": partial(F.linear, a, w)}, rounds=3 * ROUNDS)
    plain = times.pop("plain")
    show(f"{m} x {n} x {k}", {"ms": plain * 1e3} | {name: time / plain for name, time in times.items()})


def linears() -> None:
    print("a bf16 linear: its ms, and the time with more to do, or of cuBLAS, over that")
    for shape in LINEARS:
        one_linear(*shape)


def loss_steps(m: int = 4096, n: int = 128256, k: int = 4096) -> tuple[dict[str, Callable], Callable]:
    """Each contender's step, and the reference's."""
    a, w, t = random(m, k).requires_grad_(), random(n, k, scale=k**-0.5).requires_grad_(), labels(m, n)
    ours = wt.linear(LOSS, rows="t")

    def plain(a: Tensor, w: Tensor, t: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(a, w).float(), t)

    def step(function: Callable, a: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        mean = function(a, w, t)
        return mean.detach(), *torch.autograd.grad(mean, (a, w))

    functions = {
        "ours": lambda a, w, t: ours(a, w, t=t).sum() / (t != IGNORED).sum(),
        "Liger": liger("fused_linear_cross_entropy"),
        "compile": torch.compile(plain, dynamic=False, fullgraph=True),
    }
    work = {name: partial(step, function, a, w) for name, function in functions.items()}
    return work, lambda: step(plain, *widened([a, w]))


def loss() -> None:
    print("bf16 linear + mean cross-entropy, 4096 x 128256 x 4096, forward and backward")
    work, reference = loss_steps()
    wanted = reference()
    for name, call in work.items():
        check(name, call(), wanted)
    show_times("ms", timed(work, rounds=ROUNDS))
    show("peak MiB, with the gradients", {name: peak_bytes(call) / 2**20 for name, call in work.items()}, "{:.0f}")


if __name__ == "__main__":
    run_sections(rows, linears, loss, packages=["liger-kernel"])
