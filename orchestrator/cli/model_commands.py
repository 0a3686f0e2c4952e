"""The commands that use a model. They import what they need, so that help and errors are quick."""

import csv
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="OUT/models/LEARNER")],
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...", help="Images or folders, and any data.KEY=VALUE for the support."
        ),
    ],
    support: Annotated[Path, typer.Option(help="Labelled images, in any form that images= takes.")],
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the learner.py that the model carries.")
    ] = False,
) -> None:
    """Adapt a model to new classes and label images. Prints CSV: path,label,probability."""
    from metatrail.orchestrator.models.model import load
    from metatrail.orchestrator.report.table_formats import as_text

    settings = [each for each in arguments if re.match(r"data\.\w+=", each)]
    paths = [each for each in arguments if each not in settings]
    found = load(model, trust_code).adapt(support, *settings).predict(paths)
    rows = ([as_text(path), as_text(label), f"{chance:.4f}"] for path, label, chance in found)
    csv.writer(sys.stdout, lineterminator="\n").writerows([["path", "label", "probability"], *rows])
