"""The part of a graph that one operator can do: all that follows from a product or a matrix, element by element."""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from torch.fx import Graph, Node

from wavesmith.language.shapes import COLUMN, ELEMENT, ROW
from wavesmith.torch.models.frames import Frame, Lay
from wavesmith.torch.models.nodes import is_light, mutates, readers, value
from wavesmith.torch.models.rotary import read_turn
from wavesmith.torch.models.steps import Kind, Part, Step, read_step

_MOST_MEMBERS = 160


class Flow:
    """A graph as steps. Where a step stands for several nodes, only its result is seen."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mutations = [node for node in graph.nodes if mutates(node)]
        self.scaled: dict[Node, tuple[Node, Node]] = {}  # products whose a is another matrix times a row vector
        self.tables: dict[tuple[object, ...], Node] = {}  # as operators take them, for every layer to share
        self._turns: dict[Node, Step] = {}
        self._results: dict[Node, Node] = {}
        for node in reversed(graph.nodes):  # a turn of whole heads comes before that of their first features
            turn = None if node in self._results else read_turn(node)
            if turn and not any(each in self._turns or each in self._results for each in turn.interior):
                self._turns[node] = turn
                self._results |= dict.fromkeys(turn.interior, node)

    def step(self, node: Node) -> Step | None:
        return None if node in self._results else self._turns.get(node) or read_step(node)

    def users(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            moments = [each for each in user.users if (step := self.step(each)) and step.interior == (user,)]
            yield from moments or [self._results.get(user, user)]

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        for node, turn in self._turns.items():
            if old in turn.inputs:
                self._turns[node] = replace(turn, operands=tuple(_with(each, old, new) for each in turn.operands))


def _with(operand: Node | Part | float, old: Node, new: Node) -> Node | Part | float:
    if isinstance(operand, Part):
        return operand._replace(node=new) if operand.node is old else operand
    return new if operand is old else operand


@dataclass(frozen=True)
class Region:
    flow: Flow
    frame: Frame
    sources: tuple[Node, ...]
    lays: dict[Node, Lay]  # of the sources, and then of the steps, in order
    place: Node  # the operator goes before it

    @cached_property
    def steps(self) -> dict[Node, Step]:
        return {node: step for node in self.lays if node not in self.sources and (step := self.flow.step(node))}

    @cached_property
    def needed(self) -> dict[Node, list[Node]]:
        """The values that something outside uses, directly or through views, with those users."""
        found: dict[Node, list[Node]] = {}
        for node in self.lays:
            if outside := [user for user in self.flow.users(node) if user not in self.lays]:
                found.setdefault(self.viewed(node), []).extend(outside)
        return {node: found[node] for node in self.lays if node in found}

    @cached_property
    def carried(self) -> list[Node]:
        """The steps that follow from its operands alone."""
        return [node for node, step in self.steps.items() if not any(each in self.lays for each in step.inputs)]

    def viewed(self, node: Node) -> Node:
        while node in self.steps and self.steps[node].is_view:
            node = self.steps[node].inputs[0]
        return node

    def is_read_again(self, node: Node) -> bool:
        """By a kernel that PyTorch's compiler writes."""
        return any(is_light(each) for user in self.needed.get(node, ()) for each in readers(user))

    def is_only_returned(self, node: Node) -> bool:
        """To the model's caller. No kernel reads it, in this pass or the backward one."""
        output = self.flow.graph.output_node()
        shown = output.meta.get("user_visible_output_idxs", ())
        saved = [each for number, each in enumerate(output.args[0]) if number not in shown and each in self.lays]
        return set(self.needed[node]) == {output} and node not in map(self.viewed, saved)

    def only(self, kept: Collection[Node]) -> "Region":
        """These steps, which must be closed under their inputs, with their views."""
        lays = {node: lay for node, lay in self.lays.items() if self.viewed(node) in (*self.sources, *kept)}
        return replace(self, lays=lays)

    def without_column_sums(self) -> "Region":
        return self.only([node for node in self.steps if self.lays[node].extent != COLUMN])

    def without_last_copies(self) -> "Region":
        """A copy that ends a region would only be a second store of the same value."""
        used: set[Node] = set()
        for node, step in reversed(self.steps.items()):
            is_idle = step.kind is Kind.COPY and value(node).itemsize >= value(step.inputs[0]).itemsize
            if not step.is_view and (node in used or not is_idle):
                used |= {node, *map(self.viewed, step.inputs)}
        return self.only(used)

    def with_least_stored(self) -> "Region":
        """Steps on the way to a kernel of PyTorch's cost nothing there, so they stay only if less is then stored."""
        firm: set[Node] = set()
        work = [node for node, step in self.steps.items() if not step.is_view]
        for node in reversed(work):
            if node in firm or (node in self.needed and not self.is_read_again(node)):
                firm |= {node, *map(self.viewed, self.steps[node].inputs)}
        loose = [node for node in work if node not in firm]
        choices = [self.only({*firm, *loose[:count]}) for count in range(len(loose), -1, -1)]
        return min(choices, key=lambda each: each.stored_bytes)

    @property
    def stored_bytes(self) -> int:
        """For each element."""
        return sum(value(node).itemsize for node in self.needed if self.lays[node].extent == ELEMENT)


def grow(
    flow: Flow,
    sources: dict[Node, Lay],
    place: Node | None,
    *,
    folds_rows: bool = True,
    given: Collection[Node] = (),
) -> Region:
    """With no `place`, the operator goes where the first arithmetic was. `given` nodes are operands in any case.

    A step joins if its other operands are there by then, or can be made there with light work. So no product is
    delayed or hastened, no memory is held for longer, and the graph stays acyclic.
    """
    frame, lays = Frame.of(next(iter(sources.values()))), dict(sources)
    waiting = sorted({user for source in sources for user in flow.users(source)})
    seen = {*sources, *waiting, *given}
    while waiting and len(lays) < _MOST_MEMBERS:
        node = heapq.heappop(waiting)
        step = None if node in given else flow.step(node)
        lay = frame.lay(node, step, lays) if step and any(each in lays for each in step.inputs) else None
        if not (step and lay) or (lay.extent == ROW and not folds_rows):
            continue
        if place and any(place < each < node for each in flow.mutations):
            break
        if place and not all(is_ready(each, place, lays, given) for each in step.inputs if each not in lays):
            continue
        place = place or (None if step.is_view else node)
        lays[node] = lay
        for user in set(flow.users(node)) - seen:
            seen.add(user)
            heapq.heappush(waiting, user)
    return Region(flow, frame, tuple(sources), lays, place or next(iter(sources)))


def followers(node: Node, last: Node) -> list[Node]:
    """All that is made from it, up to `last`, in order."""
    found, waiting = set[Node](), [node]
    while waiting:
        fresh = {user for user in waiting.pop().users if not last < user} - found
        found |= fresh
        waiting += fresh
    return sorted(found)


def is_ready(node: Node, place: Node, members: Collection[Node], given: Collection[Node] = ()) -> bool:
    waiting, seen = [node], {node}
    while waiting:
        each = waiting.pop()
        if each in given or each < place:
            continue
        if each in members or not is_light(each):
            return False
        waiting += set(each.all_input_nodes) - seen
        seen.update(each.all_input_nodes)
    return True
