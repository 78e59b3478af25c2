"""The ways in which a matrix product can start a region: alone, or as the two sides of a gate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from torch.fx import Node

from wavesmith.language.shapes import COLUMN, ELEMENT, ROW
from wavesmith.torch.models import terms
from wavesmith.torch.models.clearing import may_be_cleared
from wavesmith.torch.models.editing import Editor
from wavesmith.torch.models.frames import Lay, plain
from wavesmith.torch.models.gains import MOST_READ, MOST_WRITTEN
from wavesmith.torch.models.lifting import Lifted, Read, Source, lift
from wavesmith.torch.models.nodes import (
    FLOATS,
    GROUPED,
    RESHAPES,
    SPLITS,
    Size,
    arguments,
    aten,
    columns_of,
    hint,
    is_one,
    is_remade,
    is_tensor,
    same_shape,
    shape,
    unshaped,
    value,
)
from wavesmith.torch.models.regions import Flow, Region, followers, grow, is_ready
from wavesmith.torch.models.steps import Kind, Part


class Product(NamedTuple):
    node: Node
    a: Node  # [M, K]
    b: Node  # [K, N], or [E, K, N] for experts
    bias: Node | None
    scale: Node | None = None  # [M, 1], applied before the bias
    ends: Node | None = None  # of each expert's rows

    @property
    def lay(self) -> Lay:
        return plain(shape(self.node))

    def source(self, name: str, lay: Lay | None = None, columns: tuple[int, int, int] | None = None) -> Source:
        def say(read: Read) -> terms.Term:
            x = terms.name(name, ELEMENT)
            if self.scale:
                x = terms.term("*", x, read(Part(self.scale), self.lay))
            return terms.term("+", x, read(Part(self.bias, "bias", columns), lay or self.lay)) if self.bias else x

        return say


def read_product(node: Node) -> Product | None:
    if node.target is aten.mm.default:
        return Product(node, node.args[0], node.args[1], None)
    if node.target is aten.addmm.default and arguments(node)["alpha"] == arguments(node)["beta"] == 1:
        return Product(node, node.args[1], node.args[2], node.args[0])
    return None


def read_grouped(node: Node) -> Product | None:
    """Only where experts share out the rows."""
    if node.target is not GROUPED:
        return None
    a, b, ends, bias, _ = arguments(node).values()
    is_plain = (len(shape(a)), len(shape(b))) == (2, 3) and not bias and value(node).dtype is value(a).dtype
    return Product(node, a, b, None, ends=ends) if is_plain else None


def product_at(flow: Flow, node: Node) -> Product | None:
    """As an operator would make it."""
    product = read_product(node) or read_grouped(node)
    if product and node in flow.scaled:
        return product._replace(a=flow.scaled[node][0], scale=flow.scaled[node][1])
    return product


def unfit(product: Product) -> str | None:
    if not all(is_tensor(each, FLOATS) for each in (product.node, product.a, product.b, product.bias) if each):
        return f"only f32, bf16 and f16 are fused, and it is {str(value(product.node).dtype).removeprefix('torch.')}"
    return unfit_sizes((*shape(product.a), *shape(product.b)), shape(product.b)[-1:])


def unfit_sizes(sizes: Sequence[Size], columns: Sequence[Size]) -> str | None:
    if any(hint(size) is None for size in sizes):
        return "its size depends on data"
    return "it is empty, or has one column" if 0 in map(hint, sizes) or is_one(*columns) else None


def is_strided_once(matrix: Node) -> bool:
    """Whether either axis is contiguous, which is all that the kernels ask of a factor."""
    return any(map(is_one, value(matrix).stride()[-2:]))


def oriented(node: Node, is_transposed: bool = False) -> tuple[Node, bool]:
    """The matrix behind its transposes, and whether those come to one."""
    if node.target is aten.permute.default:
        return oriented(node.args[0], is_transposed != (list(node.args[1]) == [1, 0]))
    return oriented(node.args[0], is_transposed) if node.target is aten.alias.default else (node, is_transposed)


@dataclass(frozen=True)
class Match:
    lifted: Lifted
    products: tuple[Product, ...] = ()  # two are the sides of a gate

    @property
    def seed(self) -> Node:
        return self.lifted.region.sources[0]

    @property
    def is_bare(self) -> bool:
        return self.lifted.text == "x" and value(self.lifted.written[0]).dtype is value(self.seed).dtype

    def factors(self, editor: Editor) -> list[Node]:
        weights = [editor.permuted(each.b, (0, 2, 1) if each.ends else (1, 0)) for each in self.products]
        found = [*(each.a for each in self.products[:1]), *weights]
        ends = [each.ends for each in self.products[:1] if each.ends]
        return [each if is_strided_once(each) else editor.dense(each) for each in found] + ends


def matches(flow: Flow, product: Product) -> Iterator[Match]:
    """The one that says most comes first. If nothing follows the product, the only one is bare."""
    if not product.ends:
        yield from _matches(flow, product)
        return
    sources = {product.node: product.source("x")}
    bare = lift(grow(flow, {product.node: product.lay}, product.node).only(()), sources, multiplies=True)
    for match in (*_matches(flow, product), Match(bare, (product,))):
        if all(may_be_cleared(each) for each in match.lifted.results.values()):
            yield replace(match, lifted=replace(match.lifted, grouped=True))


def _matches(flow: Flow, product: Product) -> Iterator[Match]:
    lays, sources = {product.node: product.lay}, {product.node: product.source("x")}
    alone = epilogue(flow, lays, sources, product.node)
    yield from _of_halves(flow, product)
    for operand in alone.operands.values():
        yield from _of_two_weights(flow, product_at(flow, unshaped(operand.part.node)), product)
    yield from (Match(each, (product,)) for each in _carrying(alone, sources))
    yield Match(alone, (product,))
    if any(alone.region.lays[each].extent == COLUMN for each in alone.results):
        yield Match(_lifted(alone.region.without_column_sums(), sources), (product,))


def epilogue(flow: Flow, lays: dict[Node, Lay], sources: dict[Node, Source], place: Node) -> Lifted:
    """It takes all the reductions along rows that follow, or none: a norm is better left whole."""
    region = grow(flow, lays, place).without_last_copies()
    if not takes_one_pass(lift(region, sources, multiplies=True)):
        region = grow(flow, lays, place, folds_rows=False).without_last_copies()
    return _lifted(region, sources)


def _lifted(region: Region, sources: dict[Node, Source]) -> Lifted:
    """Where it would read too many matrices, their sum is left to the epilogues of the products that make them."""
    region = region.with_least_stored()
    lifted = lift(region, sources, multiplies=True)
    if len(lifted.read) <= MOST_READ:
        return lifted
    sums = [each for step in region.steps.values() for each in step.inputs if each.target is aten.add.Tensor]
    return min(lifted, lift(region, sources, multiplies=True, given=sums), key=lambda each: len(each.read))


def _carrying(lifted: Lifted, sources: dict[Node, Source]) -> Iterator[Lifted]:
    """With one more result: a factor of other products that is being made again from matrices which it reads anyway."""
    region, last = lifted.region, max(lifted.region.lays)
    for operand in lifted.read if len(lifted.written) < MOST_WRITTEN else ():
        for node in filter(is_remade, followers(operand.part.node, last)):
            step, lay, later = region.flow.step(node), operand.lay, followers(node, last)
            is_alike = list(lay.order) == sorted(lay.order) and same_shape(shape(node), lay.rows + lay.columns)
            if not (step and step.kind in (Kind.COPY, Kind.POINTWISE) and is_alike) or node in region.lays:
                continue
            is_crossed = any(min(node, region.place) < each < last for each in region.flow.mutations)
            can_wait = not is_crossed and region.lays.keys().isdisjoint(later)
            if can_wait and is_ready(node, region.place, region.lays):
                found = lift(replace(region, lays=region.lays | {node: lay}), sources, lifted.multiplies, lifted.given)
                if len(found.read) == len(lifted.read) and node in found.results:
                    yield found
                    return


def takes_one_pass(lifted: Lifted) -> bool:
    """A tile sees part of a row. So it can give a row's reductions, but cannot use them."""
    return all(each.depth <= (lifted.region.lays[node].extent == ROW) for node, each in lifted.results.items())


def _of_two_weights(flow: Flow, gate: Product | None, up: Product) -> Iterator[Match]:
    if not (gate and gate.node < up.node and unshaped(gate.a) is unshaped(up.a) and gate.scale is up.scale):
        return
    if not (gate.ends is up.ends and same_shape(shape(gate.a), shape(up.a)) and same_shape(shape(gate.b), shape(up.b))):
        return
    if all(is_ready(each, gate.node, [gate.node]) for each in up.node.all_input_nodes):
        pair = dict(zip(terms.GATED, (gate, up), strict=True))
        sources = {each.node: each.source(name) for name, each in pair.items()}
        lifted = epilogue(flow, dict.fromkeys(sources, up.lay), sources, gate.node)
        yield Match(replace(lifted, apart=True), (gate, up))


def _of_halves(flow: Flow, product: Product) -> Iterator[Match]:
    if sides := halves(product):
        lay = plain(shape(next(iter(sides))))
        named = zip(terms.GATED, sides.items(), strict=True)
        sources = {side: product.source(name, lay, (own.start, own.stop, own.step)) for name, (side, own) in named}
        lifted = epilogue(flow, dict.fromkeys(sources, lay), sources, product.node)
        if not set(sources) <= set(lifted.results):
            yield Match(replace(lifted, interleaved=all(own.step == 2 for own in sides.values())), (product,))


def halves(product: Product) -> dict[Node, range]:
    """Empty unless it is read in two halves, or as its even and odd columns."""
    parts = parts_of(product)
    widths = [len(columns) for columns in parts.values()]
    return parts if len(widths) == 2 and widths[0] == widths[1] > 1 else {}


def parts_of(product: Product) -> dict[Node, range]:
    """With their columns, in order. Empty unless they alone read it, and each column is in one of them."""
    whole, n = product.node, shape(product.node)[1]
    while len(whole.users) == 1 and next(iter(whole.users)).target in RESHAPES:
        whole = next(iter(whole.users))
    has_flat_bias = product.bias is None or same_shape(shape(product.bias), [n])
    if not (isinstance(n, int) and has_flat_bias and same_shape(shape(whole)[-1:], [n])):
        return {}
    parts = [part for user in whole.users for part in (user.users if user.target in SPLITS else [user])]
    found = {part: columns for part in parts if (columns := columns_of(part, n))}
    if len(found) < max(len(parts), 2) or list(range(n)) != sorted(chain(*found.values())):
        return {}
    return dict(sorted(found.items(), key=lambda each: each[1].start))
