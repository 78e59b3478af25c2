"""Counts a match's bytes and FLOPs for gains.py."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from wavesmith.language.shapes import COLUMN, ROW
from wavesmith.torch.gpu.tiles import holds_pairs
from wavesmith.torch.models import gains
from wavesmith.torch.models.gains import Work
from wavesmith.torch.models.nodes import count, is_one, shape, value
from wavesmith.torch.models.products import Match, is_strided_once
from wavesmith.torch.models.regions import Region
from wavesmith.torch.models.steps import Kind, Part, Step

ALIGNMENT = 16  # bytes
_FEWEST_TURNED = 16  # features. Hopper's kernel takes no fewer


def work_of(match: Match) -> Work:
    lifted, region = match.lifted, match.lifted.region
    m, n = map(count, region.frame)
    spread = [each.part.node for each in lifted.operands.values() if each.is_spread]
    work = Work(
        m,
        n,
        read=len(lifted.read),
        written=len(lifted.written),
        copied_bytes=2 * sum(m * n * value(each).itemsize for each in spread),
    )
    return _with_product(work, match) if match.products else work


def _with_product(work: Work, match: Match) -> Work:
    lifted, region, first = match.lifted, match.lifted.region, match.products[0]
    factors = [first.a, *(each.b for each in match.products)]
    copied = [each for each in factors if not is_strided_once(each)]
    is_transposed = is_one(value(first.b).stride(-1))
    is_scattered = lifted.interleaved and is_transposed  # neither axis of a side is contiguous
    saved = launches = 0
    if any(not step.is_view for step in region.steps.values()):  # cuBLAS adds a bias itself
        # A fused product is not read back, nor written unless it is kept. A result may have to be read back instead.
        saved = sum(size_of(each) * (1 if each in lifted.results else 2) for each in region.sources)
        extents = {region.lays[each].extent for each in lifted.results}
        again = [each for each in lifted.written if region.is_read_again(each)]
        saved += ((COLUMN in extents) + len(region.carried)) * size_of(region.sources[0]) - sum(map(size_of, again))
        finishes = ROW in extents  # a small kernel adds a row's partial sums
        launches = len(match.products) + len(region.carried) - bool(again) - finishes
    return work._replace(
        k=count(shape(first.a)[1]),
        itemsize=value(first.a).itemsize,
        is_gated=len(region.sources) > 1,
        is_transposed=is_transposed,
        is_grouped=bool(first.ends),
        has_aligned_factors=all(_is_aligned(each) for each in factors if each not in copied) and not is_scattered,
        has_aligned_results=all(work.n * value(each).itemsize % ALIGNMENT == 0 for each in lifted.written),
        saved_bytes=saved,
        saved_launches=launches,
        copied_bytes=work.copied_bytes + 2 * sum(map(size_of, copied)) + copied_for_turns(region),
    )


def copied_for_turns(region: Region) -> int:
    """A linear whose tiles cannot keep rope's pairs together writes its product in f32, and reads it back."""
    turns = [step for step in region.steps.values() if step.kind is Kind.TURN]
    return 2 * 4 * count(*region.frame) * (not all(map(_is_tiled, turns)))


def _is_tiled(turn: Step) -> bool:
    table = turn.operands[1]
    assert isinstance(table, Part)
    turned = 2 * (len(range(*table.columns)) if table.columns else count(shape(table.node)[-1]))
    return turned >= _FEWEST_TURNED and holds_pairs(turned, count(shape(turn.inputs[0])[-1]))


def best(found: Sequence[Match]) -> Match:
    return found[0] if takes_all(found[0].seed) else max(found, key=lambda each: gains.gain(work_of(each)))


def objection(node: Node, works: Sequence[Work], instead: Sequence[Work] = ()) -> str | None:
    """On the node's device."""
    return None if takes_all(node) else gains.objection(works, instead, is_hopper=_is_hopper(value(node).device))


def objection_to_waiting(mask: Node, attention_flops: float) -> str | None:
    is_worth_it = takes_all(mask) or gains.is_worth_a_wait(attention_flops)
    return None if is_worth_it else "to wait for the GPU and look at it would take longer than that can save"


def takes_all(node: Node) -> bool:
    """The CPU path is there to be tested."""
    return value(node).device.type == "cpu"


def size_of(node: Node) -> int:
    return count(*shape(node)) * value(node).itemsize


def share_of_memory(node: Node) -> float:
    device = value(node).device
    return size_of(node) / torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def _is_aligned(matrix: Node) -> bool:
    own = value(matrix)
    steps = [count(stride) for size, stride in zip(own.shape, own.stride(), strict=True) if not is_one(size)]
    starts = [count(own.storage_offset()), *(each for each in steps if each != 1)]
    return 0 not in steps and all(each * own.itemsize % ALIGNMENT == 0 for each in starts)


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_properties(device).major == 9
