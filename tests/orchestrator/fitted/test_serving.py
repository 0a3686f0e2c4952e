"""A classifier in other hands: MLflow's server, and ONNX Runtime alone."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from metatrail.datasets.files import images
from metatrail.datasets.sharding import backbone
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models.fitted.encoder import Graph
from metatrail.orchestrator.models.fitted.onnx_file import framer


def test_mlflows_server_labels_content_and_answers_bad_input_with_the_cause(
    classifier, saved, photos, monkeypatch
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.pyfunc
    from mlflow.pyfunc.scoring_server import invocations

    model, files = mlflow.pyfunc.load_model(str(saved)), sorted(photos.glob("test/*/0.png"))

    def ask(*texts):
        body = json.dumps({"inputs": {"image": texts}})
        found = invocations(body, "application/json", model, model.metadata.get_input_schema())
        return json.loads(found.response)["predictions"]

    texts = [base64.encodebytes(file.read_bytes()).decode() for file in files]
    found = ask(f"data:image/png;base64,{texts[0]}", *texts[1:])
    assert [(x["label"], x["probability"], x["known"] == "yes") for x in found] == [
        each[1:4] for each in classifier.predict(files)
    ]
    for bad, cause in (str(files[0]), "not base64"), ("bm90aGluZw==", "not a JPEG"):
        with pytest.raises(mlflow.MlflowException, match=f"Image 2 .*{cause}") as raised:
            ask(texts[0], bad)
        assert raised.value.get_http_status_code() == 400


def test_its_wheel_serves_it_without_pytorch_or_ray(saved, photos):
    wheel = saved / (saved / "requirements.txt").read_text().split()[-1]
    program = """
import base64, sys, pandas
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in repr(each).lower()]
sys.path[:] = [sys.argv[1], *(each for each in sys.path if "editable" not in each)]
sys.modules.update(dict.fromkeys(["torch", "ray", "transformers", "onnx", "rich", "hydra"]))
from metatrail.orchestrator.models.fitted import serving
assert serving.__file__.startswith(sys.argv[1])
text = base64.b64encode(open(sys.argv[3], "rb").read()).decode()
print(serving._load_pyfunc(sys.argv[2]).predict(pandas.DataFrame({"image": [text]})).label[0])
"""
    command = ["env", "MLFLOW_DISABLE_TELEMETRY=true", sys.executable, "-c", program]
    found = subprocess.check_output([*command, wheel, saved, photos / "test/007/0.png"], text=True)
    assert found == "007\n"


def test_the_onnx_file_gives_the_same_answers_for_photos_of_any_size(classifier, photos, tmp_path):
    (file := tmp_path / "shelf.onnx").write_text("mine")
    with pytest.raises(Refusal, match="written over"):
        classifier.export_onnx(file)
    file.unlink()
    for _ in range(2):
        classifier.export_onnx(file)
    session = Graph(file.read_bytes()).session(1)
    for answer in classifier.predict(photos / "test"):
        pixels = np.asarray(Image.open(answer.path))
        (label,), chances, (familiarity,), _ = session.run(None, {"image": pixels})
        assert label == answer.label
        assert (chances.max(), familiarity) == pytest.approx(answer[2::2], abs=0.02)


@pytest.mark.parametrize(
    "preprocessing",
    [
        {"size": 28, "grey": True, "invert": True},
        {"backbone": {"resize": [36], "crop": [32, 32], "resample": 3}},
        {"backbone": {"resize": [24, 32], "crop": [24, 32], "resample": 2}},
    ],
)
def test_the_files_resizing_is_pillows(preprocessing):
    random, fit = (
        np.random.default_rng(0),
        backbone.fit if "backbone" in preprocessing else images.fit,
    )
    for height, width in random.integers(5, 300, (10, 2)):
        pixels = random.integers(256, size=(height, width, 3), dtype=np.uint8)
        expected = images.to_array(fit(Image.fromarray(pixels), preprocessing))
        found = framer(preprocessing)(torch.from_numpy(pixels))[0].numpy()
        assert abs(found.astype(int) - expected).mean() < 0.7
