"""How long a linear takes with a tile, near enough to rank tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wavesmith.torch.layout import cdiv
from wavesmith.torch.tiles import Tile

_ROW, _STAGE, _GAP, _ELEMENT, _TILE, _MEMORY = 2.0, 200, 40, 0.08, 400, 1700


class Load(NamedTuple):
    rows: int  # for each w
    columns: int  # of accumulators
    depth: int  # in bytes
    matrices: int  # of w
    is_ragged: bool  # `rows` is only their mean
    promotes: bool
    moved: float  # bytes that the epilogue reads and writes, for each accumulator
    multiprocessors: int


def ranked(tiles: Sequence[Tile], load: Load) -> list[Tile]:
    """Among equals the first wins."""
    suited = [tile for tile in tiles if not (load.promotes and tile.takes_turns)]  # one team alone leaves gaps
    suited = [tile for tile in suited if not tile.paired or (load.rows >= 2048 and not load.is_ragged)]
    return sorted(suited, key=lambda tile: clocks(tile, load))


def clocks(tile: Tile, load: Load) -> float:
    bands = load.rows / tile.rows + 0.5 if load.is_ragged else cdiv(load.rows, tile.rows)
    tiles = load.matrices * max(bands, 1) * cdiv(load.columns, tile.columns)
    waves, size = math.ceil(tiles / load.multiprocessors), tile.rows * tile.columns
    loaded = min(tile.rows, max(load.rows, 8)) if tile.teams == 1 else tile.rows
    step = max(size / 32, _ROW * (loaded + tile.columns), _STAGE * 128 / tile.depth)
    if load.promotes:
        step = max(step, size / 32 + size / 128 + _STAGE * 128 / tile.depth) if tile.teams < 2 else step + _GAP
    main, epilogue = load.depth / 128 * step, _ELEMENT * size * (2 if tile.takes_turns or tile.teams < 2 else 1) + _TILE
    own = (waves - 1) * max(main, epilogue / 2) + main + epilogue if tile.takes_turns else waves * (main + epilogue)
    memory = (
        load.matrices * (load.columns * load.depth + load.rows * (load.depth + load.columns * load.moved)) / _MEMORY
    )
    return (own**8 + memory**8) ** (1 / 8)
