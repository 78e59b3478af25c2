"""The pass over Dynamo's graph: the masks and repeated heads that it removes, and their near misses."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from wavesmith.torch.models.attention import simplify_attention

from .small_models import repeated, traced_mask

CAUSAL, NONE, LEFT = "attn_mask=None, is_causal=True", "attn_mask=None", ""


def simplified(function):
    """It runs Dynamo's graph as it is, and lists what was said of each graph."""
    said = []

    def backend(module, _):
        said.append(" ".join(note.expression for note in simplify_attention(module)))
        return module.forward

    def checked(*inputs):
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
        return said

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    return checked


def heads(length):
    return torch.randn(3, 2, length, 8)


def of_any_length(length, **limits):
    torch._dynamo.mark_dynamic(x := heads(length), 2, **limits)
    return x


def masked(mask):
    def attend(x):
        positions = torch.arange(x.shape[2], device=x.device)  # Dynamo does not always heed the default device
        return F.scaled_dot_product_attention(x, x.cos(), x.sin(), mask(positions, x))

    return simplified(attend)


def ones(x):
    return torch.ones(x.shape[2], x.shape[2], dtype=torch.bool, device=x.device)


def assigned(_, x):
    mask = ones(x).tril()
    mask[0] = True
    return mask


def filled_through_a_view(_, x):
    mask = ones(x).tril()
    mask[0].fill_(True)
    return mask


@pytest.mark.parametrize(
    ("mask", "wanted"),
    [
        (lambda n, x: traced_mask(n, 3), CAUSAL),
        (lambda n, x: ones(x).tril(), CAUSAL),
        (lambda n, x: ~(n[:, None] + 1 <= n), CAUSAL),
        (lambda n, x: x.new_full(ones(x).shape, -torch.inf).triu(1), CAUSAL),
        (lambda n, x: torch.where(n[:, None] < n, torch.finfo(x.dtype).min, 0.0), CAUSAL),
        (lambda n, x: (n >= 0)[None] if x.is_cuda else (n >= 0)[:, None], NONE),
        (lambda n, x: ones(x).tril(1), LEFT),
        (lambda n, x: ones(x).triu(), LEFT),
        (lambda n, x: n[:, None] == n, LEFT),
        (lambda n, x: ones(x).tril().float(), LEFT),
        (lambda n, x: torch.where(n[:, None] < n, -3.0, 0.0), LEFT),
        (lambda n, x: ones(x).tril() | (n < 2), LEFT),
        (lambda n, x: n <= n[:, None] + torch.arange(2, device=x.device)[:, None, None], LEFT),
        (lambda n, x: (n + 125).to(torch.int8) <= (n + 125).to(torch.int8)[:, None], LEFT),
        (lambda n, x: traced_mask(n % 4, 3), LEFT),
        (lambda n, x: traced_mask(torch.cat([n[:1] - 2, n[1:]]), 3), LEFT),
        (lambda n, x: ones(x).tril() & (x[0, 0, :, 0] > -1), LEFT),
        (assigned, LEFT),
        (filled_through_a_view, LEFT),
    ],
)
def test_only_a_mask_that_is_proved_goes(device, mask, wanted):
    assert masked(mask)(heads(7)) == [wanted]


def test_a_window_is_causal_while_the_sequence_fits_it():
    attend = masked(lambda n, x: traced_mask(n, 3) & (n > n[:, None] - 6))
    for length in (4, 6, 7, 9, 3):
        said = attend(of_any_length(length))
    assert said == [CAUSAL, LEFT]
    assert attend(heads(1))[-1] == NONE
    assert masked(lambda n, x: ones(x).tril().triu(-5))(of_any_length(4, min=2, max=9)) == [LEFT]


def test_checkpointed_blocks_are_each_given_their_own_mask():
    def block(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    def model(x):
        for mask in (ones(x).tril(), ones(x).triu(), ones(x)):
            x = checkpoint(block, x, mask, use_reentrant=False)
        return x

    assert simplified(model)(heads(7).requires_grad_()) == [f"{CAUSAL} {LEFT} {NONE}"]


@pytest.mark.parametrize(("offset", "wanted"), [(6, NONE), (5, LEFT), (0, LEFT)])
def test_one_query_after_a_cache(offset, wanted):
    def decode(q, k):
        return F.scaled_dot_product_attention(q, k, k, torch.arange(7) <= torch.arange(1)[:, None] + offset)

    assert simplified(decode)(heads(1), heads(7)) == [wanted]


@pytest.mark.parametrize(
    ("repeat", "is_shared"),
    [
        (repeated, True),
        (lambda x: x.repeat_interleave(2, 1), True),
        (lambda x: x.repeat(1, 2, 1, 1), False),
        (lambda x: x[:, None].expand(3, 2, 2, -1, 8).flatten(1, 2), False),
        (lambda x: x[:, [1, 0], None].expand(3, 2, 2, -1, 8).flatten(1, 2), False),
        (torch.no_grad()(repeated), False),
        (lambda x: (repeated(x), x.mul_(2))[0], False),
    ],
)
def test_repeated_heads_are_shared(repeat, is_shared):
    def attend(q, x):
        return F.scaled_dot_product_attention(q, repeat(x.cos()), repeat(x.sin()))

    assert simplified(attend)(torch.randn(3, 4, 5, 8), heads(7).requires_grad_()) == ["enable_gqa=True" * is_shared]
