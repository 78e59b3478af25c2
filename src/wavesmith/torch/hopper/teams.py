"""The warps that multiply."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from wavesmith.torch.hopper.epilogue import Staging, direct_operands, epilogue, request
from wavesmith.torch.hopper.layouts import accumulator_layout
from wavesmith.torch.hopper.loader import Ring
from wavesmith.torch.hopper.shared import SCALED_ROWS
from wavesmith.torch.primitives import Work
from wavesmith.torch.walking import Spot, first_cursor, locate, tile_count

_SCALED_ROWS = gl.constexpr(SCALED_ROWS)


@gluon.jit
def multiply(
    team: gl.constexpr,
    ring: "Ring",
    turns: gl.tensor,
    staging: "Staging",
    scales: gl.tuple,
    work: "Work",
    code: gl.constexpr,
    how: gl.constexpr,
) -> None:
    steps: gl.constexpr = (how.depth + how.step - 1) // how.step
    apart: gl.constexpr = how.teams if how.takes_turns else 1  # of the program's tiles
    share: gl.constexpr = 0 if how.takes_turns else team
    first: gl.constexpr = team - share
    seen, done, cursor = 0, 0, first_cursor()
    tiles = tile_count(work, how.rows, how.columns)
    for tile in range(gl.program_id(0) + first * gl.num_programs(0), tiles, apart * gl.num_programs(0)):
        whole, cursor = locate(tile, cursor, work, how.rows, how.columns, how.together, how.batched)
        band = whole.band * (how.rows // how.height) + share
        spot = Spot(whole.matrix, band, whole.first_row + share * how.height, whole.end, whole.first_column)
        count = (seen * apart + first) * steps  # the stages that were filled before this tile's
        seen += 1  # noqa: SIM113
        if work.ends is not None and share > 0 and spot.first_row >= spot.end:
            for step in range(steps):  # the other team has the tensor cores to itself
                mbarrier.arrive(ring.empty.index(_stage(count + step, share, ring, how)[0]))
        else:
            request(spot, 0, staging, code, how)
            if how.takes_turns:
                mbarrier.wait(turns.index(team), (done + team + 1) & 1)
            if how.promotes:
                totals = _promoted(count, share, spot, ring, scales, work, how)
            else:
                total = _started(count, share, ring, how)
            if how.takes_turns:
                mbarrier.arrive(turns.index(1 - team))
            operands = direct_operands(spot, 0, None, work, code, how)  # while the last step runs
            if not how.promotes:
                totals = (hopper.warpgroup_mma_wait(0, deps=[total]),)
                mbarrier.arrive(ring.empty.index((count + steps - 1) % how.stages))
            epilogue(totals, operands, spot, done, staging, work, code, how)
            done += 1
    tma.store_wait(0)


@gluon.jit
def _stage(count: gl.tensor, share: gl.constexpr, ring: "Ring", how: gl.constexpr) -> gl.tuple:
    """Waits for it, and gives its number and the team's rows of a."""
    slot = count % how.stages
    mbarrier.wait(ring.full.index(slot), count // how.stages & 1)
    shares: gl.constexpr = how.rows // how.height
    return slot, _block(ring.lefts, shares * slot + share, shares, how.height, how.a_transposed, how.a_layout, how)


@gluon.jit
def _block(
    blocks: gl.tensor,
    number: gl.tensor,
    each: gl.constexpr,
    rows: gl.constexpr,
    transposed: gl.constexpr,
    layout: gl.constexpr,
    how: gl.constexpr,
) -> gl.tensor:
    """[rows, step], where a stage has `each` of them, however the copies cut it."""
    if transposed:
        whole = blocks._reinterpret(blocks.dtype, [how.stages * each, how.step, rows], layout)  # noqa: SLF001
        block = whole.index(number).permute((1, 0))
    else:
        block = blocks._reinterpret(blocks.dtype, [how.stages * each, rows, how.step], layout).index(number)  # noqa: SLF001
    return block


@gluon.jit
def _right(slot: gl.tensor, part: gl.constexpr, parts: gl.constexpr, ring: "Ring", how: gl.constexpr) -> gl.tensor:
    """[step, columns]"""
    if how.w_transposed:
        shape: gl.constexpr = [how.stages * parts, how.step, how.width // parts]
        block = ring.rights._reinterpret(ring.rights.dtype, shape, how.w_layout).index(slot * parts + part)  # noqa: SLF001
    else:
        block = _block(ring.rights, slot * parts + part, parts, how.width // parts, False, how.w_layout, how)
        block = block.permute((1, 0))
    return block


@gluon.jit
def _started(first: gl.tensor, share: gl.constexpr, ring: "Ring", how: gl.constexpr) -> gl.tensor:
    """The product, whose last step is still running and holds its stage."""
    layout: gl.constexpr = accumulator_layout(how.width, ring.lefts.dtype.primitive_bitwidth)
    zeros = gl.zeros((how.height, how.width), gl.float32, layout)
    slot, left = _stage(first, share, ring, how)
    total = hopper.warpgroup_mma(left, _right(slot, 0, 1, ring, how), zeros, use_acc=False, is_async=True)
    for step in range(1, (how.depth + how.step - 1) // how.step):
        before = slot
        slot, later = _stage(first + step, share, ring, how)
        total = hopper.warpgroup_mma(later, _right(slot, 0, 1, ring, how), total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[total]))
        mbarrier.arrive(ring.empty.index(before))
    return total


@gluon.jit
def _promoted(
    first: gl.tensor,
    share: gl.constexpr,
    spot: "Spot",
    ring: "Ring",
    scales: gl.tuple,
    work: "Work",
    how: gl.constexpr,
) -> gl.tuple:
    """The product in parts. While one team adds a part's sum to its total, the tensor cores serve the other."""
    steps: gl.constexpr = (how.depth + how.step - 1) // how.step
    layout: gl.constexpr = accumulator_layout(how.width // how.parts, 8)
    zeros = gl.zeros((how.height, how.width // how.parts), gl.float32, layout)
    totals: gl.tuple = ()
    for _part in gl.static_range(how.parts):
        totals += (zeros,)
    coming = _scales(0, spot, scales, layout, work, how)
    for step in range(steps):
        own, coming = coming, _scales(gl.minimum(step + 1, steps - 1), spot, scales, layout, work, how)
        added: gl.tuple = ()
        for part in gl.static_range(how.parts):
            # Waiting again keeps ptxas from starting a part before the last one's registers are free, and spilling.
            slot, left = _stage(first + step, share, ring, how)
            right = _right(slot, part, how.parts, ring, how)
            term = hopper.warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)
            term = hopper.warpgroup_mma_wait(0, deps=[term])
            if part == how.parts - 1:
                mbarrier.arrive(ring.empty.index(slot))
            added += (_added(totals[part], term, own[0] * own[1 + part] if len(own) > 0 else gl.to_tensor(1.0)),)
        totals = added
    return totals


@gluon.jit
def _added(total: gl.tensor, term: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """LLVM would put a plain sum off until the next part has started."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [term, scale, total], gl.float32, False, 1
    )


@gluon.jit
def _scales(
    step: gl.tensor, spot: "Spot", scales: gl.tuple, layout: gl.constexpr, work: "Work", how: gl.constexpr
) -> gl.tuple:
    """Those of the team's rows, and one for each part of w."""
    found: gl.tuple = ()
    if len(scales) > 0:
        row = gl.minimum(spot.first_row + gl.arange(0, how.height, gl.SliceLayout(1, layout)), spot.end - 1)
        found += (gl.load(scales[0].pointer + row * scales[0].down + step * scales[0].along)[:, None],)
        for part in gl.static_range(how.parts):
            own = scales[1 + part if how.gated else 1]
            column = spot.first_column + (0 if how.gated else part * how.width // how.parts)
            block = gl.minimum(column, work.columns - 1) // _SCALED_ROWS
            found += (
                gl.load(own.pointer + own.offset + spot.matrix * own.apart + block * own.down + step * own.along),
            )
    return found
