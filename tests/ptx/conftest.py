import pytest
from ptx import model

import wavesmith as ws
from wavesmith.gpu import cuda


@pytest.fixture(params=["model", pytest.param("gpu", marks=pytest.mark.gpu)])
def execute(request):
    """Runs a kernel: once on the model of PTX, and once on a GPU."""
    if request.param == "model":
        return model.run
    request.getfixturevalue("gpu")
    return cuda.run


@pytest.fixture
def gpu():
    try:
        return cuda.device_name()
    except ws.Error as error:
        pytest.skip(str(error))
