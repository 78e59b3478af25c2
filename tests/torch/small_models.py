"""Small transformers, written as people write them, and a way to hold any result to eager PyTorch's accuracy."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEAD, INNER = 50, 16, 8, 24


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def repeated(x):
    batch, count, length, head = x.shape
    return x[:, :, None].expand(batch, count, 2, length, head).reshape(batch, 2 * count, length, head)


def traced_mask(positions, batch):
    """Causal within each of the sequences that are packed in a row. A new one starts where the positions jump."""
    order = torch.arange(positions.shape[0], device=positions.device)
    rows = torch.arange(batch, device=positions.device)[:, None, None, None]
    positions, queries, keys = positions.expand(batch, -1), order[:, None], order[None, :]
    sequences = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return (keys <= queries) & (sequences[rows, queries] == sequences[rows, keys])


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.one(x)) * self.two(x))


class Llama(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.mlp = nn.Embedding(WORDS, WIDTH), Norm(), Gated()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, n, bias=False) for n in (WIDTH, HEAD, HEAD, WIDTH))
        self.register_buffer("speeds", 0.5 ** torch.arange(HEAD // 2), persistent=False)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        angles = torch.arange(tokens.shape[1])[:, None] * self.speeds
        angles = torch.cat([angles, angles], -1)
        q, k = (each * angles.cos() + rotate_half(each) * angles.sin() for each in map(heads, (self.q(x), self.k(x))))
        mask = traced_mask(torch.arange(tokens.shape[1]), tokens.shape[0])
        x = x + self.o(attend(q, repeated(k), repeated(heads(self.v(x))), attn_mask=mask))
        x = x + self.mlp(self.norm(x))
        logits = F.linear(x, self.embedding.weight)[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")


class Gpt(nn.Module):
    """Its weights are [K, N], and it writes gelu out."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        shapes = [(WIDTH, INNER), (INNER,), (INNER, WIDTH), (WIDTH,)]
        self.up, self.up_bias, self.down, self.down_bias = (nn.Parameter(torch.randn(each) / 4) for each in shapes)

    def forward(self, x):
        h = torch.addmm(self.up_bias, self.norm(x).flatten(0, 1), self.up)
        h = 0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * torch.pow(h, 3.0))))
        return x + torch.addmm(self.down_bias, h, self.down).view_as(x)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.down(F.gelu(self.up(x))) + x)


class Experts(nn.Module):
    """Each takes the tokens that choose it, so their sizes depend on data."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2, bias=False), nn.ModuleList([Gated(), Gated()])

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            total.index_add_(0, rows, expert(x[rows]) * weights[rows, None])
        return total


def grouped(a, w, ends):
    """Float64, which PyTorch's kernel refuses, is multiplied by every expert. Its rows past the last end are 0."""
    if a.dtype is not torch.float64:
        return torch._grouped_mm(a, w, ends)
    rows = torch.arange(len(a), device=a.device)[:, None]
    return ((a @ w) * ((rows < ends[:, None, None]) & (rows >= F.pad(ends, [1, -1])[:, None, None]))).sum(0)


def outcome(function, inputs, parameters=()):
    """The results, and the gradients of a fixed random sum of them."""
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    moving = [each for each in results if each.requires_grad]
    leaves = [each for each in (*inputs, *parameters) if each.requires_grad]
    generator = torch.Generator("cpu").manual_seed(0)
    weights = [torch.randn(each.shape, generator=generator, device="cpu").bfloat16().to(each) for each in moving]
    return [each.detach() for each in (*results, *(torch.autograd.grad(moving, leaves, weights) if moving else ()))]


def assert_as_near_as_eager(compiled, model, *inputs):
    """To float64, by norm. The slack is for chance, since both round."""
    is_module = isinstance(model, nn.Module)
    wide = copy.deepcopy(model).double() if is_module else model
    own, wide_own = (list(each.parameters()) if is_module else () for each in (model, wide))
    truth = outcome(wide, [each.double() if each.is_floating_point() else each for each in inputs], wide_own)
    theirs = outcome(model.forward if is_module else model, inputs, own)
    for number, (got, eager, wanted) in enumerate(zip(outcome(compiled, inputs, own), theirs, truth, strict=True)):
        assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
        if got.is_floating_point():
            floor = torch.finfo(got.dtype).eps * wanted.norm() / 2
            assert (got - wanted).norm() <= 1.5 * (eager - wanted).norm() + floor, number
        else:
            assert torch.equal(got, eager)
