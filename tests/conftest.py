import os
from pathlib import Path

import pytest
import torch

from metatrail.orchestrator.execution.local import connect

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def embedded_ray():
    with connect(cpus=2):
        yield


@pytest.fixture(scope="session", autouse=True)
def own_surroundings(tmp_path_factory):
    """Tests neither fill the user's cache nor report to the user's tracking server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def real_data():
    if "METATRAIL_DATA" not in os.environ:
        pytest.skip("METATRAIL_DATA is not set")
    return Path(os.environ["METATRAIL_DATA"])
