"""What the installed Triton can do on each chip."""

from collections.abc import Sequence

import triton

from wavesmith.formats import E2M1, Format, own_fp8
from wavesmith.targets import Family, Feature, Target

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


def uses_matrix_unit(target: Target) -> bool:
    """For CDNA5, Triton 3.6 makes no WMMA of our tiles."""
    if target.family is Family.CDNA5:
        return TRITON >= (3, 8)
    return not target.is_amd or target.has(Feature.MFMA) or target.has(Feature.WMMA)


def multiplies_mx(dtypes: Sequence[Format], target: Target) -> bool:
    """Whether the matrix unit applies E8M0 scales to these codes."""
    return target.family is Family.CDNA4 and set(dtypes) <= {E2M1, *own_fp8(target)}


def multiplies(dtypes: Sequence[Format], target: Target) -> bool:
    """Of the 8-bit floats, only the chip's own. For AMD chips Triton 3.6 confuses the formats of a mixed pair on MFMA
    (triton-lang/triton#9567), and cannot compile one for WMMA."""
    if not any(fmt.is_fp8 for fmt in dtypes):
        return True
    if not (uses_matrix_unit(target) and target.has(Feature.CVT_FP8) and set(dtypes) <= set(own_fp8(target))):
        return False
    return dtypes[0] is dtypes[1] or not target.is_amd or (target.has(Feature.MFMA) and TRITON >= (3, 7))


def matrix_options(dtypes: Sequence[Format], target: Target) -> dict[str, int]:
    """CDNA4's 32x32 MFMA of 8-bit floats needs 20 wait states, and LLVM misses one that is 19 instructions back."""
    is_at_risk = target.family is Family.CDNA4 and any(fmt.is_fp8 for fmt in dtypes)
    return {"matrix_instr_nonkdim": 16} if is_at_risk else {}
