"""The warps that multiply."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from wavesmith.torch.gpu.hopper.epilogue import Staging, direct_operands, epilogue, request
from wavesmith.torch.gpu.hopper.layouts import accumulator_layout
from wavesmith.torch.gpu.hopper.loader import Ring
from wavesmith.torch.gpu.hopper.pairing import mark, meet
from wavesmith.torch.gpu.hopper.shared import own_spot, own_tiles, reinterpreted, share_of
from wavesmith.torch.gpu.primitives import Work
from wavesmith.torch.gpu.walking import first_cursor


@gluon.jit
def multiply(
    team: gl.constexpr,
    ring: "Ring",
    turns: gl.tuple,
    staging: "Staging",
    work: "Work",
    code: gl.constexpr,
    how: gl.constexpr,
) -> None:
    apart: gl.constexpr = how.teams // how.shares  # of the program's tiles
    share: gl.constexpr = team % how.shares
    first: gl.constexpr = team - share
    seen, done, cursor = 0, 0, first_cursor()
    if how.paired:
        meet()
    first_tile, tiles, stride = own_tiles(work, how)
    for tile in range(first_tile + first * stride, tiles, apart * stride):
        whole, cursor = own_spot(tile, cursor, work, how)
        spot = share_of(whole, share, how)
        count = (seen * apart + first) * how.rounds  # the stages that were filled before this tile's
        seen += 1  # noqa: SIM113
        if work.ends is not None and share > 0 and spot.first_row >= spot.end:
            for number in range(how.rounds):  # the other team has the tensor cores to itself
                _release(_filled(count + number, ring, how), ring, how)
        else:
            request(spot, 0, staging, code, how)
            if apart > 1:
                mbarrier.wait(turns[0].index(team), (done + team + 1) & 1)
            if how.promotes:
                totals = _promoted(count, share, ring, how)
            else:
                total = _started(count, share, ring, how)
            if apart > 1:
                mbarrier.arrive(turns[0].index(1 - team))
            operands = direct_operands(spot, 0, None, work, code, how) if how.looks_ahead else ()
            if not how.promotes:
                totals = (hopper.warpgroup_mma_wait(0, deps=[total]),)
                _release((count + how.rounds - 1) % how.stages, ring, how)
            epilogue(totals, operands, spot, done, staging, work, code, how)
            done += 1
    tma.store_wait(0)


@gluon.jit
def _filled(count: gl.tensor, ring: "Ring", how: gl.constexpr) -> gl.tensor:
    """Waits for a stage, and gives its place in the ring."""
    count = count.to(gl.uint32)
    slot = (count % how.stages).to(gl.int32)
    mbarrier.wait(ring.full.index(slot), (count // how.stages & 1).to(gl.int32))
    return slot


@gluon.jit
def _release(slot: gl.tensor, ring: "Ring", how: gl.constexpr) -> None:
    mark("both", how)
    mbarrier.arrive(ring.empty.index(slot))
    mark("one", how)


@gluon.jit
def _factors(
    step: gl.tensor, share: gl.constexpr, side: gl.constexpr, sides: gl.constexpr, ring: "Ring", how: gl.constexpr
) -> gl.tuple:
    """Of one of the ring's steps, however the copies cut them: [rows, K] of a, and [K, columns] of w."""
    left = _blocks(ring.lefts, how.shares, how.height, how.a_transposed, how.a_layout, how)
    right = _blocks(ring.rights, sides, how.width // sides, how.w_transposed, how.w_layout, how)
    left, right = left.index(step * how.shares + share), right.index(step * sides + side)
    return left.permute((1, 0)) if how.a_transposed else left, right if how.w_transposed else right.permute((1, 0))


@gluon.jit
def _blocks(
    memory: gl.tensor,
    each: gl.constexpr,
    rows: gl.constexpr,
    transposed: gl.constexpr,
    layout: gl.constexpr,
    how: gl.constexpr,
) -> gl.tensor:
    count: gl.constexpr = how.stages * how.steps * each
    shape: gl.constexpr = [count, how.step, rows] if transposed else [count, rows, how.step]
    return reinterpreted(memory, memory.dtype, shape, layout)


@gluon.jit
def _started(first: gl.tensor, share: gl.constexpr, ring: "Ring", how: gl.constexpr) -> gl.tensor:
    """The product, whose last stage is still being multiplied."""
    layout: gl.constexpr = accumulator_layout(how.width, ring.lefts.dtype.primitive_bitwidth)
    slot = _filled(first, ring, how)
    total = _start_stage(gl.zeros((how.height, how.width), gl.float32, layout), False, slot, share, ring, how)
    for number in range(1, how.rounds):
        before, slot = slot, _filled(first + number, ring, how)
        total = _start_stage(total, True, slot, share, ring, how)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(how.steps, deps=[total]))
        _release(before, ring, how)
    return total


@gluon.jit
def _start_stage(
    total: gl.tensor, adds: gl.constexpr, slot: gl.tensor, share: gl.constexpr, ring: "Ring", how: gl.constexpr
) -> gl.tensor:
    for step in gl.static_range(how.steps):
        left, right = _factors(slot * how.steps + step, share, 0, 1, ring, how)
        total = hopper.warpgroup_mma(left, right, total, use_acc=adds or step > 0, is_async=True)
    return total


@gluon.jit
def _promoted(first: gl.tensor, share: gl.constexpr, ring: "Ring", how: gl.constexpr) -> gl.tuple:
    """Each side's product. While one team adds a stage's sums to its total, the tensor cores serve the other."""
    layout: gl.constexpr = accumulator_layout(how.width // how.sides, 8)
    zeros = gl.zeros((how.height, how.width // how.sides), gl.float32, layout)
    totals: gl.tuple = ()
    for _side in gl.static_range(how.sides):
        totals += (zeros,)
    for number in range(how.rounds):
        added: gl.tuple = ()
        for side in gl.static_range(how.sides):
            # Waiting again keeps ptxas from starting a side before the last one's registers are free, and spilling.
            slot = _filled(first + number, ring, how)
            terms: gl.tuple = ()
            scales: gl.tuple = ()
            for step in gl.static_range(how.steps):
                left, right = _factors(slot * how.steps + step, share, side, how.sides, ring, how)
                terms += (hopper.warpgroup_mma(left, right, zeros, use_acc=False, is_async=True),)
                scales += (_scale(slot * how.steps + step, share, side, layout, ring, how),)
            total = totals[side]
            for step in gl.static_range(how.steps):
                term = hopper.warpgroup_mma_wait(how.steps - 1 - step, deps=[terms[step]])
                if side == how.sides - 1 and step == how.steps - 1:
                    _release(slot, ring, how)
                total = _added(total, term, scales[step])
            added += (total,)
        totals = added
    return totals


@gluon.jit
def _added(total: gl.tensor, term: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """LLVM would put a plain sum off until the next side has started."""
    fma: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(fma, "=f,f,f,f", [term, scale, total], gl.float32, False, 1)


@gluon.jit
def _scale(
    step: gl.tensor, share: gl.constexpr, side: gl.constexpr, layout: gl.constexpr, ring: "Ring", how: gl.constexpr
) -> gl.tensor:
    if len(ring.scales) > 0:
        of_a = ring.scales[0].index(step * how.shares + share).load(gl.SliceLayout(1, layout))
        scale = (of_a * ring.scales[1].index(step * how.sides + side).load(gl.SliceLayout(1, layout)))[:, None]
    else:
        scale = gl.to_tensor(1.0)
    return scale
