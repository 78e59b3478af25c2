"""The examples of the pages on PyTorch, Triton and NVIDIA run."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), flags=re.DOTALL))


def test_pytorch(device):
    names = {}
    exec(examples("pytorch.md", "python"), names)
    assert (names["codes"].shape, names["scales"].shape) == ((4, 16, 128), (4, 16, 4))
    assert names["y"].device.type == device


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or bool(torch.version.hip), reason="needs an NVIDIA GPU")
def test_triton_and_nvidia(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for command in (examples("triton.md", "sh") + examples("nvidia.md", "sh")).splitlines():
        assert cli(*shlex.split(command)[1:]).status == 0
    Path("example.py").write_text(examples("triton.md", "python"))
    assert runpy.run_path("example.py")["out"].float().isfinite().all()
