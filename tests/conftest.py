import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import settings
from offline import Guard

# ONNX Runtime reports to its makers unless this is set first, and some tests import it themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def reference():
    folder = os.environ.get("FEINT_REFERENCE")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FEINT_REFERENCE does not name the folder of reference models")
    return Path(folder)


@pytest.fixture(scope="session")
def zoo(reference):
    """`zoo(name, count)` gives a reference model, its first test inputs and its radius."""
    definitions = SimpleNamespace(**runpy.run_path(str(reference / "zoo.py")))

    def load(name, count):
        with np.load(reference / definitions.DATASET[name]) as file:
            data = torch.tensor(file["x"][:count]) / 255, torch.tensor(file["y"][:count])
        return definitions.load(name), data, definitions.EPS[name]

    return load


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def offline(tmp_path_factory, monkeypatch):
    """Fails a test that asks for anything but loopback. Every test that starts Ray needs it."""
    guard = Guard(tmp_path_factory.mktemp("guard"), monkeypatch)
    yield guard
    assert not guard.outside()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
