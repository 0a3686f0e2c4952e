"""The commands that use a model. They import what they need, so that help and errors are quick."""

import csv
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from metatrail.orchestrator.errors import Refusal

app = typer.Typer()

LABELLED = "Labelled images, in any form that images= takes."
Classifier = Annotated[Path, typer.Argument(metavar="CLASSIFIER", help="A folder that fit wrote.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[data.KEY=VALUE]...", help="How to read the images.", show_default=False
    ),
]
Trust = Annotated[
    bool, typer.Option("--trust-code", help="Run the learner or body that the model carries.")
]


@app.command()
def fit(
    model: Annotated[
        str,
        typer.Argument(help="A backbone's name or auto, OUT/models/LEARNER, or a classifier."),
    ],
    out: Annotated[Path, typer.Option(metavar="CLASSIFIER", help="The folder to write.")],
    settings: Settings = None,
    support: Annotated[str | None, typer.Option(metavar="IMAGES", help=LABELLED)] = None,
    drop: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL", help="A class to take out of the classifier."),
    ] = None,
    false_alarms: Annotated[
        float | None,
        typer.Option(help="The share of known images that may be called unknown; 0.05 at first."),
    ] = None,
    trust_code: Trust = False,
) -> None:
    """Fit a classifier to a few images of each class, or extend one, and save it."""
    from metatrail.orchestrator.models.fitted.classifier import check_free

    check_free(out.expanduser())
    from metatrail.orchestrator.models.fitted import fitting

    classifier = fitting.fit(
        model,
        support,
        *settings or [],
        drop=drop or [],
        false_alarms=false_alarms,
        trust_code=trust_code,
    )
    classifier.save(out)
    typer.echo(f"{classifier}\nClassifier: {out}")


@app.command()
def predict(
    model: Annotated[
        Path,
        typer.Argument(metavar="CLASSIFIER", help="Or, with --support, OUT/models/LEARNER."),
    ],
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...", help="Images or folders, and any data.KEY=VALUE for the support."
        ),
    ],
    top: Annotated[int, typer.Option(min=1, help="Rows for each image: its likeliest labels.")] = 1,
    support: Annotated[str | None, typer.Option(metavar="IMAGES", help=LABELLED)] = None,
    trust_code: Trust = False,
) -> None:
    """Label images. Prints CSV: path,label,probability,known,familiarity."""
    from metatrail.orchestrator.models.fitted.classifier import is_classifier, open_classifier
    from metatrail.orchestrator.report.table_formats import as_text

    table = csv.writer(sys.stdout, lineterminator="\n")
    if support is None:
        answers = open_classifier(model).answers(arguments, top)
        table.writerow(["path", "label", "probability", "known", "familiarity"])
        for path, label, chance, known, familiarity in answers:
            numbers = f"{chance:.4f}", "yes" if known else "no", f"{familiarity:.4f}"
            table.writerow([as_text(path), as_text(label), *numbers])
        return
    if is_classifier(model):
        raise Refusal(f"{model} has its classes: leave out --support, or add them with fit.")
    if top > 1:
        raise Refusal("--top needs a classifier. Make one with metatrail fit.")
    from metatrail.orchestrator.models.model import load

    settings = [each for each in arguments if re.match(r"data\.\w+=", each)]
    paths = [each for each in arguments if each not in settings]
    found = load(model, trust_code).adapt(support, *settings).predict(paths)
    table.writerow(["path", "label", "probability"])
    table.writerows([as_text(path), as_text(label), f"{x:.4f}"] for path, label, x in found)


@app.command()
def evaluate(
    classifier: Classifier,
    images: Annotated[str, typer.Argument(metavar="IMAGES", help=LABELLED)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For evaluation.json and .html.")],
    settings: Settings = None,
) -> None:
    """Score a classifier on images that it has not seen. Other classes count as unknown."""
    from metatrail.orchestrator.models.fitted.classifier import check_writable, open_classifier

    check_writable(out.expanduser())
    evaluation = open_classifier(classifier).evaluate(images, *settings or [])
    evaluation.save(out)
    typer.echo(f"{evaluation}\nReport: {out / 'evaluation.html'}")


@app.command()
def export(
    classifier: Classifier,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
) -> None:
    """Write a classifier as one file that ONNX Runtime alone can run."""
    from metatrail.orchestrator.models.fitted.classifier import open_classifier

    open_classifier(classifier).export_onnx(onnx)
