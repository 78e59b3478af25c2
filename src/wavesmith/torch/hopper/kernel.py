"""The kernel: its shared memory, and a role for each warp."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from wavesmith.torch.hopper.epilogue import make_staging
from wavesmith.torch.hopper.loader import Ring, load
from wavesmith.torch.hopper.teams import multiply
from wavesmith.torch.primitives import Work


@gluon.jit
def linear(
    work: "Work",
    a: gl.tensor,
    w: gl.tensor,
    up: gl.tensor,
    source0: gl.tensor,
    source1: gl.tensor,
    sink0: gl.tensor,
    sink1: gl.tensor,
    sink2: gl.tensor,
    scales: gl.tuple,
    code: gl.constexpr,
    how: gl.constexpr,
) -> None:
    """Persistent. From `a` to `sink2` are descriptors, or None: Triton takes none in a tuple."""
    shares: gl.constexpr = how.rows // how.height
    blocks: gl.constexpr = how.stages * how.rows * how.step // a.block_type.numel
    ring = Ring(
        gl.allocate_shared_memory(a.dtype, [blocks] + a.block_type.shape, a.layout),  # noqa: RUF005
        gl.allocate_shared_memory(w.dtype, [how.stages * how.parts] + w.block_type.shape, w.layout),  # noqa: RUF005
        _barriers(how.stages, 1),
        _barriers(how.stages, shares),
    )
    turns = _barriers(2, 1)
    weights, sources, sinks = _present(w, up, None), _present(source0, source1, None), _present(sink0, sink1, sink2)
    first = make_staging(sources, sinks)
    if how.teams == 2:
        second = make_staging(sources, sinks)
    # All of the above may overlap the end of the previous kernel, and the next one's may overlap the end of this.
    gdc_wait()
    gdc_launch_dependents()
    # The last two lists give the warps, and the registers for each thread, of all roles but the first.
    if how.teams == 2:
        gl.warp_specialize(
            [
                (multiply, (0, ring, turns, first, scales, work, code, how)),
                (multiply, (1, ring, turns, second, scales, work, code, how)),
                (load, (a, weights, ring, work, code, how)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [(multiply, (0, ring, turns, first, scales, work, code, how)), (load, (a, weights, ring, work, code, how))],
            [1],
            [40],
        )


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(count):
        mbarrier.init(barriers.index(number), count=arrivals)
    return barriers


@gluon.jit
def _present(first: gl.tensor, second: gl.tensor, third: gl.tensor) -> gl.tuple:
    return (
        ()
        if first is None
        else (first,)
        if second is None
        else (first, second)
        if third is None
        else (first, second, third)
    )
