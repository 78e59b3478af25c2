"""The pass alone, on the ATen graphs of small functions: what it finds, what it must not, and what a GPU leaves."""

import re
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.utils.checkpoint import CheckpointPolicy

from wavesmith.torch.models import gains
from wavesmith.torch.models.fusing import Fusing

from .small_models import assert_as_near_as_eager, grouped, rotate_half


def fuse(function, *inputs, remade=None):
    with preserve_node_meta():
        module = make_fx(lambda *given: (function(*given),), select_decomp_table(), "fake")(*inputs)
    module.graph.eliminate_dead_code()
    for node in module.graph.find_nodes(op="call_function", target=remade) if remade else ():
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    fusing = Fusing(module.graph, "forward")
    fusing.run()
    module.graph.lint()
    module.recompile()
    return module, fusing.notes


def said(function, *shapes, dtype=torch.float32):
    """The expressions that were fused, once the result has been checked."""
    torch.manual_seed(0)
    inputs = [torch.randn(each).to(dtype) for each in shapes]
    module, notes = fuse(function, *inputs)
    assert_as_near_as_eager(lambda *given: module(*given)[0], function, *inputs)
    return [note.expression for note in notes if not note.reason]


def halves(x, cos, sin):
    first, second = x[..., :4], x[..., 4:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def neighbours(x, cos, sin):
    first, second = x.unflatten(-1, (4, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)


def every_two(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def unequal_halves(x, cos, sin):
    return x * torch.cat([cos, cos + 1], -1) + rotate_half(x) * torch.cat([sin, -sin], -1)


def repeated_the_other_way(x, cos, sin):
    return x * cos.repeat_interleave(2, -1) - rotate_half(x) * sin.repeat_interleave(2, -1)


@pytest.mark.parametrize(
    ("turn", "wanted"),
    [
        (halves, "rope(x, cos, sin, head=8)"),
        (neighbours, "rope(x, cos, sin, head=8, interleaved=True)"),
        (every_two, "rope(x, cos, sin, head=8, interleaved=True)"),
        (unequal_halves, "else rope(x, cos2, sin2, head=8)"),
        (repeated_the_other_way, "else rope(x, cos2, -sin2, head=8)"),
    ],
)
def test_rotary_embeddings_in_any_spelling(turn, wanted):
    def project(a, w, cos, sin):
        return turn((a @ w).view(2, 5, 3, 8).transpose(1, 2), cos, sin)

    (found,) = said(project, (2, 5, 6), (6, 24), (2, 1, 5, 4), (5, 4))
    assert found.endswith(wanted)


@pytest.mark.parametrize(
    ("turn", "parts", "wanted"),
    [
        (halves, lambda x: (x[..., :8], x[..., 8:]), "rope(x, cos, sin, head=12)"),
        (every_two, lambda x: x.split([8, 4], -1), "rope(x, cos, sin, head=12, interleaved=True)"),
        (halves, lambda x: (x[..., 4:], x[..., 8:]), None),
        (halves, lambda x: (x[..., :8], x[..., 7:11]), None),
        (halves, lambda x: (x[..., :8], x.exp()[..., 8:]), None),
        (unequal_halves, lambda x: x.split([8, 4], -1), None),
    ],
)
def test_rotary_embeddings_on_the_first_features_of_each_head(turn, parts, wanted):
    def project(a, w, cos, sin):
        first, rest = parts((a @ w).view(5, 2, 12).transpose(0, 1))
        return torch.cat([turn(first, cos, sin), rest], -1)

    found = said(project, (5, 6), (6, 24), (5, 4), (5, 4))
    assert [each for each in found if "head=12" in each] == [wanted] * bool(wanted)


def test_tables_for_each_head_are_not_shared_by_a_row():
    assert said(lambda a, w, *tables: halves((a @ w).view(5, 3, 8), *tables), (5, 6), (6, 24), (3, 4), (3, 4)) == [
        "rope(x, cos, sin, head=8)"
    ]


@pytest.mark.parametrize(
    ("after", "wanted"),
    [
        (lambda x, y: x / (1 + torch.exp(-x)), "silu(x)"),
        (lambda x, y: (x * 0.5) * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))), "gelu(x)"),
        (lambda x, y: torch.log(torch.sigmoid(x * 20) + 1e-9), "log(sigmoid(x * 20) + 1e-09)"),
        (lambda x, y: x * torch.sigmoid(1.001 * x), "x * sigmoid(x * 1.001)"),
        (lambda x, y: (x.T + y[0, :, None]).T * y[:, :1], "(x + c) * r"),
        (lambda x, y: torch.sub(y, x, alpha=2) - (y - x), "y - x * 2 - (y - x)"),
        (lambda x, y: x.masked_fill((x > y) & ~(x > 1), -2), "-2 if x > y and not x > 1 else x"),
        (lambda x, y: x.view(2, 3, 6) * y[:3], "x * y"),
        (lambda x, y: x.T * x + 1, None),
        (lambda x, y: x.view(4, 9).exp(), None),
        (lambda x, y: x.T.reshape(2, 3, 6) * y[0], None),
        (lambda x, y: x.cumsum(1) + x, None),
        (lambda x, y: torch.div(x, 0.37, rounding_mode="trunc"), None),
        (lambda x, y: (x + y).sum(0), "col_sum(x + y)"),
        (lambda x, y: (x + y).mean(0), "x + y"),
        (lambda x, y: x.softmax(-1), "softmax(x)"),
        (lambda x, y: x.amax(-1, keepdim=True).expand(6, 6) * 2, "row_max(x) * 2"),
        (lambda x, y: x > y, "x > y"),
        (lambda x, y: torch.logical_and(x, y.relu()), "x != 0 and relu(y) != 0"),
        (lambda x, y: torch.logical_or(x > 1, y.relu()), "(x > 1) != 0 or relu(y) != 0"),
        (lambda x, y: torch.logical_not(x.clamp_max(0)), "not min(x, 0) != 0"),
    ],
)
def test_what_follows_a_square_product(after, wanted):
    found = said(lambda a, w, y: after(a @ w, y), (6, 5), (5, 6), (6, 6))
    assert found == [wanted] * bool(wanted)


def test_a_cast_that_the_model_wrote_still_rounds():
    a, w = torch.randn(4, 5), torch.eye(5)
    module, _ = fuse(lambda a, w: (x := a @ w) - x.bfloat16().float(), a, w)
    assert torch.equal(module(a, w)[0], a - a.bfloat16().float())


@pytest.mark.parametrize("sides", [lambda x: x.chunk(2, -1), lambda x: (x[..., ::2], x[..., 1::2])])
def test_a_gate_over_one_weight(sides):
    def gated(a, w, bias):
        gate, up = sides(F.linear(a, w, bias))
        return F.silu(gate) * up

    assert said(gated, (2, 3, 5), (12, 5), (12,), dtype=torch.float16) == ["silu(gate + bias) * (up + bias2)"]


def test_products_of_different_inputs_are_no_gate():
    found = said(lambda a, b, v, w: F.silu(a @ v) * (b @ w), (4, 5), (4, 5), (5, 6), (5, 6))
    assert found == ["silu(y) * x"]


def test_a_product_does_not_wait_for_one_that_it_feeds():
    assert said(lambda a, w: (x := a @ w).relu() @ w + x, (4, 5), (5, 5)) == ["x, relu(x)", "x + y"]


@pytest.mark.parametrize(
    ("epilogue", "wanted"),
    [
        (lambda x, y, z, earlier: x * y + z, "x * y + y2, max(y, y2)"),
        (lambda x, y, z, earlier: x * y, "x * y"),
        (lambda x, y, z, earlier: x * y + z + earlier[0], "x * y + y2 + c"),
    ],
)
def test_a_factor_is_made_again_where_its_operands_are_read_and_its_reader_can_wait(epilogue, wanted):
    def both(a, y, z):
        earlier = a.T @ torch.maximum(y, z)
        return earlier, epilogue(a @ a, y, z, earlier)

    inputs = torch.randn(3, 4, 4).unbind()
    module, notes = fuse(both, *map(torch.clone, inputs), remade=torch.ops.aten.maximum.default)
    torch.testing.assert_close(module(*inputs)[0], both(*inputs))
    assert [note.expression for note in notes if not note.reason] == [wanted]


@pytest.mark.parametrize(("cube", "is_named"), [(0.044715, True), (0.0447, False)])
def test_the_gradient_of_a_gelu_that_was_written_out(cube, is_named):
    def gradient(a, w, y):
        x, t = a @ w, torch.tanh(0.7978845608 * (y + cube * y**3))
        return 0.5 * x * (1 + t) + x * 0.5 * y * (1 - t * t) * 0.7978845608 * (1 + 3 * cube * y * y)

    assert (said(gradient, (6, 5), (5, 6), (6, 6)) == ["x * dgelu(y)"]) == is_named


def test_float64_is_left_with_its_reason():
    _, (note,) = fuse(lambda a: (a @ a).relu(), torch.eye(3).double())
    assert "float64" in note.reason


def wander(seed, a, w, pool):
    """Random steps from a product. Many sizes are equal or 1, so that a confusion of axes raises no error."""
    random, x = Random(seed), F.linear(a, w)

    def beside(*last):
        sizes = [random.choice([size, 1]) for size in x.shape]
        return pool[tuple(map(slice, [*sizes[:-1], *(last or sizes[-1:])]))].clone()

    x = x.unflatten(-1, (-1, 2 * random.choice([1, 2])))
    steps = [
        lambda axis: x * beside() + beside(),
        lambda axis: x.transpose(axis, random.randrange(4)),
        lambda axis: x.reshape(x.shape[::-1]),
        lambda axis: x.softmax(axis),
        lambda axis: x - x.amax(axis, keepdim=True),
        lambda axis: x.sum(axis).unsqueeze(-1),
        lambda axis: F.layer_norm(x, x.shape[-1:], eps=0.5),
        lambda axis: x * beside(x.shape[-1]) + rotate_half(x) * beside(x.shape[-1]) if x.shape[-1] > 1 else x,
    ]
    for _ in range(4):
        x = random.choice(steps)(random.choice([0, 1, 2, 3, 3, 3]))
    return x


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_keep_their_values(seed):
    torch.manual_seed(seed)
    inputs = torch.randn([(1, 1, 3), (2, 2, 3), (1, 4, 3)][seed % 3]), torch.randn(4, 3), torch.randn(4, 4, 4, 4)
    module, _ = fuse(partial(wander, seed), *inputs)
    torch.testing.assert_close(module(*inputs)[0], wander(seed, *inputs), atol=1e-5, rtol=1e-4)


def test_a_norm_of_one_row():
    assert said(lambda x: x / (x.square().mean(-1, keepdim=True) + 0.5).sqrt(), (1, 1, 6)) == ["rms_norm(x, 0.5)"]


def rms(h):
    wide = h.to(torch.promote_types(h.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def between_products(norm, use, dtype=torch.bfloat16):
    def block(a, v, res, g, w):
        return use(norm(a @ v + res, g), w)

    return said(block, (2, 8, 8), (8, 16), (2, 8, 16), (16,), (16, 16), dtype=dtype)


@pytest.mark.parametrize(
    ("norm", "use", "wanted"),
    [
        (lambda h, g: g * rms(h), lambda n, w: F.linear(n, w, w[0]), ["x * r + bias"]),
        (lambda h, g: rms(h) * g, lambda n, w: F.silu(n @ w) * (n @ w.T), ["silu(gate * r) * (up * r)"]),
        (lambda h, g: rms(h) * (1 + g), lambda n, w: torch.mul(*(n @ w).chunk(2, -1)), ["gate * r * (up * r)"]),
        (
            lambda h, g: h / (h * h).mean(-1, True).add(1).sqrt(),
            lambda n, w: torch.cat([n @ w, n @ w.T]),
            ["x * r"] * 2,
        ),
    ],
)
def test_a_norm_moves_into_the_products_around_it(norm, use, wanted):
    first, *rest = between_products(norm, use)
    assert "row_mean(" in first and rest == wanted


@pytest.mark.parametrize(
    ("norm", "use"),
    [
        (lambda h, g: g * rms(h), lambda n, w: n @ w + n),
        (lambda h, g: g * rms(h), lambda n, w: w @ n.view(16, 16)),
        (lambda h, g: g * rms(h), lambda n, w: n @ n.view(16, 16)),
        (lambda h, g: g * rms(h), lambda n, w: n.view(32, 8) @ w[:8]),
        (lambda h, g: rms(h), lambda n, w: torch.cat([n @ w, (n * w[0]) @ w])),
        (lambda h, g: g[:8, None] * rms(h), torch.matmul),
        (lambda h, g: g * rms(h) + g, torch.matmul),
        (lambda h, g: F.layer_norm(h, [16], g), torch.matmul),
        (lambda h, g: g * rms(h.softmax(-1)), torch.matmul),
        (lambda h, g: h * h.pow(4).mean(-1, True).add(1).rsqrt(), torch.matmul),
    ],
)
def test_a_norm_stays_unless_all_its_readers_can_scale_their_rows(norm, use):
    assert not any(re.search(r"x \* r\b", each) for each in between_products(norm, use))


@pytest.mark.parametrize("narrow", [torch.int8, torch.bool, torch.float8_e4m3fn, torch.float16, torch.bfloat16])
def test_a_norm_that_is_quantised_is_scaled_first(narrow):
    found = between_products(lambda h, g: (rms(h) * 4).to(narrow).to(h.dtype), torch.matmul, torch.float32)
    assert not any(re.search(r"x \* r\b", each) for each in found)


def test_a_norm_keeps_f16_in_range():
    assert "x * r" not in between_products(lambda h, g: rms(h * 1000) * 100, torch.matmul, torch.float16)


@pytest.mark.parametrize(
    ("after", "wanted"),
    [
        (lambda x, y, spare: F.gelu(x + y), "gelu_erf(x + y)"),
        (lambda x, y, spare: torch.mul(*x.chunk(2, -1)), "gate * up"),
        (lambda x, y, spare: x.masked_fill(spare, 0).tanh() * y, "tanh(0 if r else x) * y"),
        (lambda x, y, spare: x.masked_fill(spare, 0).sigmoid(), None),
        (lambda x, y, spare: x.masked_fill(spare, 0) + y, None),
        (lambda x, y, spare: x.masked_fill(spare, 1), None),
        (lambda x, y, spare: torch.where(spare, y, x), None),
        (lambda x, y, spare: x * y + 1, None),
        (lambda x, y, spare: torch.where(spare | (x > 0), y, 0), None),
        (lambda x, y, spare: x.sum(0), None),
    ],
)
def test_an_epilogue_follows_experts_only_if_the_rows_past_their_end_may_be_zero(after, wanted):
    def experts(a, w, y, ends):
        return after(grouped(a, w, ends), y, torch.arange(8)[:, None] >= ends[-1])

    inputs = [torch.randn(each).bfloat16() for each in ((8, 8), (2, 8, 16), (8, 16))] + [torch.tensor([3, 8]).int()]
    module, notes = fuse(experts, *inputs)
    assert [each.expression for each in notes if each.kind == "linear"] == [wanted] * bool(wanted)
    assert_as_near_as_eager(lambda *given: module(*given)[0], experts, *inputs)


def test_a_gate_over_two_weights_needs_the_same_ends():
    def gated(a, w, v, ends, others):
        return grouped(a, w, ends).relu() * grouped(a, v, ends if others is None else others)

    inputs = [torch.randn(each).bfloat16() for each in ((8, 8), (2, 8, 8), (2, 8, 8))] + [torch.tensor([3, 8]).int()]
    for others in (None, torch.tensor([5, 8]).int()):
        assert ("relu(gate) * up" in [each.expression for each in fuse(gated, *inputs, others)[1]]) == (others is None)


def on_gpu(monkeypatch, function, *shapes, major=9, dtype=torch.bfloat16, may_copy=False):
    properties = SimpleNamespace(major=major, total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with FakeTensorMode():
        inputs = [torch.empty(each, dtype=dtype, device="cuda") for each in shapes]
    module, notes = fuse(function, *inputs)
    copies = {torch.ops.aten.cat.default, torch.ops.aten.clone.default} & {node.target for node in module.graph.nodes}
    assert may_copy or not copies
    return [note.reason or note.expression for note in notes]


def test_a_gpu_takes_only_what_should_win(monkeypatch):
    def gate(a, v, w):
        return F.silu(F.linear(a, v)) * F.linear(a, w)

    decided, weight = partial(on_gpu, monkeypatch), (14336, 4096)
    for rows in (1, 64, 8192):
        assert decided(gate, (rows, 4096), weight, weight) == ["silu(gate) * up"]
    assert decided(lambda a, w: (a.t() @ w).relu(), (4096, 512), (4096, 1024)) == ["relu(x)"]
    assert "Hopper" in decided(gate, (8192, 4096), weight, weight, major=8)[1]
    assert "16-bit" in decided(gate, (8192, 4096), weight, weight, dtype=torch.float32)[1]
    assert "16 bytes" in decided(lambda a, w: F.linear(a, w).relu(), (8192, 4095), (4096, 4095))[0]
    assert decided(F.linear, (8192, 4096), (4096, 4096)) == ["nothing that the language can say follows it"]
    assert decided(F.linear, (8192, 4096), (128256, 4096)) == ["x"]  # in so many waves, the overlapped stores win


@pytest.mark.parametrize(
    ("head", "width", "is_taken"), [(128, 128, True), (96, 96, False), (96, 32, True), (48, 32, False)]
)
def test_a_gpu_takes_rope_only_where_a_tile_holds_its_pairs(monkeypatch, head, width, is_taken):
    def turned(a, w, cos, sin):
        cos, sin = (torch.cat([each, each], -1) for each in (cos, sin))
        x = F.linear(a, w).unflatten(-1, (-1, head))
        x, *rest = x.split([width, head - width], -1) if width < head else [x]
        first, second = x.chunk(2, -1)
        return torch.cat([x * cos + torch.cat([-second, first], -1) * sin, *rest], -1)

    first = on_gpu(monkeypatch, turned, (8192, 3072), (3072, 3072), *[(8192, 1, width // 2)] * 2, may_copy=True)[0]
    assert "rope(" in first if is_taken else "would not pay" in first


def test_a_gpu_takes_gated_experts_unless_their_sides_alternate_in_memory(monkeypatch):
    def decided(turn, sides, *weight):
        def gated(a, w, ends):
            return torch.mul(*sides(grouped(a, turn(w), ends.int())))

        return on_gpu(monkeypatch, gated, (8192, 4096), (8, *weight), (8,))[0]

    assert decided(lambda w: w.transpose(1, 2), lambda x: x.chunk(2, -1), 28672, 4096) == "gate * up"
    assert "16 bytes" in decided(
        lambda w: w, lambda x: [torch.ops.aten.slice(x, 1, n, None, 2) for n in (0, 1)], 4096, 28672
    )


def test_a_gpu_leaves_a_product_that_its_tiles_fit_badly(monkeypatch):
    def residual(a, w, r):
        return F.linear(a, w) + r

    def transposed(a, w, r):  # which no trimmed tile takes
        return a @ w + r

    assert on_gpu(monkeypatch, residual, (2304, 4096), (1024, 4096), (2304, 1024)) == ["x + y"]
    assert on_gpu(monkeypatch, transposed, (2048, 4096), (4096, 1024), (2048, 1024)) == ["x + y"]
    assert "would not pay" in on_gpu(monkeypatch, transposed, (2304, 4096), (4096, 1024), (2304, 1024))[0]


def test_a_bare_product_is_taken_where_it_is_the_faster(monkeypatch):
    monkeypatch.setattr(gains, "extra_time", lambda work: 1e-3 if work.m > 64 else -1e-6)
    assert on_gpu(monkeypatch, F.linear, (64, 768), (3072, 768)) == ["x"]
    assert on_gpu(monkeypatch, F.linear, (64, 768), (3072, 768), (3072,)) == ["x + bias"]
    assert "nothing that" in on_gpu(monkeypatch, F.linear, (65, 768), (3072, 768))[0]
    assert "would not pay" in on_gpu(monkeypatch, lambda a, w: F.linear(a, w).relu(), (65, 768), (3072, 768))[0]


def test_a_norm_moves_for_all_its_readers_or_for_none(monkeypatch):
    def block(a, v, w, narrow):
        n = rms(F.linear(a, v) + a)
        return F.linear(n, w), F.linear(n, narrow).cumsum(0)

    def moved(rows):
        return sum("x * r" in each for each in on_gpu(monkeypatch, block, *[(4096, 4096)] * 3, (rows, 4096)))

    assert (moved(64), moved(63)) == (2, 0)
