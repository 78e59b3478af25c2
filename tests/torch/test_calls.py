"""What a call costs in Python: the shortcut past the dispatcher, new batch sizes, and calls from many threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier
from time import sleep
from unittest.mock import Mock

import pytest
import torch
from libcuda_stand_in import Recording, needs_no_driver
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from triton_stand_in import operators_on

import wavesmith as ws
import wavesmith.torch as wt
from wavesmith.formats import F32
from wavesmith.language import graph
from wavesmith.targets import GFX942, SM_90
from wavesmith.torch import shortcut
from wavesmith.torch.gpu import libcuda, plans

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
DIFFERENCE = wt.elementwise("x - 2 * y")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def whole(request):
    """Makes small integers that take the GPU path. It sets no default device, since that is a mode."""
    torch.manual_seed(0)
    with operators_on(GFX942) if request.param == "cpu" else nullcontext():
        yield lambda *shape: torch.randint(-3, 4, shape, device=request.param).float()


@pytest.fixture
def dispatched(monkeypatch):
    monkeypatch.setattr(plans, "run", spy := Mock(wraps=plans.run))
    return spy


def test_later_calls_check_nothing_and_read_their_own_arguments(whole, dispatched, monkeypatch):
    op = wt.linear("(x + c) * r - s", rows="r", cols="c", scalars="s")
    monkeypatch.setattr(op, "prepare", prepare := Mock(wraps=op.prepare))
    for s in (0.5, 3.0):
        a, w, r, c = whole(16, 16).half(), torch.nn.Parameter(whole(16, 16).half()), whole(16), whole(16)
        with torch.no_grad():
            want = ((a @ w.T).float() + c) * r[:, None] - s
            assert torch.equal(op(a, w, s=s, r=r, c=c), want) and torch.equal(op(a, w, c=c, r=r, s=s), want)
    assert (prepare.call_count, dispatched.call_count) == (2, 0)


def test_pairs_take_the_shortcut_and_keep_their_places(whole, dispatched, monkeypatch):
    op = wt.linear("gate - 2 * up", scaled="group", grouped=True)
    monkeypatch.setattr(op, "prepare", prepare := Mock(wraps=op.prepare))
    for _ in range(2):
        a, gate, up = ((whole(*rows, 32).char(), whole(*rows, 1)) for rows in ([4], [1, 16], [1, 16]))
        ends = torch.tensor([4], device=a[0].device)
        want = (a[0] * a[1]) @ (gate[0] * gate[1] - 2 * up[0] * up[1])[0].T
        assert torch.equal(op(a, (gate, up), ends), want) and torch.equal(op(a, [gate, up], ends=ends), want)
    assert (prepare.call_count, dispatched.call_count) == (2, 0)
    with pytest.raises(ws.Error, match="pair"):
        op(a, (*gate, *up), ends)


def test_two_weights_take_the_shortcut_unless_one_needs_a_gradient(whole, dispatched):
    op, (a, gate, up) = wt.linear("gate - 2 * up", transposed="w"), whole(3, 16, 16).half()
    assert torch.equal(op(a, (gate, gate)), -(a @ gate).float())
    assert torch.equal(op(a, (gate, up)), (a @ (gate - 2 * up)).float()) and not dispatched.called
    assert op(a, (gate, up.clone().requires_grad_())).requires_grad


def test_a_first_call_with_one_tensor_twice_serves_two(whole):
    x, y = whole(32), whole(32)
    assert torch.equal(DIFFERENCE(x, x), -x)
    assert torch.equal(DIFFERENCE(x, y), x - 2 * y) and torch.equal(DIFFERENCE(y=x, x=y), y - 2 * x)


def test_operators_with_one_definition_keep_their_own_roles(whole):
    x, y = whole(16, 16), whole(16)
    assert torch.equal(wt.elementwise("x - 2 * y", rows="y")(x, y), x - 2 * y[:, None])
    assert torch.equal(wt.elementwise("x - 2 * y", cols="y")(x, y), x - 2 * y)


def test_what_needs_more_than_a_view_is_prepared_every_time(whole):
    x, op = whole(32), wt.elementwise("x * s", scalars="s")
    for s in (2, 5):
        assert torch.equal(op(x, s=torch.tensor(s, device=x.device)), x * s)


def test_a_first_call_draws_the_seed_that_later_ones_do(whole):
    x, op = whole(256) / 7, wt.elementwise("x", out="bf16", rounding="stochastic")
    first, second = ((torch.manual_seed(1), op(x))[1] for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first, op(x))


def test_mistakes_are_still_refused_after_a_good_call(whole):
    x = whole(32)
    DIFFERENCE(x, y=x)
    for operands in ({"z": x}, {"x": x}, {"y": x[:5]}, {"y": "x"}):
        with pytest.raises(ws.Error):
            DIFFERENCE(x, **operands)


def test_a_graphs_call_takes_the_shortcut(whole, dispatched):
    x, y = whole(32), whole(32)
    op = torch.ops.wavesmith.elementwise.default
    assert torch.equal(op(DIFFERENCE._plain, [x, y])[0], x - 2 * y) and not dispatched.called
    assert torch.equal(op(definition=DIFFERENCE._plain, tensors=[x, y])[0], x - 2 * y)


@pytest.mark.gpu
@needs_gpu
def test_inductors_graph_takes_the_shortcut(dispatched):
    x, y = torch.randint(-3, 4, (2, 32), device="cuda").float()
    function = torch.compile(lambda x, y: DIFFERENCE(x + 1, y), fullgraph=True)
    function(x, y), dispatched.reset_mock()
    assert torch.equal(function(y, x), y + 1 - 2 * x) and not dispatched.called


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen = [*getattr(self, "seen", []), str(function)]
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    __torch_dispatch__ = Functions.__torch_function__


@pytest.mark.parametrize("mode", [Functions, Operators])
def test_a_mode_sees_the_operator(whole, mode):
    x = whole(32)
    DIFFERENCE(x, x)
    with mode() as watcher:
        DIFFERENCE(x, x)
    assert "wavesmith.elementwise.default" in watcher.seen


@pytest.mark.filterwarnings("ignore")
def test_a_profiler_and_a_tracer_see_the_operator(whole):
    x = whole(32)
    DIFFERENCE(x, x)
    with torch.autograd.profiler.profile() as profile:
        DIFFERENCE(x, x)
    assert "wavesmith::elementwise" in [event.name for event in profile.function_events]
    assert "wavesmith::elementwise" in str(torch.jit.trace(lambda x: DIFFERENCE(x, x), x, check_trace=False).graph)


def test_unusual_tensors_keep_their_meaning(whole):
    class Marked(torch.Tensor):
        pass

    x, y = whole(32), whole(32)
    want = DIFFERENCE(x, y)
    assert torch.equal(DIFFERENCE(x, torch._neg_view(y)), x + 2 * y)
    assert shortcut.from_user(DIFFERENCE, (x, y.to_sparse()), {}, False) is None
    assert type(DIFFERENCE(x.as_subclass(Marked), y)) is Marked
    assert DIFFERENCE(x.clone().requires_grad_(), y).requires_grad
    assert torch.equal(torch.vmap(DIFFERENCE)(x[None], y[None])[0], want)
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(DIFFERENCE(x, forward_ad.make_dual(y, x))).tangent, -2 * x)
    with torch.inference_mode():
        assert DIFFERENCE(x, y).is_inference()


def test_autocast_applies_after_a_call_without_it(whole):
    a, op = whole(16, 16).half(), wt.linear("x")
    assert op(a, a).dtype is torch.float32
    with torch.autocast(a.device.type, torch.float16):
        assert op(a, a).dtype is torch.float16


def test_a_scalar_may_have_the_name_of_one_of_our_tensors(whole):
    x, scalars = whole(4, 32), {"out0": 2.0, "work0": 3.0, "amax": 5.0}
    op = wt.elementwise("x * out0 + amax, col_sum(x) * work0", scalars=list(scalars), amax=True)
    assert_close(op(x, **scalars), (2 * x + 5, 3 * x.sum(0), (2 * x + 5).abs().max()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        (lambda x: DIFFERENCE(x, x), (1, 2, 16, 33, 1000)),
        (lambda x: DIFFERENCE(x, x[0]), (2, 16, 33, 1000)),
        (lambda x: wt.elementwise("rms_norm(x, 1e-6)")(x), (2, 16, 33, 1000)),
        (lambda x: wt.linear("x")(x, torch.empty(64, 64).bfloat16()), (1, 2, 8, 9, 15, 16, 33, 48, 49, 63, 64)),
    ],
    ids=["flat", "columns", "norm", "linear"],
)
def test_a_new_number_of_rows_compiles_nothing(call, sizes):
    with operators_on(SM_90) as stand_in:
        call(torch.empty(sizes[-1], 64).bfloat16())
        before = len(stand_in.loaded)
        for rows in sizes:
            call(torch.empty(rows, 64).bfloat16())
    assert len(stand_in.loaded) == before


def in_threads(work, count=8):
    """They start together, and take turns as often as Python lets them."""
    barrier, interval = Barrier(count), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda number: (barrier.wait(), work(number)), range(count)))
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def small_caches(monkeypatch):
    """They are cleared again and again."""
    for module, name in ((plans, "_MAX_PLANS"), (shortcut, "_MOST_ROUTES"), (libcuda, "_MOST_MAPS")):
        monkeypatch.setattr(module, name, 1)


@needs_no_driver
def test_each_threads_launch_has_its_own_tensors_and_stream(small_caches):
    def work(number):
        stand_in.own.stream = number
        for turn in range(32):
            a, w, bias = (torch.empty(*shape).bfloat16() for shape in ((2048 - turn // 8, 8), (2048, 8), (2048,)))
            y = op(a, w, bias=bias)
            config, parameters = stand_in.launched.pop()
            addresses = {int.from_bytes(each[:8], "little") for each in parameters}
            assert config[7] == number and {each.data_ptr() for each in (a, w, bias, y)} <= addresses
            assert any(len(each) == 128 for each in parameters)

    op = wt.linear("gelu(x + bias)", out="fp8", cols="bias", precision=2e-3)
    with operators_on(SM_90, kind=Recording, multiprocessors=132) as stand_in:
        in_threads(work)
    assert len(stand_in.loaded) == 1


def test_equal_nodes_from_different_threads_are_one_object(monkeypatch):
    def make_slowly(*fields):
        sleep(0.01)
        return make(*fields)

    make, made = graph.Node, []
    monkeypatch.setattr(graph, "Node", make_slowly)
    in_threads(lambda number: made.append(graph.const(12345.678, F32)))
    assert len(set(map(id, made))) == 1


def test_threads_have_their_own_workspace(whole, small_caches):
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if given[0].is_cuda else None):
            for x in given[:: (-1) ** number]:
                assert_close(op(x + number), (x + number).sum(0), rtol=0, atol=0)

    op, given = wt.elementwise("col_sum(x)"), [whole(rows, 32) for rows in (2, 3)]
    given[-1].cpu()  # the other streams must find them made
    in_threads(work, 4)
