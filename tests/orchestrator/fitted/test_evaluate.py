import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from metatrail.datasets.specs import DataError


def test_scores_equal_scikit_learns_and_labels_stay_text(classifier, photos, tmp_path):
    test = shutil.copytree(photos / "test", tmp_path / "test")
    for n in (0, 1):
        (test / f"007/{n}.png").rename(test / f"<b>pear/wrong{n}.png")
    classifier.evaluate(test).save(tmp_path / "out")
    scores = json.loads((tmp_path / "out/evaluation.json").read_text())
    answers = classifier.predict(test)
    truth = np.array([each.path.split("/")[-2] for each in answers])
    _, labels, chances, _, familiarity = map(np.array, zip(*answers, strict=True))
    known = truth != "other"
    right = (labels == truth)[known]
    assert scores["accuracy"] == pytest.approx(100 * 22 / 24) == 100 * right.mean()
    assert scores["accuracy_interval"] == pytest.approx([74.2, 97.7], abs=0.1)
    assert scores["unknown_auroc"] == pytest.approx(metrics.roc_auc_score(known, familiarity))
    gaps = np.bincount((chances[known] * 10).astype(int).clip(max=9), right - chances[known])
    assert scores["calibration_error"] == pytest.approx(abs(gaps).sum() / 24)
    assert scores["recall"]["<b>pear"] == {"images": 8, "percent": 75}
    assert scores["confused"] == [{"label": "<b>pear", "taken_for": "007", "images": 2}]
    page = (tmp_path / "out/evaluation.html").read_text()
    assert "&lt;b&gt;pear" in page and "<b>" not in page and page.count("data:image/jpeg") >= 4


def test_the_supports_own_images_are_never_scored(classifier, photos, tmp_path):
    test = shutil.copytree(photos / "test", tmp_path / "test")
    shutil.copy(photos / "train/007/0.png", test / "007/renamed.png")
    with pytest.raises(DataError, match=r"(?s)renamed\.png.*data\.unmatched=skip"):
        classifier.evaluate(test)
    for path in photos.glob("train/*/*"):
        (tmp_path / "copies" / path.parent.name).mkdir(parents=True, exist_ok=True)
        copy = tmp_path / "copies" / path.parent.name / f"{path.stem}.jpg"
        Image.open(path).resize((120, 120), Image.Resampling.LANCZOS).save(copy, quality=95)
    shutil.copy(tmp_path / "copies/007/1.jpg", test / "007")
    scores = classifier.evaluate(test, "data.unmatched=skip").scores
    assert (scores["images"], scores["left_out"]) == (24, 2)
    with pytest.raises(DataError, match="near-copies"):
        classifier.evaluate(tmp_path / "copies")
    assert classifier.evaluate(tmp_path / "copies", "data.near_copies=keep").scores["images"] == 24


def test_images_of_none_of_its_classes_are_refused(classifier, photos):
    with pytest.raises(DataError, match="None of these classes"):
        classifier.evaluate({"other": [photos / "test/other/0.png"]})
