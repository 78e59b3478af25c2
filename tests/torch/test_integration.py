"""The operators among PyTorch's own machinery: opcheck, compile, export, CUDA graphs and modules."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import wavesmith as ws
import wavesmith.torch as wt

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")]


def on_gpu(test):
    return needs_gpu[0](needs_gpu[1](test))


def compiled(function, device, **options):
    """Inductor's CPU code needs a C++ compiler and much time, and would only call the operators."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "wavesmith":
            self.call = operator, args
        return operator(*args, **kwargs or {})


CALLS = {
    "elementwise": lambda a, w: wt.elementwise("silu(g) * u * s", scalars="s", amax=True)(a, w[0], s=0.5),
    "linear": lambda a, w: wt.linear("gelu(x + b), x + b", cols="b")(a, w, b=w[:, 0].clone()),
    "quantised": lambda a, w: wt.linear("silu(gate) * up", out="i8", quantize="group")(a, w),
}


@pytest.mark.parametrize("kind", CALLS)
def test_opcheck(device, kind):
    with Recorder() as recorder:
        CALLS[kind](torch.randn(2, 5, 16), torch.randn(8, 16))
    operator, (definition, tensors) = recorder.call
    tensors = [tensor.clone().requires_grad_(kind != "quantised") for tensor in tensors]
    torch.set_default_device(None)
    assert set(torch.library.opcheck(operator, (definition, tensors)).values()) == {"SUCCESS"}


def test_a_scalar_is_not_frozen_by_compilation(device):
    op = wt.elementwise("silu(min(x, limit))", scalars="limit")
    function = compiled(lambda x, limit: op(x=x, limit=limit), device)
    x = torch.full((4,), 10.0)
    assert [function(x, limit)[0].item() for limit in (7.0, 5.0)] == pytest.approx([6.9936, 4.9665], abs=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(x, 3.0)[0].item() == pytest.approx(2.8577, abs=1e-4)


def test_a_model_compiles_with_any_batch_and_trains(device):
    model = nn.Sequential(
        wt.Linear(16, 24, "gelu(x + bias)"), wt.Linear(24, 8, "silu(gate) * up"), wt.Elementwise("tanh(x)")
    )
    function = compiled(model, device, dynamic=True)
    for rows in (5, 9):
        x = torch.randn(2, rows, 16)
        got, want = (torch.autograd.grad(each(x).sum(), list(model.parameters())) for each in (function, model))
        assert_close(got, want)


def test_quantised_results_pass_through_compilation(device):
    op = wt.linear("x * t", rows="t", quantize="mx", rounding="stochastic", amax=True)
    a, w, t = torch.randn(3, 5, 16), torch.randn(64, 16), torch.rand(3, 5)
    got, want = compiled(lambda: op(a, w, t=t, seed=3), device)(), op(a, w, t=t, seed=3)
    assert all(
        torch.equal(x.flatten().view(torch.uint8), y.flatten().view(torch.uint8))
        for x, y in zip(got, want, strict=True)
    )


def test_a_linear_module_loads_nn_linear_and_keeps_the_input_type(device):
    plain, fused = nn.Linear(16, 8, dtype=torch.float16), wt.Linear(16, 8, "relu(x + bias)", dtype=torch.float16)
    fused.load_state_dict(plain.state_dict())
    x = torch.randn(5, 16, dtype=torch.float16)
    assert_close(fused(x), F.relu(plain(x)), atol=2e-3, rtol=2e-3)


def test_modules_learn_parameters_and_survive_copying(device):
    model = wt.Elementwise(lambda x, alpha: ws.swish(x, alpha), scalars="alpha", parameters={"alpha": 1.5})
    x = torch.randn(9)
    model(x).sum().backward()
    assert_close(model.alpha.grad, (x * x * (1.5 * x).sigmoid() * (-1.5 * x).sigmoid()).sum())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))


def test_an_exported_model_holds_its_definition():
    model, x, file = wt.Linear(16, 8, "gelu(x + bias)"), torch.randn(3, 16), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x), model(x))


@on_gpu
def test_a_cuda_graph_reads_new_inputs_and_scalars():
    op = wt.linear("relu(x) * s", scalars="s", amax=True)
    a, w = torch.ones(2, 2048, 1024, dtype=torch.bfloat16, device="cuda")
    s, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call, so nothing is tuned
        y, amax = op(a, w, s=s)
    for value in (3, 2):
        a.fill_(value), s.fill_(value), graph.replay()
        assert (y == 1024 * value**2).all() and amax == 1024 * value**2


@on_gpu
def test_a_cuda_graph_of_two_plain_linears_keeps_their_order():
    """On Hopper these take the overlapped kernel, whose launch may begin before the kernel ahead of it ends."""
    op = wt.linear("relu(x)", out="bf16")
    a, w = torch.zeros(4096, 2048, dtype=torch.bfloat16, device="cuda"), torch.eye(2048, device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(op(a - 1, w), w)
    for _ in range(5):
        a.copy_(torch.randint_like(a, -9, 9)), graph.replay()
        assert torch.equal(y, (a - 1).relu())


@on_gpu
def test_large_linears_are_right_and_allocate_only_their_results():
    a, w = (torch.randint(-3, 4, (rows, 1000), device="cuda").half() for rows in (3000, 2064))
    op = wt.linear("relu(x)", out="f16")
    want = (a.double() @ w.double().T).relu().half()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = op(a, w)
    assert torch.cuda.max_memory_allocated() - before < 1.2 * got.nbytes
    assert torch.equal(got, want)


@on_gpu
def test_more_than_two_to_the_31_elements():
    x = torch.ones(2**16 + 1, 2**15, dtype=torch.int8, device="cuda")
    x[-1, -1] = 7
    y = wt.elementwise("x + 1", out="i8")(x)
    assert y[-1, -2:].tolist() == [2, 8] and y[:-1].min() == y[:-1].max() == 2
    a, w = x[:, -16:].half(), x[: 2**15 - 1, :16].half()
    y = wt.linear("x + r", out="i8")(a, w, r=x[:, 1:])
    assert y[-1, -2:].tolist() == [23, 29] and y[:-1].min() == y[:-1].max() == 17


@on_gpu
def test_compilation_with_cuda_graphs_follows_a_changing_scalar():
    op = wt.linear("x * s", scalars="s")
    function = compiled(lambda a, s: op(a, a, s=s), "cuda", mode="reduce-overhead")
    a = torch.ones(64, 32, dtype=torch.bfloat16, device="cuda")
    for s in (7.0, 5.0, 3.0, 2.0, 4.0, 6.0):
        assert (function(a, s) == 32 * s).all()


@pytest.mark.parametrize("expression", ["relu(x)", "relu(gate) * up"])
def test_a_linear_runs_in_other_threads_than_its_first(device, expression):
    """Its result's memory is at hand, so that nothing else gives a new thread its context."""
    op, rows = wt.linear(expression), 2048 if device == "cuda" else 8
    a, w = torch.randint(-1, 2, (2, rows, 1024)).bfloat16()
    want = op(a, w).cpu()
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(op, a, w).result().cpu(), want)
