"""How long a linear takes with a tile, near enough to rank tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from wavesmith.torch.layout import cdiv
from wavesmith.torch.tiles import Tile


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
    return sorted(tiles, key=lambda tile: clocks(tile, load))


def clocks(tile: Tile, load: Load) -> float:
    waves = cdiv(load.matrices * cdiv(load.rows, tile.rows) * cdiv(load.columns, tile.columns), load.multiprocessors)
    step = max(tile.rows * tile.columns / 32, (min(tile.rows, load.rows) + tile.columns) * 128 / 48, 150)
    return waves * (load.depth / 128 * step + 500)
