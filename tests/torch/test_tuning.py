"""What tuning finds is kept on disk. A new process is one that has nothing in memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton_stand_in import operators_on

from wavesmith.targets import GFX942, SM_90
from wavesmith.torch.gpu import tuning
from wavesmith.torch.gpu.tiles import Tile
from wavesmith.torch.gpu.tuning import fastest, recalled, remember

SMALL, LARGE = Tile(64, 32), Tile(128, 256, warps=8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_KNOWN", {})
    with operators_on(SM_90):
        yield tmp_path


def recalled_anew(key):
    tuning._KNOWN.clear()
    return recalled(key)


def test_a_tile_outlasts_its_process(folder):
    assert recalled("up") is None
    remember("up", SMALL), remember("down", SMALL), remember("down", LARGE)
    assert recalled("up") == SMALL
    assert [recalled_anew(key) for key in ("up", "down", "other")] == [SMALL, LARGE, None]


def test_a_tile_is_only_for_its_gpu_its_triton_and_its_kernels(folder, monkeypatch):
    remember("up", SMALL)
    with operators_on(GFX942):
        assert recalled("up") is None
    for change in ((triton, "__version__", "9.9.0"), (tuning, "_source", lambda: "edited")):
        with monkeypatch.context() as changed:
            changed.setattr(*change)
            assert recalled_anew("up") is None
    assert recalled_anew("up") == SMALL


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"64", b"65", 1), lambda b: b"\xff\xfe\n" + b]
)
def test_a_damaged_record_is_ignored_and_replaced(folder, damage):
    remember("up", SMALL)
    (file,) = folder.rglob("*.tile")
    file.write_bytes(damage(file.read_bytes()))
    assert recalled_anew("up") is None
    remember("up", LARGE)
    assert recalled_anew("up") == LARGE


def test_the_record_of_another_key_is_ignored(folder):
    remember("up", SMALL), remember("down", LARGE)
    one, other = folder.rglob("*.tile")
    one.write_bytes(other.read_bytes())
    assert [recalled_anew("up"), recalled_anew("down")] in ([SMALL, None], [None, LARGE])


def test_a_cache_that_cannot_be_written_leaves_the_tile_in_memory(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "file"))
    remember("up", SMALL)
    assert recalled("up") == SMALL and recalled_anew("up") is None


def test_a_reader_sees_whole_records_while_others_write(folder):
    def write_and_read(tile):
        remember("up", tile)
        return tuning._read(tuning._setting(0), "up")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, [SMALL, LARGE] * 50)) <= {SMALL, LARGE}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
def test_the_choice_with_least_work_wins():
    x = torch.ones(1 << 26, device="cuda")
    assert fastest([1 << 26, 1 << 10, 1 << 25], lambda count: x[:count].neg_()) == 1 << 10
