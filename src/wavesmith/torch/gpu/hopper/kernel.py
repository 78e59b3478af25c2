"""The kernel: its shared memory, and a role for each warp."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from wavesmith.torch.gpu.hopper.epilogue import make_staging
from wavesmith.torch.gpu.hopper.loader import Ring, load
from wavesmith.torch.gpu.hopper.pairing import meet
from wavesmith.torch.gpu.hopper.shared import barriers
from wavesmith.torch.gpu.hopper.teams import multiply
from wavesmith.torch.gpu.primitives import Work


@gluon.jit
def linear(
    work: "Work",
    a: gl.tensor,
    short0: gl.tensor,
    short1: gl.tensor,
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
    steps: gl.constexpr = how.stages * how.steps
    strips: gl.constexpr = steps * how.width * how.step // w.block_type.numel
    full, empty = barriers(how.stages, (1, how.shares * (2 if how.paired else 1)))
    ring = Ring(
        gl.allocate_shared_memory(a.dtype, [steps * how.shares] + a.block_type.shape, a.layout),  # noqa: RUF005
        gl.allocate_shared_memory(w.dtype, [strips] + w.block_type.shape, w.layout),  # noqa: RUF005
        full,
        empty,
        (_floats(steps * how.shares, how.height), _floats(steps * how.sides, 1)) if len(scales) > 0 else (),
    )
    turns = barriers(2, (1,)) if how.teams > how.shares else ()
    lefts, weights = _present(short0) + _present(short1) + _present(a), _present(w) + _present(up)
    sources = _present(source0) + _present(source1)
    sinks = _present(sink0) + _present(sink1) + _present(sink2)
    first = make_staging(sources, sinks)
    if how.teams == 2:
        second = make_staging(sources, sinks)
    # All of the above may overlap the end of the previous kernel, and the next one's may overlap the end of this.
    gdc_wait()
    gdc_launch_dependents()
    # The last two lists give the warps, and the registers for each thread, of all roles but the first.
    if how.paired:
        gl.warp_specialize(
            [
                (multiply, (0, ring, turns, first, work, code, how)),
                (multiply, (1, ring, turns, second, work, code, how)),
                (load, (lefts, weights, scales, ring, work, code, how)),
                (meet, ()),  # the warps that only fill the loader's group of four
                (meet, ()),
            ],
            [4, 1, 1, 2],
            [232, 40, 40, 40],
        )
    elif how.teams == 2:
        gl.warp_specialize(
            [
                (multiply, (0, ring, turns, first, work, code, how)),
                (multiply, (1, ring, turns, second, work, code, how)),
                (load, (lefts, weights, scales, ring, work, code, how)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (0, ring, turns, first, work, code, how)),
                (load, (lefts, weights, scales, ring, work, code, how)),
            ],
            [1],
            [40],
        )


@gluon.jit
def _floats(count: gl.constexpr, length: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(gl.float32, [count, length], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _present(descriptor: gl.tensor) -> gl.tuple:
    return () if descriptor is None else (descriptor,)
