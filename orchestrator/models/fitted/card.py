"""`classifier.json`: what a classifier knows of itself."""

from typing import Any

from pydantic import BaseModel

FORMAT = 1
CARD = "classifier.json"


class Calibration(BaseModel):
    """Found by holding support images out of the fit in turn."""

    held_out: int = 0  # 0 if no class has two distinct images, and the rest is then a guess
    accuracy: float | None = None  # percent, of those images
    sharpness: float  # multiplies the scores
    threshold: float  # the least familiarity of a known image
    false_alarms: float | None = None  # the share of the classes' own images that fall below it


class Card(BaseModel):
    format: int = FORMAT
    source: str  # the backbone or learner, by name
    labels: list[str]
    preprocessing: dict[str, Any]
    calibration: Calibration
    asked_false_alarms: float
    sha256: dict[str, str] = {}  # of its other files
