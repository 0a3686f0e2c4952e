"""A torch or Hugging Face data set gives what its images would give as files."""

import numpy as np
import pytest
import torch
from own_images import LABELS, PHOTOS, expected, of, put, read_back
from sample_data import load_without_ray, noise, survey_folder, write_classes
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

import datasets  # Hugging Face's
from metatrail.datasets.sources.own.in_memory import saved
from metatrail.datasets.specs import DataError
from metatrail.orchestrator import api

CLASSES = "{0.label}/{0.file}"


class Trees(Dataset):
    classes = LABELS

    def __init__(self, item=lambda image, label: (image, label)):
        self.item = item

    def __len__(self):
        return len(PHOTOS)

    def __getitem__(self, index):
        return self.item(noise(index), index % 6)


class Streamed(IterableDataset):
    def __iter__(self):
        return ((noise(photo.number), photo.label) for photo in PHOTOS)


def tensor(image):
    return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255


def hugging_face(photos):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=LABELS))
    columns = {"image": [p.content for p in photos], "label": [p.label for p in photos]}
    return datasets.Dataset.from_dict(columns, features)


def content(images, cache):
    data = load_without_ray(survey_folder(images, "online", cache), cache)
    rows = ((each.name, row) for each in data.classes for part in each.parts for row in part)
    return sorted((name, data.inputs[row].tobytes()) for name, row in rows)


FORMS = {
    "pillow": Trees,
    "tensors": lambda: Trees(lambda image, label: (tensor(image), torch.tensor(label))),
    "arrays in dicts": lambda: Trees(lambda x, label: {"img": np.asarray(x), "label": label}),
    "a subset": lambda: Subset(Trees(), range(35, -1, -1)),
    "iterable": Streamed,
    "a list": lambda: [(photo.content, photo.label) for photo in PHOTOS],
    "shuffled, in torch's format": lambda: hugging_face(PHOTOS).shuffle(0).with_format("torch"),
    "streamed": lambda: hugging_face(PHOTOS).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_data_set_equals_its_class_folders(form, root, cache):
    put(root, CLASSES)
    assert content(saved(FORMS[form](), cache), cache) == content(root, cache)


def test_files_that_a_data_set_only_names_are_taken_as_they_are(root, cache):
    put(root, CLASSES)
    paths = [str(root / CLASSES.format(photo)) for photo in PHOTOS]
    by_path = datasets.Dataset.from_dict({"photo": paths, "kind": [p.label for p in PHOTOS]})
    image_folder = Trees(item=None)
    image_folder.samples, image_folder.transforms = [(p, n % 6) for n, p in enumerate(paths)], None
    for data in (by_path.cast_column("photo", datasets.Image()), image_folder):
        assert read_back(saved(data, cache), cache) == expected(splits=False)


def test_splits_stay_in_memory_and_on_disk(root, cache):
    splits = {name: hugging_face(of(name)) for name in ("train", "val", "test")}
    datasets.DatasetDict(splits).save_to_disk(root)
    for images in (saved(splits, cache), saved(datasets.DatasetDict(splits), cache), root):
        assert read_back(images, cache) == expected()


def test_a_third_value_is_the_group(cache):
    images = torch.stack([tensor(noise(number)) for number in range(36)])
    data = TensorDataset(images, torch.arange(36) % 6, torch.arange(36) % 18)
    assert (
        len(set(load_without_ray(survey_folder(saved(data, cache), "online", cache), cache).groups))
        == 18
    )


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (Trees(lambda x, y: (tensor(x) * 2 - 1, y)), "take out any Normalize"),
        (Trees(lambda x, y: (tensor(x) * torch.rand(1), y)), "random transforms"),
        (Trees(lambda x, y: (tensor(x).flatten(), y)), r"shape \[192\]"),
        (Trees(lambda x, y: (x, torch.eye(6)[y])), "6 values"),
        (Trees(lambda x, y: x), r"An item is \(image, label\)"),
        (Subset(Trees(), []), "empty"),
        (torch.utils.data.DataLoader(Trees()), "DataLoader is no path and no data set"),
    ],
)
def test_a_data_set_that_would_be_misread_is_refused(data, says, cache):
    with pytest.raises(DataError, match=says):
        saved(data, cache)
    assert not list(cache.rglob("*.parquet"))


def test_a_sweep_on_a_data_set_resumes_and_its_model_adapts_to_one(tmp_path, root, capsys):
    put(root, CLASSES)
    command = ["experiment=folder_few_shot", "budget=smoke", "learners=[protonet]", "workers=0"]
    first = api.run(*command, images=Trees(), out=tmp_path / "out")
    assert "done at" in capsys.readouterr().out
    assert first.equals(api.run(*command, images=Trees(), out=tmp_path / "out"))
    assert "done at" not in capsys.readouterr().out
    model = api.load(tmp_path / "out/models/protonet")
    assert model.card.data == "Trees"
    queries = list(write_classes(tmp_path / "new", {"x": 3}).rglob("*.png"))
    logits = [model.adapt(each).logits(queries) for each in (root, hugging_face(PHOTOS))]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
