"""How long a linear takes with a tile, near enough to rank tiles. The figures are clocks of a Hopper GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wavesmith.torch.gpu.layout import cdiv
from wavesmith.torch.gpu.tiles import HOPPER_TILES, Tile

_STEP = 128  # bytes of K
_MULTIPLIED = 32  # accumulators whose step takes a clock
_ROW = 2  # to copy one for a step
_PAST_THE_END = 6.5  # a row that is not there
_STAGE = 200  # the least, from barrier to barrier
_PROMOTION = 90  # that two teams lose in each stage
_ELEMENT, _EPILOGUE = 0.16, 400  # one team's, for each accumulator and for each tile
_MEMORY = 1700  # bytes
# A long product holds the card at its power limit. A tile that moves fewer bytes then gets a faster clock.
_LONG_ROWS, _LONG_DEPTH, _LONG_VOLUME = 2048, 4096, 1e11
_NARROWNESS, _UNPAIRED = 0.09, 0.02  # shares of the time: for the bytes that a tile of 192 columns moves, and unshared


class Load(NamedTuple):
    rows: int  # for each w
    columns: int  # of accumulators
    depth: int  # in bytes
    moved: float  # bytes that the epilogue reads and writes, for each accumulator
    multiprocessors: int
    matrices: int = 1  # of w
    is_ragged: bool = False  # `rows` is only their mean
    promotes: bool = False
    is_transposed: bool = False  # w
    calls_functions: bool = False  # in its epilogue

    @property
    def is_long(self) -> bool:
        is_large = self.rows * self.columns * self.depth >= _LONG_VOLUME and not (self.is_ragged or self.promotes)
        return is_large and self.rows >= _LONG_ROWS and self.depth >= _LONG_DEPTH


def ranked(tiles: Sequence[Tile], load: Load) -> list[Tile]:
    """Among equals the first wins."""
    return sorted((tile for tile in tiles if _suits(tile, load)), key=lambda tile: clocks(tile, load))


def _suits(tile: Tile, load: Load) -> bool:
    if load.promotes and tile.teams:  # one team alone leaves gaps, and the sums need a second accumulator
        return not (tile.takes_turns or tile.is_trimmed) and tile.columns <= 128
    if tile.is_trimmed and (load.is_transposed or (tile.takes_turns and load.moved > 4)):  # for want of registers
        return False
    return load.is_long or not tile.paired


def waste(load: Load) -> float:
    """The best tile's extra time, as a share of what the tensor cores or the memory need."""
    least = max(
        load.matrices * load.rows * load.columns * load.depth / _STEP / _MULTIPLIED / load.multiprocessors,
        _memory(load),
    )
    return clocks(ranked(HOPPER_TILES, load)[0], load) / least - 1


def clocks(tile: Tile, load: Load) -> float:
    bands = max(load.rows / tile.rows + 0.5, 1) if load.is_ragged else cdiv(load.rows, tile.rows)
    bands += bands % 2 * tile.paired
    waves = math.ceil(load.matrices * bands * cdiv(load.columns, tile.columns) / load.multiprocessors)
    main = load.depth / _STEP * _step(tile, load)
    element = _ELEMENT * (1 + 1.5 * load.calls_functions + max(load.moved - 4, 0) / 2)
    epilogue = element * tile.rows * tile.columns / (1 if tile.takes_turns or tile.teams == 1 else 2) + _EPILOGUE
    own = waves * max(main, epilogue / 2) + epilogue if tile.takes_turns else waves * (main + epilogue)
    if load.is_long:
        own *= 1 + _NARROWNESS * (192 / tile.columns - 1) + _UNPAIRED * (not tile.paired)
    return (own**8 + _memory(load) ** 8) ** (1 / 8)  # the greater, where the other still breaks ties


def _step(tile: Tile, load: Load) -> float:
    steps, multiplying = tile.depth / _STEP, tile.rows * tile.columns / _MULTIPLIED
    rows = tile.rows if load.is_ragged else min(tile.rows, load.rows)
    can_retreat = rows >= 64 and not tile.takes_turns
    absent = 0 if can_retreat else -rows % (16 if tile.teams == 1 else tile.rows)
    copying = _ROW * (tile.columns + (tile.rows if rows >= 64 else rows)) + _PAST_THE_END * absent
    if load.promotes:
        multiplying += (_PROMOTION if tile.teams == 2 else _STAGE) / steps
    elif tile.teams == 2 and tile.stages < 4:  # the loader waits for whole stages
        copying *= 1.1
    return max(multiplying, copying, _STAGE / steps)


def _memory(load: Load) -> float:
    return load.matrices * (load.columns * load.depth + load.rows * (load.depth + load.columns * load.moved)) / _MEMORY
