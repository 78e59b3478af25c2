"""Checks that four processes make together, over gloo. `python on_four_ranks.py STORE` runs them all."""

import copy
import os
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing import assert_close

import wavesmith as ws
import wavesmith.torch as wt
from wavesmith.torch import cpu
from wavesmith.torch.models import backend

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
GELU = wt.linear("gelu(x + b) * r * s", cols="b", rows="r", scalars="s")
GATE = "silu(gate) * up"
ROPE = "rope(x, cos, sin, head=8{})"
X, TABLE = (2, 6, 32), ((6, 4), R)


def gelu(a, w, rows=6, columns=8):
    """With a and w so placed."""
    given = {"b": ((columns,), R), "r": ((2, rows), R), "s": ((), R)}
    return GELU, [((2, rows, 12), a), ((columns, 12), w)], given


def gated(placement, rows=16, **options):
    return wt.linear(GATE, **options), [((6, 12), R), ((rows, 12), placement)], {}


def of_x(expression, placement, shape=X, given=(), **options):
    return wt.elementwise(expression, **options), [], {"x": (shape, placement), **dict(given)}


# Each has an operator, its factors and operands as (shape, placements), and then the placements of its first result.
CASES = {
    "batches": (*gelu(S0, R), S0),
    "uneven rows": (*gelu(S1, R, rows=3), S1),
    "columns": (*gelu(R, S0), S2),
    "rows and columns": (*gelu((S1, R), (R, S0), columns=7), (S1, S2)),
    "a rank with no rows": (*gelu((S1, S1), R, rows=3), (S1, S1)),
    "the larger stays": (*gelu(S1, S0, columns=64), S2),
    "K": (*gelu(S2, S1), R),
    "batches and K": (*gelu((S0, S2), (R, S1)), (S0, R)),
    "batched weights": (wt.linear("relu(x)"), [((6, 12), R), ((2, 8, 12), S0)], {}, S0),
    "halves of a gate": (*gated(S0), R),
    "K of a gate": (*gated(S1), R),
    "interleaved": (*gated(S0, gate_layout="interleaved"), S1),
    "interleaved, unevenly": (*gated(S0, 6, gate_layout="interleaved"), R),
    "two weights": (lambda a, *w: wt.linear(GATE)(a, w), [((6, 12), R), ((8, 12), S0), ((8, 12), S0)], {}, S1),
    "a loss by rows": (wt.linear("logsumexp(x)"), [((6, 12), S0), ((8, 12), R)], {}, S0),
    "a loss by columns": (wt.linear("logsumexp(x)"), [((6, 12), R), ((8, 12), S0)], {}, R),
    "a partial sum": (*of_x("x * x", Partial()), R),
    "a norm by rows": (*of_x("rms_norm(x, 1e-6) * g", S1, given={"g": ((32,), S0)}, cols="g"), S1),
    "a norm by columns": (*of_x("rms_norm(x, 1e-6)", S2), R),
    "column sums by batches": (*of_x("col_sum(x)", S0), S0),
    "column sums by columns": (*of_x("col_sum(x)", S2), S1),
    "column sums by rows": (*of_x("x - col_sum(x)", S1), R),
    "sums over batches": (*of_x("grad(x * g, g, x)", S0, given={"g": ((32,), R)}, cols="g"), R),
    "row() by rows": (*of_x("x * row()", S1), R),
    "row() by batches": (*of_x("x * row()", S0), S0),
    "column() by columns": (*of_x("x * column()", S2), R),
    "rope by heads": (*of_x(ROPE.format(""), S2, given={"cos": TABLE, "sin": TABLE}), S2),
    "rope by rows": (*of_x(ROPE.format(""), S1, given={"cos": TABLE, "sin": TABLE}), S1),
    "rope within a head": (*of_x(ROPE.format(""), S2, (2, 6, 24), {"cos": TABLE, "sin": TABLE}), R),
    "rope of some columns": (*of_x(ROPE.format(", columns=8"), S2, given={"cos": TABLE, "sin": TABLE}), R),
    "whole groups": (*of_x("x", S1, (4, 512), out="i8", quantize="group", scale_layout="columns", amax=True), S1),
    "parts of groups": (*of_x("x", S1, (4, 384), out="i8", quantize="group"), R),
    "tokens": (*of_x("x", S2, out="i8", quantize="token"), R),
    "whole blocks": (*of_x("x", S0, (256, 8), out="i8", quantize="block"), S0),
    "parts of blocks": (*of_x("x", S0, (128, 8), out="i8", quantize="block"), R),
    "stochastic": (lambda x: wt.elementwise("x", out="bf16", rounding="stochastic")(x, seed=5), [(X, S0)], {}, R),
}


def on_mesh(placements):
    return placements if isinstance(placements, tuple) else (R, placements)


def check_case(mesh, op, factors, operands, placed):
    """Results and gradients are those of the whole tensors."""
    described = [*factors, *operands.values()]
    whole = [torch.randn(shape) for shape, _ in described]
    sharded = [
        distribute_tensor(t.detach(), mesh, on_mesh(own), src_data_rank=None)
        for t, (_, own) in zip(whole, described, strict=True)
    ]
    learnt = [n for n, each in enumerate(described) if each is not TABLE]
    for n in learnt:
        whole[n].requires_grad_(), sharded[n].requires_grad_()
    found = []
    for tensors in (sharded, whole):
        results = op(*tensors[: len(factors)], **dict(zip(operands, tensors[len(factors) :], strict=True)))
        found.append(results if isinstance(results, tuple) else (results,))
    got, want = found
    assert got[0].placements == on_mesh(placed), got[0].placements
    assert [each.stride() for each in got] == [each.stride() for each in want]
    got = [each.full_tensor() for each in got]
    assert_close(got, list(want))
    if want[0].requires_grad:
        seed = torch.randn_like(want[0])
        of_shards = torch.autograd.grad(got[0], [sharded[n] for n in learnt], seed, allow_unused=True)
        of_whole = torch.autograd.grad(want[0], [whole[n] for n in learnt], seed, allow_unused=True)
        assert_close(
            [each if each is None else each.full_tensor() for each in of_shards], list(of_whole), rtol=1e-5, atol=1e-4
        )


def check_what_ranks_must_agree_on(mesh):
    x = torch.randn(8, 64)
    rows = distribute_tensor(x, mesh, (S0, S0), src_data_rank=None)
    torch.manual_seed(dist.get_rank())
    own = wt.elementwise("x", out="bf16", rounding="stochastic")(rows).to_local().float()
    assert torch.equal(DTensor.from_local(own, mesh, [Partial("max")] * 2).full_tensor(), own)
    for row in (0, 7):
        with_nan = distribute_tensor(x.index_fill(0, torch.tensor(row), -torch.nan), mesh, (S0, S0), src_data_rank=None)
        assert wt.elementwise("x", amax=True)(with_nan)[1].to_local().isnan()


def check_other_factors(mesh):
    def placed(*tensors):
        return tuple(distribute_tensor(each, mesh, (R, S0), src_data_rank=None) for each in tensors)

    experts = torch.randn(6, 12), torch.randn(2, 8, 12), torch.tensor([2, 6])
    op = wt.linear("relu(x)", grouped=True)
    assert_close(op(*placed(*experts)).full_tensor(), op(*experts))
    a, w = (wt.elementwise("x", out="i8", quantize="group")(torch.randn(rows, 128)) for rows in (6, 8))
    op = wt.linear("relu(x)", scaled="group")
    assert_close(op(placed(*a), placed(*w)).full_tensor(), op(a, w))


def check_plain_tensors(mesh):
    x, y, op = torch.randn(4, 8), torch.randn(4, 8), wt.elementwise("x * y * s", scalars="s")
    rows, s = distribute_tensor(x, mesh, (S0, S0), src_data_rank=None), torch.tensor(2.0, requires_grad=True)
    with pytest.raises(ws.Error, match="y is a plain tensor among DTensors"):
        op(rows, y, s=s)
    with pytest.raises(ws.Error, match="must share a device mesh"):
        op(rows, distribute_tensor(y, mesh["inner"], src_data_rank=None), s=s)
    with implicit_replication():
        op(rows, y, s=s).full_tensor().sum().backward()
    assert_close(s.grad, (x * y).sum())
    with torch.inference_mode():
        assert_close(op(rows, 3.0, s=0.5).full_tensor(), x * 1.5)
    (square,) = torch.ops.wavesmith.elementwise(op._plain, [rows.requires_grad_(), rows, torch.tensor(1.0)])
    assert_close(torch.autograd.grad(square.full_tensor().sum(), rows)[0].full_tensor(), 2 * x)


def check_compiled(mesh):
    operands = {"b": ((8,), (R,)), "r": ((6,), (R,)), "s": ((), (R,))}
    op = torch.compile(GELU, backend="aot_eager", fullgraph=True)
    check_case(mesh, op, [((6, 12), (R,)), ((8, 12), (S0,))], operands, (S1,))


def check_fully_sharded(mesh, model, prepare):
    whole, x = copy.deepcopy(model), torch.randn(mesh.size(), 5, 16)
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    own = dist.get_rank() % mesh.size()
    got = prepare(model)(x[own])
    want = whole(x)
    assert_close(got, want[own])
    got.square().sum().backward(), (want.square().sum() / mesh.size()).backward()
    assert_close([each.grad.full_tensor() for each in model.parameters()], [each.grad for each in whole.parameters()])


def check_modules(mesh):
    model = nn.Sequential(wt.Linear(16, 10, "silu(gate + bias) * up"), wt.Linear(10, 6, "x + bias"))
    check_fully_sharded(mesh, model, lambda model: model)


class Layer(nn.Linear):
    def forward(self, x):
        return nn.functional.gelu(super().forward(x))


def check_optimized(mesh):
    model = nn.Sequential(Layer(16, 10), nn.Linear(10, 6))
    with (
        patch.object(backend, "compile_fx_inner", lambda graph, *_, **__: make_boxed_func(graph.forward)),  # no C++
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch.object(cpu, "run", wraps=cpu.run) as fused,
    ):
        check_fully_sharded(mesh, model, wt.optimize)
    assert fused.called


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), world_size=4, rank=rank)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    checks = {name: (check_case, mesh, *case) for name, case in CASES.items()}
    for check in (check_what_ranks_must_agree_on, check_other_factors, check_plain_tensors, check_modules):
        checks[check.__name__] = check, mesh
    checks["tracing"] = check_compiled if rank < 2 else check_optimized, mesh["inner"]  # it is slow, so a pair to each
    for name, (check, *given) in checks.items():
        torch.manual_seed(0)
        try:
            check(*given)
        except Exception as failure:
            raise AssertionError(name) from failure
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=4, start_method="fork")
