"""`evaluation.json`, and `evaluation.html`, which carries its own pictures."""

import base64
import io
import json
from collections import defaultdict
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from metatrail.datasets.files.images import read_image
from metatrail.datasets.types import Picture
from metatrail.orchestrator.models.fitted.evaluation import Evaluation
from metatrail.orchestrator.storage.store import write_together

SIDE = 112
IN_A_ROW = 4


def write_evaluation(evaluation: Evaluation, folder: Path) -> None:
    scores = json.dumps(evaluation.scores, indent=1).encode()
    html = page(evaluation).encode(errors="replace")
    write_together({folder / "evaluation.json": scores, folder / "evaluation.html": html})


def page(evaluation: Evaluation) -> str:
    card, others = evaluation.classifier.card, set(evaluation.scores["unknown_classes"])

    def data_url(picture: Picture) -> str:
        image = read_image(picture, SIDE, card.preprocessing.get("levels"))
        image.thumbnail((SIDE, SIDE))
        image.save(buffer := io.BytesIO(), "JPEG", quality=80, comment=b"")
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    by_answer = defaultdict(list)
    for each in sorted(evaluation.marked, key=lambda each: -each.answer.probability):
        by_answer[each.truth, each.answer.label].append(each)
    passed = [each for each in evaluation.marked if each.truth in others and each.answer.known]
    passed.sort(key=lambda each: -each.answer.familiarity)
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("evaluation.html.jinja").render(
        scores=evaluation.scores,
        card=card,
        examples=lambda truth, answer: by_answer[truth, answer][:IN_A_ROW],
        passed=passed[: 3 * IN_A_ROW],
        data_url=data_url,
    )
