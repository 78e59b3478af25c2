"""Two programs of a cluster share each copy of w, which saves a quarter of the L2 cache's traffic.

Gluon 3.6 can say neither a copy to both nor an arrival at the other's barrier. So the kernel marks plain ones, and its
PTX is revised.
"""

import re

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

_MARKED = re.compile(r"// wavesmith: to both(.*?)// wavesmith: to one", re.DOTALL)
_SHAREABLE = re.compile(r"(@%p\d+) (cp\.async\.bulk\.tensor|mbarrier\.arrive)(\S*) ([^;]*);")


@gluon.jit
def mark(audience: gl.constexpr, how: gl.constexpr) -> None:
    """Copies and arrivals go to "both" programs or to "one" from here on. Triton may make several of one copy."""
    if how.paired:
        gl.inline_asm_elementwise("// wavesmith: to " + audience, "=r", [], gl.int32, False, 1)


@gluon.jit
def meet() -> None:
    """Every warp of both programs calls it first, so that neither touches a barrier that is not yet made."""
    meeting: gl.constexpr = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
    gl.inline_asm_elementwise(meeting, "=r", [], gl.int32, False, 1)


def revised(ptx: str) -> str:
    ptx, count = _MARKED.subn(lambda marked: _SHAREABLE.sub(_for_both, marked[1]), ptx)
    assert count and "wavesmith: to" not in ptx
    return re.sub(r"^\.reqntid", ".explicitcluster\n.reqnctapercluster 2\n.reqntid", ptx, flags=re.MULTILINE)


def _for_both(match: re.Match[str]) -> str:
    guard, opcode, kinds, operands = match.groups()
    if opcode.startswith("cp"):
        kinds = kinds.replace("shared::cta", "shared::cluster")
        return f"{guard} {opcode}{kinds}.multicast::cluster {operands}, 3;"
    barrier = operands[operands.index("[") + 1 : operands.index("]")]
    arrivals = (
        f"mapa.shared::cluster.u32 theirs, {barrier}, {rank}; {guard} {opcode}.shared::cluster.b64 _, [theirs];"
        for rank in range(2)
    )
    return f"{{ .reg .b32 theirs; {' '.join(arrivals)} }}"
