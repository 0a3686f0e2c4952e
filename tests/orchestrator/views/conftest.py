import pytest

from metatrail.orchestrator.views import database, tracking

tracking.configure_mlflow()


@pytest.fixture(autouse=True)
def brisk_tracker(monkeypatch, tmp_path_factory):
    """With short pauses, and a cache of the tests' own."""
    cache = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setattr(database, "CACHE", cache / "metatrail")
    monkeypatch.setattr(tracking, "PAUSE_SECONDS", 0.01)
