import pytest

from metatrail.orchestrator.views import tracking

tracking.configure_mlflow()


@pytest.fixture(autouse=True)
def brisk_tracker(monkeypatch):
    monkeypatch.setattr(tracking, "PAUSE_SECONDS", 0.01)
