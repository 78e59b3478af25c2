"""The tiles that kernels may use, and their limits. It needs no Triton, so that models/ can weigh them."""

from typing import NamedTuple

from wavesmith.language.shapes import Extent
from wavesmith.targets import Target
from wavesmith.torch.gpu.layout import cdiv, next_power_of_2

ELEMENTWISE_THREADS = 256
NARROWEST = 8  # columns: what one block of assembly may take
MOST_READ, MOST_WRITTEN = 2, 3  # matrices that Hopper's epilogue moves through the copy engine
_WIDEST_PAIR = 256


class Tile(NamedTuple):
    rows: int
    columns: int  # of the accumulator
    depth: int = 0  # in bytes
    warps: int = 4
    stages: int = 1
    halves: bool = False
    per_multiprocessor: int = 1  # programs
    teams: int = 0  # if not 0, it is for Hopper's kernel
    takes_turns: bool = False  # each team has tiles of its own
    paired: bool = False  # see hopper/pairing.py
    run: int = 0  # see Code
    fenced: bool = False
    late: bool = False  # see Holding
    registers: int = 0  # the most for a thread

    @property
    def is_trimmed(self) -> bool:
        """See hopper/trimming.py."""
        return self.columns != next_power_of_2(self.columns)


class Traffic(NamedTuple):
    """What an operation does for each element."""

    read: int  # bytes
    written: int
    widest: int  # of any one matrix
    column_sums: int
    passes: int  # over a row that is not held


def elementwise_tile(rows: int, columns: int, per_thread: int, group: int, target: Target) -> Tile:
    """`group` elements of a row must share a tile. The widest tile that wastes little of a row's last one is taken."""
    elements = max(per_thread * ELEMENTWISE_THREADS, group)
    width = min(next_power_of_2(columns), elements)
    while width > 128 and -columns % width > columns // 8:
        width //= 2
    width = max(width, group, NARROWEST)
    threads = min(elements // (per_thread if width >= 256 else 8), 1024)
    return Tile(min(elements // width, next_power_of_2(rows)), width, warps=threads // target.wave)


def row_tile(columns: int, traffic: Traffic, group: int, target: Target) -> Tile:
    """For reductions along rows. It holds whole rows where they fit, and otherwise a part of one.

    It follows from the row's length alone, since another tile would add in another order.
    """
    if traffic.column_sums:  # their accumulators take half the registers
        longest, part, fewest, per_thread = 8192, 8192, 4096, 16 if columns <= 8192 else 32
    elif traffic.passes == 1 and not traffic.written:  # parts need not wait for each other, and few warps do not meet
        longest, fewest = 1024, 1024
        part, per_thread = (1024, 32) if columns < 16384 else (4096, 64)
    else:
        longest, part, fewest, per_thread = 32768, 16384, 1024, 32
    crowding = next_power_of_2(max(cdiv(traffic.read, 6), 1))  # 1 for up to three matrices of bf16
    longest, part, per_thread = (max(each // crowding, 8) for each in (longest, part, per_thread))
    width = max(next_power_of_2(columns) if columns <= longest else part, group, NARROWEST)
    elements = max(width, fewest)
    threads = min(elements // (per_thread if width >= 256 else 8), 1024 if traffic.read <= 2 else 512)
    tile = Tile(elements // width, width, warps=_warps(threads, target), run=16 // traffic.widest)
    if traffic.column_sums:
        return _looping(tile, target)
    if target.is_amd:
        return tile._replace(late=width >= 8192)
    # Two programs of 512 threads share a multiprocessor, so that one loads while the other reduces.
    return tile._replace(late=width >= 8192, fenced=True, registers=64 if (threads, width) == (512, 16384) else 0)


def column_tile(rows: int, columns: int, is_last: bool, group: int, target: Target) -> Tile:
    """For column sums alone. Where one program must see the whole column, narrow strips give more programs."""
    width = max(min(next_power_of_2(columns), 32 if is_last else 512), group, NARROWEST)
    return _looping(Tile(min(4096 // width, next_power_of_2(rows)), width, warps=_warps(256, target)), target)


def block_tile(block: Extent, target: Target) -> Tile:
    """For a quantiser whose groups span rows."""
    return Tile(block.rows, block.columns, warps=_warps(block.rows * block.columns // 32, target))


def _warps(threads: int, target: Target) -> int:
    return max(min(threads, 1024) // target.wave, 1)


def _looping(tile: Tile, target: Target) -> Tile:
    """Its program takes tile after tile, and on NVIDIA's chips copies the next ones to shared memory meanwhile."""
    return tile._replace(stages=1 if target.is_amd else 3 + (tile.rows > 1), per_multiprocessor=16)


_FEW_ROWS = [
    Tile(16, 128, 256, 4, 4, per_multiprocessor=2),
    Tile(16, 64, 512, 4, 4, per_multiprocessor=2),
    Tile(16, 64, 256, 4, 6, per_multiprocessor=2),
    Tile(16, 32, 256, 2, 6, per_multiprocessor=4),
]
_NVIDIA = [
    Tile(128, 256, 128, 8, 4),
    Tile(128, 256, 128, 8, 3, halves=True),
    Tile(128, 128, 128, 4, 3, per_multiprocessor=2),
    Tile(128, 128, 128, 8, 4),
    Tile(64, 128, 128, 4, 3, per_multiprocessor=2),
    Tile(64, 64, 256, 4, 3, per_multiprocessor=2),
    Tile(64, 32, 256, 4, 4, per_multiprocessor=2),
]
HOPPER_TILES = (
    Tile(128, 256, 128, 4, 4, teams=2, paired=True),
    Tile(128, 192, 128, 4, 4, teams=2, takes_turns=True, paired=True),
    Tile(128, 128, 128, 4, 6, teams=2, takes_turns=True, paired=True),
    Tile(128, 128, 128, 4, 6, teams=2, takes_turns=True),
    Tile(128, 128, 128, 4, 5, teams=2, takes_turns=True),  # it leaves room for wider epilogues
    Tile(128, 128, 256, 4, 3, teams=2),  # for fp8 whose sums are promoted
    *(Tile(128, columns, 128, 4, 4, teams=2) for columns in (256, 224, 192, 160)),
    Tile(128, 256, 128, 4, 3, teams=2),  # for rope on heads of 256
    *(Tile(128, columns, 128, 4, 6, teams=2) for columns in (128, 96, 80)),
    Tile(128, 64, 128, 4, 8, teams=2),
    Tile(64, 224, 128, 4, 5, teams=1),
    Tile(64, 128, 256, 4, 4, teams=1),
    *(Tile(64, columns, 256, 4, 6, teams=1) for columns in (64, 48)),
    Tile(64, 32, 256, 4, 8, teams=1),
)
_AMD = [
    Tile(128, 128, 128, 4, 2, per_multiprocessor=2),
    Tile(256, 256, 128, 8, 2),
    Tile(128, 256, 64, 8, 2),
    Tile(64, 64, 128, 4, 2, per_multiprocessor=4),
]


def linear_tiles(rows: int, element_bytes: int, gated: bool, group: int, target: Target, is_slow: bool) -> list[Tile]:
    """For the portable linear. Without a matrix unit it `is_slow`, and a large tile takes minutes to compile."""
    tiles = _FEW_ROWS if rows <= 32 else _AMD if target.is_amd else _NVIDIA
    if target.is_amd:  # deeper pipelines do not fit the LDS
        tiles = [tile._replace(stages=2) for tile in tiles]
    has_more_accumulators = element_bytes > 2 or (element_bytes == 1 and not target.is_amd)  # wider or second ones
    if has_more_accumulators or is_slow:
        tiles = [tile for tile in tiles if tile.rows * tile.columns <= 2048 * tile.warps]
    return [t for t in tiles if not (gated and t.halves) and t.columns // (1 + (gated or t.halves)) >= group]


def holds_pairs(width: int, head: int) -> bool:
    """Whether a linear's tile can exchange rope's pairs, which lie half of `width` columns apart."""
    return _WIDEST_PAIR % width == 0 and head % width == 0


def last_resort(element_bytes: int, rows: int) -> Tile:
    """Fits any chip, and holds a gated group. Triton multiplies no fewer than 16 elements, or 32 bytes, at a time."""
    return Tile(max(rows, 32), 256, max(32, 16 * element_bytes), 8 if rows > 32 else 4, 1, per_multiprocessor=2)
