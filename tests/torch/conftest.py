from importlib.util import find_spec

import pytest

# This folder is itself importable as `torch`, as a namespace package with no origin.
collect_ignore_glob = [] if getattr(find_spec("torch"), "origin", None) else ["*"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Makes tensors on the CPU, and once more on a GPU, from one seed."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    torch.manual_seed(0)
    torch.set_default_device(request.param)
    yield request.param
    torch.set_default_device(None)
