"""DTensors and FSDP. The ranks are forked from a process of their own, which imports PyTorch once for all."""

import os
import subprocess
import sys
from pathlib import Path


def test_sharded_calls_give_what_whole_ones_do(tmp_path):
    command = [sys.executable, Path(__file__).with_name("on_four_ranks.py"), tmp_path / "store"]
    ranks = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert ranks.returncode == 0, ranks.stderr
