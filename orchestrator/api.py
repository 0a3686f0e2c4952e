"""Metatrail from Python: `run` a sweep, `load` a model, `fit` a classifier.

MLflow opens models through here too.
"""

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import Console

from metatrail.orchestrator.errors import Refusal, SweepError, refuse_windows
from metatrail.orchestrator.models.classifier import Classifier, Prediction
from metatrail.orchestrator.models.fitted.classifier import Answer, FittedClassifier
from metatrail.orchestrator.models.fitted.classifier import open_classifier as load_classifier
from metatrail.orchestrator.models.fitted.fitting import fit
from metatrail.orchestrator.models.model import Model, load

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = [
    "Answer",
    "Classifier",
    "FittedClassifier",
    "Model",
    "Prediction",
    "Refusal",
    "SweepError",
    "fit",
    "load",
    "load_classifier",
    "results",
    "run",
]


def run(*overrides: str, **settings: Any) -> "DataFrame":
    """Start or resume a sweep, and return its summary.

    `run("search.trials=4", experiment="omniglot", learners=["hml", "maml"])`

    `images` is a path, or a torch or Hugging Face data set, or a dict of data sets by split.
    """
    refuse_windows()
    from metatrail.orchestrator.config import loading
    from metatrail.orchestrator.sweep import run_sweep

    images = settings.get("images")
    data_set = None if isinstance(images, str | os.PathLike) else settings.pop("images", None)
    arguments = [*overrides, *(f"{key}={as_typed(value)}" for key, value in settings.items())]
    loaded = loading.load(arguments)
    if data_set is not None:
        from metatrail.datasets.sources.own.in_memory import saved

        loaded = loading.load([*arguments, f"images={saved(data_set, loaded.cache)}"])
    if not run_sweep(loaded, Console(highlight=False)):
        raise SweepError(
            f"A learner ended without a result. results({str(loaded.out)!r}) has the rest."
        )
    return results(loaded.out)


def results(out: str | os.PathLike[str]) -> "DataFrame":
    """The rows of a sweep's summary.csv."""
    from pandas import DataFrame

    from metatrail.orchestrator.report.summary import Row, summary_columns, summary_rows
    from metatrail.orchestrator.storage.store import Store

    store = Store(os.fspath(out))
    return DataFrame(summary_rows(store), columns=Row._fields)[[*summary_columns(store)]]


def as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class TableModel:
    """A model as MLflow serves it: one table of `path` and `label`, in which the rows that have a
    label are the support, and the others are predicted."""

    model: Model

    def predict(self, table: "DataFrame", params: object = None) -> "DataFrame":
        from pandas import DataFrame

        if not {"path", "label"} <= set(table.columns):
            raise Refusal(
                "The table needs the columns path and label, with no label on the queries."
            )
        known = table["label"].notna() & (table["label"] != "")
        by_label = table.loc[known, "path"].groupby(table.loc[known, "label"].map(label_text))
        support = {str(label): list(paths) for label, paths in by_label}
        found = self.model.adapt(support).predict(table.loc[~known, "path"])
        return DataFrame(found, columns=Prediction._fields)


def label_text(label: object) -> str:
    """The queries' empty cells turn a column of whole numbers into floats."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _load_pyfunc(path: str) -> TableModel:
    return TableModel(load(path, trust_code=os.environ.get("METATRAIL_TRUST_CODE") == "1"))
