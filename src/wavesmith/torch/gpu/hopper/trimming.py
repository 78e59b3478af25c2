"""Tiles whose width is no power of two, so that their number can fit the chip's.

Gluon can say no such shape. So the kernel has the next power of two, copies and reads only its first columns, and its
PTX is revised to multiply no others. ptxas then drops their registers.
"""

import re


def revised(ptx: str, columns: int) -> str:
    def narrowed(match: re.Match[str]) -> str:
        before, after, registers = match.groups()
        return f"{before}{columns}{after}{','.join(registers.split(',')[: columns // 2])}"

    ptx, count = re.subn(r"(wgmma\.mma_async\S*?\.m64n)\d+(k\S+ \{)([^}]*)", narrowed, ptx)
    assert count
    return ptx
