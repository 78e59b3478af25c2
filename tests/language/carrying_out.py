"""A back end in float64, which does only what splits and plans ask of one: it divides rows and columns into parts."""

import numpy as np

from wavesmith.judge.verify.evaluation import evaluate
from wavesmith.language.graph import walk
from wavesmith.language.plan import SHIFTED_EXP, Source, Step
from wavesmith.language.shapes import COLUMN, ELEMENT, ROW
from wavesmith.language.split import LENGTH, Domain, split
from wavesmith.language.tensors import Parts

FOLDS = {"sum": np.sum, "max": np.max, "min": np.min}


def computed(program, arguments):
    leaves, roots = (*program.inputs, *program.scalars), program.roots
    done = evaluate(
        walk(roots), {leaf.attr: np.asarray(each, float) for leaf, each in zip(leaves, arguments, strict=True)}
    )
    return [done[root] for root in roots]


def carry_out(operation, given, shape, whole_rows, held, parts=Parts(3, 2)):  # noqa: B008
    """`given` broadcast to `shape`, products and scalars too."""
    shapes = {name: np.shape(each) for name, each in given.items()}
    pieces, workspace = split(operation, whole_rows)
    tensors = {each.name: each for each in (*workspace, *operation.results)}
    memory = {}
    for piece in pieces:
        own, part = piece.shape(shape, parts, shapes), piece.operation
        operands = {**given, LENGTH: shape[-1]}
        for name, stored in piece.reads.items():
            if stored in memory:
                extent = part.extent_of(name)
                axes = {ROW: -1, COLUMN: -2}.get(extent, (-2, -1))
                operands[name] = (
                    memory[stored].reshape(own) if extent == ELEMENT else np.expand_dims(memory[stored], axes)
                )
        in_tiles = part.product or any(each.partial and each.extent == ROW for each in part.results)
        plan = part.plan if held and not in_tiles else part.streamed
        if in_tiles:
            assert len(plan.passes) == 1 and not plan.passes[0].finish and piece.domain is Domain.ELEMENTS
        with np.errstate(all="ignore"):
            made = follow(plan, part, operands, own, parts)
        for name, tensor in zip(piece.writes, part.results, strict=True):
            memory[name] = made[tensor.name].reshape(tensors[name].shape(shape, shapes, parts))
    return [memory[each.name] for each in operation.results]


def follow(plan, operation, operands, shape, parts):
    """What a pass does not keep is forgotten."""
    known, stored, kept = {}, {}, ()

    def read(name):
        value = plan.values[name]
        return known[name] if value.source is Source.MADE else brought(value, plan, operation, operands, shape)

    for each in plan.passes:
        for work in (*each.work, *each.finish):
            if isinstance(work, Step):
                own = (*shape[:-2], *(size if step else 1 for size, step in zip(shape[-2:], work.extent, strict=True)))
                made = [
                    np.broadcast_to(one, (1,) * (np.ndim(one) - len(own)) + own)
                    for one in computed(work.program, map(read, work.reads))
                ]
            else:
                partial = work.gives[0] in plan.stores
                count = (parts.of_row if work.extent == ROW else parts.of_column) if partial else 1
                made = reduced(work, [read(name) for name in work.of], shape, count)
            known |= zip(work.gives, made, strict=True)
            stored |= {plan.stores[name].name: known[name] for name in work.gives if name in plan.stores}
        kept = each.keeps
        known = {name: one for name, one in known.items() if name in kept or plan.values[name].extent != ELEMENT}
    assert not kept
    return stored


def reduced(reduction, values, shape, count):
    terms = values[0] * values[1] if len(values) > 1 else values[0]
    terms = np.broadcast_to(terms, (1,) * (np.ndim(terms) - len(shape)) + shape)
    axis = -1 if reduction.extent == ROW else -2
    fold = exponentials if reduction.kind == "exp" else None
    fold = fold or (lambda part: [FOLDS[reduction.kind](part, axis, keepdims=True, initial=reduction.identity)])
    return [np.concatenate(each, axis) for each in zip(*map(fold, np.array_split(terms, count, axis)), strict=True)]


def exponentials(values):
    """In two halves, which are merged."""
    maxima, sums = [], []
    for half in np.array_split(values, 2, -1):
        maxima.append(half.max(-1, keepdims=True, initial=-np.inf))
        sums.append(shifted_exp(half, maxima[-1]).sum(-1, keepdims=True))
    most = np.maximum(*maxima)
    return [most, sum(total * shifted_exp(own, most) for own, total in zip(maxima, sums, strict=True))]


def shifted_exp(values, most):
    return computed(SHIFTED_EXP, [values, most])[0]


def brought(value, plan, operation, operands, shape):
    m, n = shape[-2:]
    simple = {Source.ROW: np.arange(m)[:, None], Source.COLUMN: np.arange(n), Source.LENGTH: n}
    if value.source is Source.OPERAND or value.source in simple:
        return simple.get(value.source, operands.get(value.name))
    head, interleaved, columns = operation.rope
    pairs = operands[operation.tables[0]].shape[-1]
    turn, partner, pair = np.zeros(n), np.arange(n), np.zeros(n, int)
    for start in range(0, n if columns is None else min(n, columns), head):
        for p in range(pairs):
            both = [start + 2 * p, start + 2 * p + 1] if interleaved else [start + p, start + p + pairs]
            turn[both], partner[both], pair[both] = (-1, 1), both[::-1], p
    if value.source is Source.TURN:
        return turn
    if value.source is Source.TABLE:
        return np.where(turn == 0, np.nan, operands[value.of][..., pair])
    return np.where(turn == 0, np.nan, brought(plan.values[value.of], plan, operation, operands, shape)[..., partner])
