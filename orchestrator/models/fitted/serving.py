"""A classifier as MLflow loads and serves it. It takes images' content, and never opens a path."""

import base64
import re
from dataclasses import dataclass
from typing import Any

from mlflow.exceptions import MlflowException
from pandas import DataFrame

from metatrail.orchestrator.models.fitted.classifier import (
    Answer,
    FittedClassifier,
    open_classifier,
)


@dataclass(frozen=True)
class Served:
    classifier: FittedClassifier

    def predict(self, table: DataFrame, params: dict[str, Any] | None = None) -> DataFrame:
        """A row for each image."""
        contents = [content_of(text, row) for row, text in enumerate(table["image"], 1)]
        answers = []
        for row, found in enumerate(self.classifier.encoder.each(contents), 1):
            if isinstance(found, Exception):
                raise refused(f"Image {row} cannot be read: {found}.")
            answers += self.classifier.answer("", found, top=1)
        answered = DataFrame(answers, columns=Answer._fields).drop(columns="path")
        return answered.assign(known=["yes" if each.known else "no" for each in answers])


def content_of(text: Any, row: int) -> bytes:
    """From base64, which may be cut into lines or come as a browser's data URL."""
    try:
        return base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", text), validate=True)
    except (ValueError, TypeError):
        raise refused(
            f"Image {row} is not base64. Send a file's content in that form, and not its path."
        ) from None


def refused(cause: str) -> MlflowException:
    error: MlflowException = MlflowException.invalid_parameter_value(cause)
    return error


def _load_pyfunc(path: str) -> Served:
    classifier = open_classifier(path)
    classifier.encoder.warm_up()
    return Served(classifier)
