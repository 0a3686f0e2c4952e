"""What MLflow's UI opens on: saved views of the runs, and a browser's first settings.

MLflow documents neither format, so tests/orchestrator/tracking/test_browser.py holds it to them.
"""

import json
from typing import Any

from metatrail.orchestrator.report.analysis import unique
from metatrail.orchestrator.storage.schema import Sweep
from metatrail.orchestrator.tracking.runs import ORDER, curve_key

VIEW_TAG, RESULTS = "mlflow.sharedViewState.", "results"
MOST_CHARTS = 8  # a tag's length is limited; MLflow adds the other charts further down


def view_tags(sweep: Sweep) -> dict[str, str]:
    """The experiment's tags that hold its saved views."""
    trials = _columns(
        ("params", "experiment", 125),
        ("tags", "status", 90),
        ("metrics", "step", 90),
        ("metrics", "score", 110),
        ("metrics", "seconds", 90),
        name_width=300,
    )
    return {
        VIEW_TAG + name: json.dumps({"name": name.title(), "createdAt": 0, "state": json.dumps(x)})
        for name, x in {RESULTS: _results(sweep) | _curves(sweep), "trials": trials}.items()
    }


def browser_defaults(sweep: Sweep, experiment_id: str) -> bytes:
    """A script for what MLflow keeps in the browser alone. The user's own choices stay."""
    runs_page = f'MLflowLocalStorage-1.1-ExperimentPage-["{experiment_id}"]-ReactComponentState'
    settings = {
        "mlflow.workflowType_v1": "machine_learning",
        "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": True,
        runs_page: _results(sweep),
    }
    lines = (
        f"localStorage[{json.dumps(name)}] ??= {json.dumps(json.dumps(value))};"
        for name, value in settings.items()
    )
    return f"<script>{''.join(lines).replace('<', r'\u003c')}</script>".encode()


def _results(sweep: Sweep) -> dict[str, Any]:
    return {
        "searchFilter": "tags.kind = 'learner'",
        "orderByKey": f"tags.`{ORDER}`",
        "orderByAsc": True,
        **_columns(
            ("tags", "rank", 145),
            ("params", "experiment", 130),
            ("tags", "test", 175),
            ("metrics", "seconds", 85),
            ("metrics", "gradients", 90),
            ("attributes", "Models", 110),
            ("attributes", "Dataset", 200),
            ("tags", "notes", 400),
            name_width=280 if sweep.is_grid else 115,
        ),
    }


def _columns(*columns: tuple[str, str, int], name_width: int) -> dict[str, Any]:
    widths = {f"{kind}.`{name}`": width for kind, name, width in columns}
    name = "attributes.`Run Name`"
    return {
        "selectedColumns": [*widths],
        "columnOrder": [name, *widths],
        "columnWidths": {name: name_width} | widths,
    }


def _curves(sweep: Sweep) -> dict[str, Any]:
    """The chart view begins with the learners' mean curves, in one chart for each experiment."""
    chart = {"type": "LINE", "metricSectionId": "curve", "xAxisKey": "step", "lineSmoothness": 0}
    keys = unique(map(curve_key, sweep.experiments))[:MOST_CHARTS]
    return {
        "compareRunSections": [{"uuid": "curve", "name": "curve", "display": True, "columns": 2}],
        "compareRunCharts": [
            chart | {"uuid": key, "metricKey": key, "isGenerated": True} for key in keys
        ],
        "isAccordionReordered": True,
    }
