import pytest

from metatrail.datasets.sources import cifar, cub, domains, omniglot, rainbow


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "images"


@pytest.fixture(autouse=True)
def no_mirrors(monkeypatch):
    """No test reaches a real data set's host, even when a reader is broken."""
    named = {
        cifar: ("BINARY",),
        cub: ("ARCHIVE",),
        omniglot: ("BACKGROUND", "EVALUATION"),
        domains: ("FLOWERS", "FLOWER_LABELS", "AIRCRAFT"),
    }
    for module, names in named.items():
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name)._replace(mirrors=()))
    monkeypatch.setattr(rainbow, "MNIST", [each._replace(mirrors=()) for each in rainbow.MNIST])
