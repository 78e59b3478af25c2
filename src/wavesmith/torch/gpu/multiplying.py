"""The main loop of the linear that any chip can run: one tile of each product."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from wavesmith.formats import E2M1, F32, FORMATS
from wavesmith.language.product import SCALINGS
from wavesmith.torch.gpu.primitives import Constants, Work, row_offsets
from wavesmith.torch.gpu.walking import Spot


class Strides(NamedTuple):
    """Of a factor's codes, or of its scales. None stands for 0."""

    leading: tuple[int, ...] | None  # by the result's row, as an operand's are
    expert: int | None
    row: int | None  # between its own rows, where `leading` does not say
    step: int  # along K


class Matrix(NamedTuple):
    strides: Strides | None  # None for a descriptor
    scales: Any
    scale_strides: Strides | None


@dataclass(frozen=True)
class Multiply(Constants):
    depth: int  # K
    step: int
    accumulator: Any
    gated: bool
    interleaved: bool
    batched: bool  # each batch has its own w
    halves: bool  # the epilogue takes half a tile at a time, in fewer registers and less shared memory
    descriptors: bool
    tile_stages: int | None  # of the loop over tiles, which Triton pipelines where K is one step; None for its choice
    imprecise: int | None  # so many products may be summed in the matrix unit's own precision; None for all
    decoded: tuple[str, ...] | None  # the formats of a and w, if they arrive as bytes
    natively: bool  # the matrix unit takes those, and their scales. Otherwise they are multiplied in bf16
    scalings: tuple[str, ...] | None


@triton.jit
def products(
    zeros: tl.tensor,
    codes: tl.tuple,
    matrices: tl.tuple,
    spot: "Spot",
    work: "Work",
    code: tl.constexpr,
    how: tl.constexpr,
) -> tl.tuple:
    """A tile of a @ w.T for each weight. That of one w for a gate has the gate on its left and the up on its right."""
    width: tl.constexpr = zeros.shape[1]
    is_whole_gate: tl.constexpr = how.gated and len(codes) == 2
    first_row = spot.first_row.to(code.index)
    row = first_row + tl.arange(0, code.rows)[:, None]
    lane = tl.arange(0, width).to(code.index)
    lane = lane[None, :] if how.decoded is None else lane[:, None]  # codes are decoded with K as their last axis
    column = spot.first_column + (lane % code.columns if is_whole_gate else lane)
    line = column
    if is_whole_gate:
        half = lane // code.columns
        line = 2 * column + half if how.interleaved else column + half * work.columns

    starts: tl.tuple = ()
    scales: tl.tuple = ()
    wanted: tl.tuple = ()
    totals: tl.tuple = ()
    for n in tl.static_range(len(codes)):
        of_result, own = (first_row, line) if n else (row, row)
        wanted += (column < work.columns if n else row < spot.end,)
        if not how.descriptors:
            starts += (_start(codes[n], matrices[n].strides, of_result, spot.matrix, own, work),)
        if how.scalings is not None:
            if _rows_of_scale(how.scalings, n) > 1:
                own = (own if n else own % work.height) // _rows_of_scale(how.scalings, n)
            scales += (_start(matrices[n].scales, matrices[n].scale_strides, of_result, spot.matrix, own, work),)
        if n:
            totals += (zeros,)

    for start in range(0, how.depth, how.step):
        blocks: tl.tuple = ()
        factors: tl.tuple = ()
        for n in tl.static_range(len(codes)):
            if not how.descriptors:
                block = _load(starts[n], matrices[n].strides.step, wanted[n], start, n, code, how)
            elif n == 0:
                block = codes[0].load([spot.first_row, start])
            elif is_whole_gate:
                block = codes[n].load([0, spot.first_column, start]).reshape(width, how.step).T
            else:
                block = codes[n].load([spot.first_column, start]).T
            if how.scalings is not None:
                factors += (_scales(scales[n], matrices[n].scale_strides.step, wanted[n], start, code, how),)
            if how.decoded is not None:
                block = block if how.natively else _values(block, factors[n], n, how)
                block = block.T if n else block
            blocks += (block,)
        added: tl.tuple = ()
        for n in tl.static_range(1, len(codes)):
            if how.natively:
                added += (_scaled_dot(blocks[0], factors[0], blocks[n], factors[n], totals[n - 1], how),)
            elif _scales_sums(how.scalings):
                share = tl.dot(blocks[0], blocks[n]).to(tl.float32)
                added += (totals[n - 1] + share * factors[0] * factors[n].reshape(1, width),)
            else:
                added += (_dot(blocks[0], blocks[n], totals[n - 1], how),)
        totals = added
    return totals


@triton.jit
def _dot(a: tl.tensor, w: tl.tensor, total: tl.tensor, how: tl.constexpr) -> tl.tensor:
    return tl.dot(a, w, total, "ieee", max_num_imprecise_acc=how.imprecise, out_dtype=how.accumulator)


@triton.jit
def _scaled_dot(
    a: tl.tensor, a_scales: tl.tensor, w: tl.tensor, w_scales: tl.tensor, total: tl.tensor, how: tl.constexpr
) -> tl.tensor:
    return tl.dot_scaled(a, a_scales, _mx_name(how.decoded, 0), w, w_scales, _mx_name(how.decoded, 1), total)


@triton.jit
def _start(
    pointer: tl.tensor, strides: "Strides", of_result: tl.tensor, expert: tl.tensor, own: tl.tensor, work: "Work"
) -> tl.tensor:
    """Of each of its `own` rows."""
    if strides.leading is not None:
        pointer += row_offsets(of_result, work.sizes, strides.leading)
    if strides.expert is not None:
        pointer += expert.to(own.dtype) * strides.expert
    return pointer + own * (0 if strides.row is None else strides.row)


@triton.jit
def _load(
    rows: tl.tensor,
    stride: tl.tensor,
    wanted: tl.tensor,
    start: tl.tensor,
    n: tl.constexpr,
    code: tl.constexpr,
    how: tl.constexpr,
) -> tl.tensor:
    """A step of the nth matrix."""
    packing: tl.constexpr = _packing(how.decoded, n)
    k = _across(rows, start // packing + tl.arange(0, how.step // packing), code)
    return tl.load(rows + k * stride, wanted & (k < (how.depth + packing - 1) // packing), 0.0)


@triton.jit
def _across(rows: tl.tensor, indices: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """Along the axis that `rows` leaves free."""
    return (indices[None, :] if rows.shape[1] == 1 else indices[:, None]).to(code.index)


@triton.jit
def _scales(
    rows: tl.tensor, stride: tl.tensor, wanted: tl.tensor, start: tl.tensor, code: tl.constexpr, how: tl.constexpr
) -> tl.tensor:
    """Those of a step, as they are stored."""
    size: tl.constexpr = _group(how.scalings)
    group = _across(rows, start // size + tl.arange(0, (how.step + size - 1) // size), code)
    return tl.load(rows + group * stride, wanted & (group < (how.depth + size - 1) // size), 0.0)


@triton.jit
def _values(block: tl.tensor, scales: tl.tensor, n: tl.constexpr, how: tl.constexpr) -> tl.tensor:
    """bf16 holds every code, and its product with any scale but an f32 one."""
    if _packing(how.decoded, n) > 1:
        block = tl.interleave(block & 15, block >> 4)
    values = _decoded(block, _format(how.decoded, n))
    if not _scales_sums(how.scalings):
        if how.scalings[0] == "mx":
            byte = scales.to(tl.int32)
            scales = (byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
        else:
            scales = _decoded(scales, _scale_format(how.scalings))
        groups = values.reshape(scales.shape[0], scales.shape[1], _group(how.scalings))
        values = (groups * scales[:, :, None]).reshape(values.shape)
    return (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _decoded(codes: tl.tensor, fmt: tl.constexpr) -> tl.tensor:
    """A code's fields are put in an f32's, which a power of two then corrects for the bias."""
    codes, sign = codes.to(tl.int32), 1 << fmt.bits - 1
    size = codes & sign - 1
    bits = (codes & sign) << 32 - fmt.bits | size << 23 - fmt.mantissa_bits
    if fmt.has_inf:
        bits |= tl.where(size >> fmt.mantissa_bits == sign - 1 >> fmt.mantissa_bits, 0xFF << 23, 0)
    elif fmt.bits == 8:
        bits = tl.where(codes == sign if fmt.fnuz else size == sign - 1, 0x1FF << 22, bits)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - fmt.bias)


@triton.constexpr_function
def _format(decoded: tuple[str, str], n: int) -> Any:
    return FORMATS[decoded[min(n, 1)]]


@triton.constexpr_function
def _mx_name(decoded: tuple[str, str], n: int) -> str:
    return decoded[n].removesuffix("fn")


@triton.constexpr_function
def _scale_format(scalings: tuple[str, str]) -> Any:
    return SCALINGS[scalings[0]].fmt


@triton.constexpr_function
def _packing(decoded: tuple[str, str] | None, n: int) -> int:
    return 2 if decoded and decoded[min(n, 1)] == E2M1.name else 1


@triton.constexpr_function
def _rows_of_scale(scalings: tuple[str, str], n: int) -> int:
    return SCALINGS[scalings[min(n, 1)]].extent.rows


@triton.constexpr_function
def _group(scalings: tuple[str, str]) -> int:
    return SCALINGS[scalings[0]].extent.columns


@triton.constexpr_function
def _scales_sums(scalings: tuple[str, str] | None) -> bool:
    """An f32 scale applies to a step's sum. Narrower ones apply to the codes."""
    return scalings is not None and SCALINGS[scalings[0]].fmt is F32
