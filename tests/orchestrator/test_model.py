"""Exported models: the same answers as the run, on files, in a process without Ray."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from exported_models import export, write_classes
from PIL import Image
from sample_data import noise, write
from toy_problems import FEW_SHOT, ONLINE, images, stream_data, toy_survey

from metatrail.algorithms.bodies import conv
from metatrail.algorithms.core import Key, Task
from metatrail.algorithms.engine import chunks
from metatrail.algorithms.online import task_clustering
from metatrail.algorithms.online.osml_plus import signatures
from metatrail.datasets.specs import DataError
from metatrail.orchestrator import api
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.models import model as models
from metatrail.orchestrator.models.export import exported
from metatrail.orchestrator.models.model import BUFFERED_IMAGES, packed
from metatrail.orchestrator.storage.checkpoint import pack
from metatrail.orchestrator.trial.build import build_learner, build_network
from metatrail.orchestrator.trial.loop import restore


@pytest.fixture(scope="module")
def hml(tmp_path_factory):
    return export(tmp_path_factory.mktemp("hml"), "hml")


def test_a_model_gives_the_logits_of_its_run(hml, tmp_path):
    folder, study = hml
    support, queries = write_classes(tmp_path / "support", {"a": 2, "b": 2, "c": 2})
    entry, images = study.finals[0], torch.from_numpy(stream_data(noise=0.03).inputs)
    state, progress = restore(study.queue.store.checkpoint(entry.trial), "cpu")
    chosen = next(r.chosen for r in progress.results if (r.variant, r.setting) == ("", "3w1s"))
    spec = entry.spec.model_copy(deep=True)
    spec.learner.options |= chosen
    task = Task(images, np.array([0, 1, 20, 21, 40, 41]), np.arange(6) // 2, 3)
    predict = build_learner(spec, build_network(spec, "cpu")).adapt(
        state, task.take(np.arange(6)), Key(())
    )
    expected = predict(images[None, [19, 39, 59]] / 255)[0]
    torch.testing.assert_close(api.load(folder).adapt(support).logits(queries), expected)


def test_predict_prints_csv_without_ray_and_keeps_labels_as_text(hml, tmp_path):
    labels = ["=1+1", "007", 'Ünï, "cøde"']
    support, queries = write_classes(tmp_path / "support", dict.fromkeys(labels, 2))
    blocked = "import sys; sys.modules.update(ray=None, mlflow=None, hydra=None)"
    program = f"{blocked}; from metatrail.orchestrator.cli.main import main; main()"
    command = [sys.executable, "-c", program, "predict", hml[0], "--support", support, *queries]
    header, *rows = csv.reader(io.StringIO(subprocess.check_output(command, text=True)))
    assert header == ["path", "label", "probability"]
    assert [row[:2] for row in rows] == [
        [str(path), label] for path, label in zip(queries, ["'=1+1", *labels[1:]], strict=True)
    ]
    assert all(1 / 3 < float(row[2]) <= 1 for row in rows)


def test_a_large_class_does_not_swallow_the_small_ones(hml, tmp_path):
    support, queries = write_classes(tmp_path / "support", {"a": 18, "b": 1, "c": 2})
    found = api.load(hml[0]).adapt(support).predict(queries)
    assert [each.label for each in found] == ["a", "b", "c"]


@pytest.mark.parametrize("name", [name for name in ONLINE + FEW_SHOT if "_large" not in name])
def test_every_model_adapts_to_fewer_or_more_classes_than_it_trained_on(name, tmp_path):
    longer = ["learner.all.beta5=0.03", "training.finetune_steps=20", "data.tasks=3"]
    model = api.load(export(tmp_path, name, *(longer if name in ONLINE else []))[0])
    before = pack(model.state)
    for labels in ("ab", "abcde"):
        support, queries = write_classes(tmp_path / labels, dict.fromkeys(labels, 3))
        assert "".join(each.label for each in model.adapt(support).predict(queries)) == labels
    assert pack(model.state) == before


def test_an_online_model_learns_one_more_task_and_is_saved(tmp_path):
    model = api.load(export(tmp_path, "osml")[0])
    support, queries = write_classes(tmp_path / "new", {"x": 4, "y": 4})
    learned = model.learn(support)
    learned.save(tmp_path / "next")
    again = api.load(tmp_path / "next")
    assert (len(model.state["pathways"]), len(again.state["pathways"])) == (5, 6)
    assert torch.equal(*(each.adapt(support).logits(queries) for each in (learned, again)))
    with pytest.raises(Refusal, match="up to 3 classes"):
        model.learn(write_classes(tmp_path / "wide", dict.fromkeys("abcd", 2))[0])


def test_a_model_carries_only_the_tasks_in_its_buffer_however_many_it_learns(tmp_path):
    model = api.load(export(tmp_path, "osml_plus", "learner.osml_plus.buffer=2")[0])
    support, _ = write_classes(tmp_path / "new", {"x": 4, "y": 4})
    model.learn(support).learn(support).save(tmp_path / "next")
    assert [len(task.pool) for task in model.tasks] == [0, 0, 0, 36, 36]
    assert [len(task.pool) for task in api.load(tmp_path / "next").tasks] == [0] * 5 + [8, 8]


@pytest.mark.parametrize("name", ["ftml", "osml_plus"])
def test_a_shared_head_answers_for_labels_that_it_knows(name, tmp_path):
    settings = ["learner.all.beta3=0.02", "learner.all.meta_steps=8", "learner.all.beta5=1e-9"]
    model = api.load(export(tmp_path, name, *settings, data=stream_data(shared_labels=True))[0])
    support, queries = write_classes(tmp_path / "known", {"1": 4, "2": 4}, first=1)
    assert [each.label for each in model.adapt(support).predict(queries)] == ["1", "2"]
    with pytest.raises(Refusal, match="share the labels 0, 1, 2"):
        model.learn(support)


def test_a_packed_task_is_bounded_and_keeps_its_small_classes():
    labels = np.array([0] * 900 + [1] * 3)
    task = packed(Task(torch.arange(903), np.arange(903), labels, 2), with_images=True)
    assert np.bincount(task.labels).tolist() == [BUFFERED_IMAGES - 3, 3]
    assert task.pool[task.labels == 1].tolist() == [900, 901, 902]


def test_mlflow_loads_a_model(hml, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.pyfunc
    import pandas as pd

    support, queries = write_classes(tmp_path / "support", {"a": 1, "b": 1})
    paths = [support / "a/0.png", support / "b/0.png", *queries]
    served = mlflow.pyfunc.load_model(str(hml[0]))
    for labels in (["a", "b"], [7, 8], [0.5, 7], ["007", "7.0"]):
        table = pd.DataFrame({"path": list(map(str, paths)), "label": [*labels, None, None]})
        assert list(served.predict(table)["label"]) == list(map(str, labels))


def test_bad_models_and_support_sets_are_refused(hml, tmp_path):
    model = api.load(hml[0])
    support, _ = write_classes(tmp_path / "one", {"a": 2})
    with pytest.raises(DataError, match="2 or more classes"):
        model.adapt(support)
    with pytest.raises(DataError, match=r"nothing\.png does not exist"):
        model.adapt(write_classes(tmp_path / "two", {"a": 1, "b": 1})[0]).predict("nothing.png")
    with pytest.raises(Refusal, match="holds no model"):
        api.load(tmp_path)
    model.save(tmp_path / "cut")
    (tmp_path / "cut/model.safetensors").write_bytes(b"half")
    with pytest.raises(Refusal, match="damaged"):
        api.load(tmp_path / "cut")
    (tmp_path / "cut/model.json").write_text('{"format": 99}')
    with pytest.raises(Refusal, match="format 99"):
        api.load(tmp_path / "cut")


@pytest.mark.parametrize(
    "target",
    ["os.system", "metatrail.algorithms.core:hashlib", "metatrail.algorithms.core.np.load"],
)
def test_a_model_cannot_name_other_code_to_run(hml, tmp_path, target):
    api.load(hml[0]).save(tmp_path)
    card = json.loads((tmp_path / "model.json").read_text())
    card["spec"]["learner"]["target"] = target
    (tmp_path / "model.json").write_text(json.dumps(card))
    with pytest.raises(Refusal, match="trust-code"):
        api.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "MLmodel"])
def test_saving_writes_over_our_own_model_and_nothing_else(name, hml, tmp_path):
    model = api.load(hml[0])
    (tmp_path / name).write_bytes(foreign := safetensors.torch.save({"weight": torch.ones(2)}))
    with pytest.raises(Refusal, match=f"{name} is not part of a Metatrail model"):
        model.save(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [foreign]
    for _ in range(2):
        model.save(tmp_path / "ours")


def test_the_support_is_read_as_a_sweeps_images_are(hml, tmp_path):
    model = api.load(hml[0])
    support, _ = write_classes(tmp_path / "shop/Fruit", {"Apple": 1, "Pear": 2})
    write_classes(tmp_path / "shop/Vegetable", {"Leek": 2}, first=2)
    for query in tmp_path.glob("shop/*.png"):
        query.rename(tmp_path / query.name)
    Image.open(support / "Apple/0.png").save(support / "Apple/upload", "JPEG")
    (support / "Apple/0.png").unlink()
    assert model.adapt(support.parent).labels == ["Apple", "Leek", "Pear"]
    assert [each.path for each in model.adapt(support).predict(support / "Apple")] == [
        str(support / "Apple/upload")
    ]
    shutil.copy(support / "Apple/upload", support / "Pear/stray.jpg")
    with pytest.raises(DataError, match="same image is in two classes"):
        model.adapt(support)
    (support / "Pear/Anjou").mkdir()
    (support / "Pear/stray.jpg").unlink()
    (support / "Pear/0.png").rename(support / "Pear/Anjou/0.png")
    with pytest.raises(DataError, match=r"(?s)Fruit/Pear/Anjou.*data\.layout=ANY/CLASS"):
        model.adapt(support.parent)
    assert model.adapt(support.parent, "data.layout=ANY/CLASS").labels == ["Apple", "Leek", "Pear"]


@pytest.mark.parametrize("name", ["osml", "osml_plus", "dpm", "hsml", "ftml", "joint"])
def test_a_model_holds_no_images_and_still_learns_for_its_owner(name, tmp_path):
    out, shared = tmp_path / "out", tmp_path / "elsewhere"
    folder, study = export(out, name)
    data = stream_data()
    whole = exported(study, study.finals[0], toy_survey(study.experiment, data), data)
    image = whole.tasks[-1].pool[0].numpy().tobytes()
    support, queries = write_classes(tmp_path / "new", {"x": 4, "y": 4})
    api.load(folder).learn(support).save(tmp_path / "taught")
    whole.save(tmp_path / "asked", with_images=True)
    holders = {p.parent.name for p in tmp_path.rglob("*.safetensors") if image in p.read_bytes()}
    assert holders == {"replay", "asked"}
    twice = api.load(tmp_path / "taught").learn(support)
    assert pack(twice.state) == pack(whole.learn(support).learn(support).state)

    shutil.copytree(folder, shared)
    moved = out.rename(tmp_path / "moved")
    api.load(moved / "model").learn(support)
    for kept in ("asked", "taught"):  # neither depends on the sweep
        api.load(tmp_path / kept).learn(support)
    logits = (each.adapt(support).logits(queries) for each in (whole, api.load(shared)))
    assert torch.equal(*logits)
    with pytest.raises(Refusal, match="with_images=True"):
        api.load(shared).learn(support)


def test_a_shared_models_signatures_show_no_mean_images(tmp_path):
    folder, study = export(tmp_path, "osml_plus", data=stream_data(shared_labels=True))
    state, _ = restore(study.queue.store.checkpoint(study.finals[0].trial), "cpu")
    before, after = signatures(state["buffer"]), signatures(api.load(folder).state["buffer"])
    assert (len(before[0]), len(after[0])) == (3 * 64, 128)
    assert task_clustering.distances(after) == pytest.approx(
        task_clustering.distances(before), rel=0.25
    )


def faint_classes(folder, counts):
    """Patterns that noise nearly hides, so that a few images cannot settle a class."""
    random = np.random.default_rng(1)
    pixels = images(0.3 + 0.4 * random.random((len(counts), 4, 4, 3)), 100, random, 0.3)
    paths = [folder / f"{n}.png" for n in range(len(pixels))]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).save(path)
    classes = [paths[100 * n : 100 * n + 100] for n in range(len(counts))]
    return {
        str(n): own[:count] for n, (own, count) in enumerate(zip(classes, counts, strict=True))
    }, classes


@pytest.mark.parametrize("name", ["osml", "ft", "protonet", "maml"])
def test_more_images_of_one_class_cost_the_others_little(name, tmp_path):
    online = ["learner.all.beta5=0.02", "training.finetune_steps=40"] if name in ONLINE else []
    model = api.load(export(tmp_path, name, "network.width=32", *online)[0])
    support, classes = faint_classes(tmp_path, [3, 3, 60])

    def right_in_small_classes(support):
        classifier = model.adapt(support)
        found = ((n, classifier.predict(classes[n][60:])) for n in (0, 1))
        return sum(each.label == str(n) for n, labels in found for each in labels)

    even = right_in_small_classes({label: paths[:3] for label, paths in support.items()})
    assert right_in_small_classes(support) >= 0.85 * even


@pytest.mark.parametrize("name", ["osml", "maml", "hml", "proto_maml"])
def test_a_model_learns_a_support_of_many_classes(name, tmp_path):
    online = ["training.finetune_batch_size=32"] if name in ONLINE else []
    model = api.load(export(tmp_path, name, "network.width=32", *online)[0])
    support = {}
    for n in range(100):
        support[str(n)] = [write(tmp_path / f"{n}-{m}.png", noise((n, m))) for m in range(2)]
    found = model.adapt(support).predict([paths[0] for paths in support.values()])
    assert sum(each.label == label for each, label in zip(found, support, strict=True)) >= 90


def test_even_batches_use_every_image_and_repeat_none_within_one():
    counts = [3, 7, 20]
    task = Task(torch.arange(30.0)[:, None], np.arange(30), np.repeat([0, 1, 2], counts), 3)
    batches = list(map(task.take, task.even_batches()))
    assert all(batch.targets.sum(1).tolist() == [[3, 3, 3]] for batch in batches)
    assert all(len(batch.inputs.unique()) == 9 for batch in batches)
    assert len(torch.cat([batch.inputs for batch in batches]).unique()) == 30


@pytest.mark.parametrize("name", ["maml", "protonet"])
def test_no_large_support_goes_through_the_network_at_once(name, tmp_path, monkeypatch):
    model = api.load(export(tmp_path, name)[0])
    support, classes = faint_classes(tmp_path, [90] * 4)
    whole, sizes = model.adapt(support).logits(classes[0][90:]), []
    monkeypatch.setattr(models, "MOST_MAP_VALUES", 130 * 64 * 8)
    monkeypatch.setattr(chunks, "CPU_POSITIONS", 130 * 64)
    first_maps = conv.first_maps
    monkeypatch.setattr(conv, "first_maps", lambda x: sizes.append(x.shape[1]) or first_maps(x))
    in_parts = model.adapt(support).logits(classes[0][90:])
    assert max(sizes) <= 130
    assert np.corrcoef(whole.softmax(-1).ravel(), in_parts.softmax(-1).ravel())[0, 1] > 0.98
