import pytest

from metatrail.orchestrator.tracking import tracker

tracker.configure_mlflow()


@pytest.fixture(autouse=True)
def brisk_tracker(monkeypatch):
    monkeypatch.setattr(tracker, "PAUSE_SECONDS", 0.01)
