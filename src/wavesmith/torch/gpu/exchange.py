"""Programs that share a row too long for one of them. Each holds a part, and posts its share of every reduction.

On any chip, a launch can read what an earlier one posted, and so each pass is a launch. On NVIDIA's, a program can also
wait for its siblings' posts with its part still in registers. The row is then read once, as in a cluster of blocks,
whose shared memory Triton cannot reach. Siblings have consecutive numbers and programs start in order, so those of the
oldest row always run together. Either way the shares are merged in one fixed order.
"""

import triton
import triton.language as tl

from wavesmith.torch.gpu.primitives import Place, Work, add

LANES = 32  # the most siblings that can wait for each other
SLOT_BYTES = 8  # between launches
_PATIENCE = 1 << 24  # polls, which take seconds; then the kernel fails rather than hang the device
_LANES, _SLOT_BYTES = tl.constexpr(LANES), tl.constexpr(SLOT_BYTES)


@triton.jit
def _slots(slot: tl.constexpr, kind: tl.constexpr, place: "Place", work: "Work", code: tl.constexpr) -> tl.tuple:
    parts = tl.cdiv(work.columns, code.columns)
    start = work.mail + tl.cast(parts, tl.int64) * work.rows * (slot * _SLOT_BYTES)
    return start.to(tl.pointer_type(kind)) + place.row * parts, parts


@triton.jit
def post(share: tl.tensor, slot: tl.constexpr, place: "Place", work: "Work", code: tl.constexpr) -> None:
    slots, _ = _slots(slot, share.dtype, place, work, code)
    tl.store(slots + place.first_column // code.columns, share, place.row < place.end)


@triton.jit
def posted(
    slot: tl.constexpr,
    kind: tl.constexpr,
    identity: tl.constexpr,
    combine: tl.constexpr,
    place: "Place",
    work: "Work",
    code: tl.constexpr,
) -> tl.tensor:
    """The shares of an earlier launch, merged into LANES columns."""
    slots, parts = _slots(slot, kind, place, work, code)
    merged = tl.full((code.rows, _LANES), identity, kind)
    for start in range(0, parts, _LANES):
        part = start + tl.arange(0, _LANES)[None, :]
        merged = combine(merged, tl.load(slots + part, (place.row < place.end) & (part < parts), identity))
    return merged


@triton.jit
def posted_exponentials(
    slot: tl.constexpr, most: tl.tensor, shifted_exp: tl.constexpr, place: "Place", work: "Work", code: tl.constexpr
) -> tl.tensor:
    """Its sums of exponentials, each under the maximum in the slot before, as one under the row's `most`."""
    maxima, parts = _slots(slot - 1, most.dtype, place, work, code)
    sums, _ = _slots(slot, most.dtype, place, work, code)
    merged = tl.zeros((code.rows, _LANES), most.dtype)
    for start in range(0, parts, _LANES):
        part = start + tl.arange(0, _LANES)[None, :]
        wanted = (place.row < place.end) & (part < parts)
        merged += tl.load(sums + part, wanted, 0) * shifted_exp(tl.load(maxima + part, wanted, float("-inf")), most)
    return tl.reduce(merged, 1, add, keep_dims=True)


@triton.jit
def mailbox(slot: tl.constexpr, place: "Place", work: "Work", code: tl.constexpr) -> tl.tuple:
    """What `waiting` takes first: the slots of the tile's one row, its own part, and the number of parts."""
    slots = work.mail + (place.first_row.to(tl.int64) * code.slots + slot) * (4 * _LANES)
    part, parts = place.first_column // code.columns, tl.cdiv(work.columns, code.columns)
    return slots.to(tl.int64, bitcast=True), part.to(tl.int32), parts.to(tl.int32)


def waiting(identities: list[int]) -> tuple[str, str]:
    """PTX and its constraints. It takes the mailbox and an f32 share for each identity, whose bits are given. Lane i
    gets the shares of part i, and the lanes past the last part the identities.

    A word is its own flag, so nothing needs a fence: it holds a share's inverted bits, and the one NaN that would give
    0 becomes its neighbour. Only the first warp polls, since reads of one line queue up. The others have read what it
    last passed on by the time it passes on more, because the barriers of a reduction lie between.
    """
    count = len(identities)
    mail, part, parts, *shares = (f"${count + number}" for number in range(3 + count))
    slots = [f"[slot+{4 * LANES * number}]" for number in range(count)]
    lines = [f".reg .b32 lane, thread, mine, polls, word<{count}>;", ".reg .b64 slot;", ".reg .pred own, waits, late;"]
    lines += [f".shared .align 4 .b32 posts[{LANES * count}];"]
    lines += ["mov.u32 lane, %laneid;", "mov.u32 thread, %tid.x;", f"mad.wide.u32 slot, lane, 4, {mail};"]
    lines += ["mov.u32 mine, posts;", "mad.lo.u32 mine, lane, 4, mine;"]
    lines += [f"setp.ge.u32 waits, thread, {LANES};", "@waits bra.uni polled;", f"setp.eq.u32 own, lane, {part};"]
    for n, (slot, share, identity) in enumerate(zip(slots, shares, identities, strict=True)):
        lines += [f"not.b32 word{n}, {share};", f"max.u32 word{n}, word{n}, 1;"]
        lines += [f"@own st.relaxed.gpu.global.b32 {slot}, word{n};", f"not.b32 word{n}, {identity:#x};"]
    lines += [f"setp.lt.u32 own, lane, {parts};", "mov.u32 polls, 0;", "poll:"]
    lines += [f"@own ld.relaxed.gpu.global.b32 word{n}, {slot};" for n, slot in enumerate(slots)]
    lines += ["setp.eq.u32 waits, word0, 0;", *(f"setp.eq.or.u32 waits, word{n}, 0, waits;" for n in range(1, count))]
    lines += ["add.u32 polls, polls, 1;", f"setp.gt.u32 late, polls, {_PATIENCE};", "@late trap;"]
    lines += ["vote.sync.any.pred waits, waits, 0xffffffff;", "@waits bra.uni poll;"]
    lines += [f"st.shared.b32 [mine+{4 * LANES * n}], word{n};" for n in range(count)]
    lines += ["polled:", "bar.sync 0;"]
    for n in range(count):
        lines += [f"ld.shared.b32 word{n}, [mine+{4 * LANES * n}];", f"not.b32 ${n}, word{n};"]
    return "\n".join(["{", *lines, "}"]), ",".join(["=r"] * count + ["l"] + ["r"] * (2 + count))


@triton.jit
def across_lanes(share: tl.tensor, combine: tl.constexpr) -> tl.tensor:
    """Merge a number that differs from lane to lane. Each step is symmetric, so all lanes end with the same bits."""
    for step in tl.static_range(5):
        other = tl.inline_asm_elementwise(
            "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", [share, 1 << step], tl.float32, False, 1
        )
        share = combine(share, other)
    return share
