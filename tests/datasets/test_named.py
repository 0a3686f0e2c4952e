"""The readers of named data sets, on small files in each official layout."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image
from sample_data import load_without_ray, noise, pack, write, write_classes
from scipy.io import savemat

from metatrail.datasets.catalog import SOURCES, survey
from metatrail.datasets.sources import cifar, mini_imagenet, rainbow, tiered_imagenet
from metatrail.datasets.specs import DataError, DataSpec


def named(source, root, cache, **settings):
    return survey(DataSpec(source=source, **settings), SOURCES[source][1], root, None, cache)


def pictures(surveyed):
    return [job.picture for job in surveyed.shards.jobs for _ in job.transforms]


def class_counts(surveyed):
    return [sum(bool(each.parts[part]) for each in surveyed.rows) for part in range(3)]


def assert_no_image_in_two_parts(surveyed):
    parts, found = defaultdict(set), pictures(surveyed)
    for each in surveyed.rows:
        for part, rows in enumerate(each.parts):
            for row in rows:
                parts[found[row].digest].add(part)
    assert {len(each) for each in parts.values()} == {1}


def test_mnist_is_checked_and_pooled(root, cache, monkeypatch):
    labels = np.tile(np.arange(10, dtype=np.uint8), 100)
    images = np.random.default_rng(0).integers(0, 256, (1000, 784), np.uint8)
    images[:, 0] = labels
    parts = [(16, images[:700]), (16, images[700:]), (8, labels[:700]), (8, labels[700:])]
    remotes = []
    for remote, (header, array) in zip(rainbow.MNIST, parts, strict=True):
        content = gzip.compress(bytes(header) + array.tobytes())
        write(root / "mnist" / remote.name, content)
        remotes.append(remote._replace(checksum=f"sha256:{hashlib.sha256(content).hexdigest()}"))
    with pytest.raises(DataError, match="is not MNIST's"):
        named("rainbow_mnist", root, cache)
    monkeypatch.setattr(rainbow, "MNIST", remotes)
    monkeypatch.setattr(rainbow, "product", lambda *_: [("red", "full", "0")])
    surveyed = named("rainbow_mnist", root, cache)
    for each in surveyed.rows:
        assert [len(part) for part in each.parts] == [72, 18, 10]
        assert {pictures(surveyed)[row].pixels[0] for row in each.train} == {int(each.name)}


def test_omniglot_turns_training_classes_and_holds_out_alphabets(root, tmp_path, cache):
    def drawing(name):
        image = Image.new("1", (105, 105), 1)
        image.paste(noise(name, (30, 30)).convert("1"))
        return image

    def alphabets(folder, names):
        counts = {f"{folder}/{name}/character0{i}": 3 for name in names for i in (1, 2)}
        return write_classes(tmp_path / folder, counts, drawing)

    pack(alphabets("images_background", "ABC"), root / "omniglot/images_background", "zip")
    (alphabets("images_evaluation", "X") / "images_evaluation").rename(
        root / "omniglot/images_evaluation"
    )
    surveyed = named("omniglot", root, cache)
    assert class_counts(surveyed) == [16, 2, 2] and surveyed.classes == 16
    assert len({each.domain for each in surveyed.rows if each.validation}) == 1
    assert {each.domain for each in surveyed.rows if each.test} == {"X"}
    assert surveyed.spec.queries == 1 and "24 drawings" in surveyed.notes[0]
    with pytest.raises(DataError, match=r"at most 2 ways. Set ways=2 data.test_ways=\[2\]"):
        named("omniglot", root, cache, within_alphabet=True)
    assert named("omniglot", root, cache, within_alphabet=True, ways=2, test_ways=[2]).outputs == 2
    data = load_without_ray(surveyed, cache)
    upright, *turned = [data.inputs[each.train[0]] for each in data.classes if each.train][:4]
    assert upright.shape == (28, 28, 1) and upright[14:].max() == 0 and upright.max() > 100
    assert all(np.array_equal(np.rot90(upright, k), image) for k, image in enumerate(turned, 1))


def test_mini_imagenet_reads_folders_and_tables_alike(root, tmp_path, cache):
    classes = [*mini_imagenet.PARTS, *(f"n0000000{i}" for i in range(5))]
    write_classes(root / "mini_imagenet/train", dict.fromkeys(classes, 2))
    folders = named("mini_imagenet", root, cache, size=32)
    assert class_counts(folders) == [5, 16, 20]
    assert "82 images" in folders.notes[0] and "shrunk to 32" in folders.notes[1]
    lines = [f"{name}{i}.jpg,{name}" for name in classes for i in range(2)]
    for name in classes:
        for i in range(2):
            write(tmp_path / f"flat/images/{name}{i}.jpg", noise(f"{name}/{i}"))
    pack(tmp_path / "flat", tmp_path / "other/mini_imagenet/images", "zip")
    for split, part in (("val", lines[:32]), ("test", lines[32:72]), ("train", lines[72:])):
        write(tmp_path / f"other/mini_imagenet/{split}.csv", "\n".join(["filename,label", *part]))
    tables = named("mini_imagenet", tmp_path / "other", cache, size=32)
    assert tables.fingerprint == folders.fingerprint


def test_cifar_fs_reads_folders_and_the_official_binary_files_alike(root, tmp_path, cache):
    classes = sorted([*cifar.PARTS, "apple", "bear", "train"])
    binary = tmp_path / "work/cifar-100-binary"
    write(binary / "fine_label_names.txt", "\n".join(classes) + "\n\n")
    for split, count in (("train", 2), ("test", 1)):
        records = []
        for label, name in enumerate(classes):
            for index in range(count):
                image = noise(f"{split}/{name}/{index}", (32, 32))
                write(root / f"cifar100/{split}/{name}/{index}.png", image)
                records += [bytes([19, label]), *(band.tobytes() for band in image.split())]
        write(binary / f"{split}.bin", b"".join(records))
    shutil.copytree(binary, tmp_path / "cut/cifar100")
    pack(tmp_path / "work", tmp_path / "packed/cifar100/cifar-100-binary", "gztar")

    def content(data_root):
        surveyed = named("cifar_fs", data_root, cache)
        assert class_counts(surveyed) == [3, 16, 20] and "117 images" in surveyed.notes[0]
        data = load_without_ray(surveyed, cache)
        return {
            (each.name, part, data.inputs[row].tobytes())
            for each in data.classes
            for part, rows in enumerate(each.parts)
            for row in rows
        }

    found = content(tmp_path / "packed")
    assert found == content(root)
    assert ("whale", 2, noise("test/whale/0", (32, 32)).tobytes()) in found
    write(tmp_path / "cut/cifar100/test.bin", bytes(5000))
    with pytest.raises(DataError, match=r"test\.bin is cut off"):
        named("cifar_fs", tmp_path / "cut", cache)


def parts_by_name(surveyed):
    return {each.name: [bool(part) for part in each.parts].index(True) for each in surveyed.rows}


def test_cub_is_split_by_its_classes_numbers_and_has_no_masks(root, tmp_path, cache):
    birds = [f"{number:03}.Bird" for number in range(1, 201)]
    write_classes(tmp_path / "work/CUB_200_2011/images", dict.fromkeys(birds, 2))
    write_classes(tmp_path / "work", {f"segmentations/{bird}": 1 for bird in birds})
    write(tmp_path / "work/attributes.txt", "1 has_bill_shape::curved")
    shutil.copytree(tmp_path / "work", tmp_path / "unpacked/cub")
    pack(tmp_path / "work", root / "cub/birds", "gztar").rename(root / "cub/CUB_200_2011.tgz")
    surveyed = named("cub", root, cache)
    assert class_counts(surveyed) == [100, 50, 50] and "400 images" in surveyed.notes[0]
    assert [parts_by_name(surveyed)[bird] for bird in birds[:5] + birds[-1:]] == [0, 1, 0, 2, 0, 2]
    assert named("cub", tmp_path / "unpacked", cache).fingerprint == surveyed.fingerprint
    shutil.rmtree(tmp_path / "unpacked/cub/CUB_200_2011/images/007.Bird")
    with pytest.raises(DataError, match="Found 199 such folders"):
        named("cub", tmp_path / "unpacked", cache)


def test_tiered_imagenet_takes_its_classes_out_of_imagenet(root, cache):
    classes = [*tiered_imagenet.TRAINING.split(), *tiered_imagenet.PARTS]
    train = write_classes(root / "tiered_imagenet/train", dict.fromkeys([*classes, "n09229709"], 2))
    surveyed = named("tiered_imagenet", root, cache)
    assert class_counts(surveyed) == [351, 97, 160] and "1,216 images" in surveyed.notes[0]
    brambling, retriever, face_powder = "n01530575", "n02099267", "n03314780"
    assert list(map(parts_by_name(surveyed).get, (brambling, retriever, face_powder))) == [0, 1, 2]
    shutil.rmtree(train / brambling)
    with pytest.raises(DataError, match=f"Not found: {brambling}"):
        named("tiered_imagenet", root, cache)


def test_no_filter_trains_on_an_image_that_another_tests_on(root, cache, monkeypatch):
    monkeypatch.setattr(mini_imagenet, "PARTS", {})
    write_classes(root / "mini_imagenet", {"plenty": 300, "scarce": 110})
    surveyed = named("filtered_mini_imagenet", root, cache, size=8)
    assert_no_image_in_two_parts(surveyed)
    assert {tuple(map(len, each.parts)) for each in surveyed.rows} == {(64, 16, 20)}
    assert len(surveyed.shards.jobs) == 300 + 100
    data = load_without_ray(surveyed, cache)
    assert data.classes == surveyed.rows
    assert all(data.inputs[c.test].max() <= 217 for c in data.classes if c.domain == "night")
    assert all(np.ptp(data.inputs[c.test], axis=-1).max() == 0 for c in data.classes[-2:])


def test_flowers_fungi_and_aircraft_read_their_official_archives(root, tmp_path, cache):
    work, numbers = tmp_path / "work", range(1, 49)

    def tinted(name, number):
        """Odd numbers are red and even ones blue, inside a white frame of 2 pixels."""
        image = Image.new("RGB", (12, 12), "white")
        image.paste("red" if number % 2 else "blue", (2, 2, 10, 10))
        image.paste(noise(f"{name}{number}", (2, 1)), (4, 4))
        return image

    for n in numbers:
        write(work / f"jpg/image_{n:05}.jpg", tinted("flower", n))
    pack(work, root / "flowers102/102flowers", "gztar").rename(root / "flowers102/102flowers.tgz")
    savemat(root / "flowers102/imagelabels.mat", {"labels": [[2 - n % 2 for n in numbers]]})

    data = work / "fgvc-aircraft-2013b/data"
    for n in numbers:
        write(data / f"images/{n:07}.jpg", tinted("aircraft", n))
    variants = [f"{n:07} {'F/A-18' if n % 2 else 'Cessna 172'}\n" for n in numbers]
    for split, lines in (
        ("train", variants[:9]),
        ("trainval", variants[:30]),
        ("test", variants[30:]),
    ):
        write(data / f"images_variant_{split}.txt", "".join(lines))
    write(data / "images_box.txt", "".join(f"{n:07} 3 3 10 10\n" for n in numbers))
    pack(work, root / "aircraft/fgvc-aircraft-2013b", "gztar")

    with pytest.raises(DataError, match=f"Put into {root}/fungi.*fungi_train_val.tgz"):
        named("meta_dataset", root, cache)
    for n in numbers:
        write(work / f"images/{n % 2}_Russula/{n}.JPG", tinted("fungus", n))
    pack(work, root / "fungi/fungi_train_val", "gztar")
    with tarfile.open(root / "fungi/train_val_annotations.tgz", "w:gz") as tar:
        for split, part in (("train", numbers[:40]), ("val", numbers[40:])):
            coco = {
                "images": [{"id": n, "file_name": f"images/{n % 2}_Russula/{n}.JPG"} for n in part],
                "annotations": [{"image_id": n, "category_id": n % 2} for n in part],
                "categories": [{"id": i, "name": "Russula"} for i in (0, 1)],
            }
            member, content = tarfile.TarInfo(f"{split}.json"), json.dumps(coco).encode()
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))

    surveyed = named("meta_dataset", root, cache, size=8)
    loaded = load_without_ray(surveyed, cache)
    red = {"flowers/001", "aircraft/F/A-18", "fungi/Russula (1)"}
    blue = {"flowers/002", "aircraft/Cessna 172", "fungi/Russula (0)"}
    assert {each.title for each in loaded.classes} == red | blue
    for each in loaded.classes:
        assert tuple(map(len, each.parts)) == (3, 1, 20)
        images = loaded.inputs[each.test]
        assert (images[:, 5, 5].argmax(-1) == (0 if each.title in red else 2)).all()
        framed = images[:, [0, -1], [0, -1], 1] > 200
        assert (framed == (each.domain != "aircraft")).all()


def test_sun_reads_nested_scenes_and_says_what_it_leaves_out(root, cache):
    scenes = ["abbey", "bar", "church/indoor", "church/outdoor", "dock", "track/outdoor"]
    counts = {f"{scene[0]}/{scene}": 10 for scene in scenes} | {"z/zoo": 3, "misc": 2}
    images = write_classes(root / "sun/SUN2012/Images", counts)
    write(images / "c/church/outdoor/sun_bhenjvsvrtumjuri.jpg", "broken")
    surveyed = named("sun", root, cache)
    assert [each.name for each in surveyed.rows] == scenes and class_counts(surveyed) == [2, 2, 2]
    assert "Left out: 3 images" in str(surveyed.facts) and "10 images: zoo" in str(surveyed.facts)


@pytest.mark.parametrize(
    "source", ["sun", "places", "mini_imagenet", "tiered_imagenet", "fine_grained", "mixed"]
)
def test_data_that_cannot_be_downloaded_says_what_to_put_where(source, root, cache):
    with pytest.raises(DataError, match=f"Put into {root}/"):
        named(source, root, cache)


@pytest.mark.parametrize(
    ("source", "classes", "tasks"),
    [
        ("rainbow_mnist", [560] * 3, 56),
        ("filtered_mini_imagenet", [300] * 3, 60),
        ("fine_grained", [300] * 3, 60),
        ("mixed", [300] * 3, 60),
        ("omniglot", [4 * 861, 103, 659], None),
        ("mini_imagenet", [64, 16, 20], None),
        ("cifar_fs", [64, 16, 20], None),
        ("places", [64, 16, 20], None),
    ],
)
def test_the_real_data_has_the_expected_splits(source, classes, tasks, real_data, cache):
    if source == "cifar_fs" and not (real_data / cifar.FOLDER).exists():
        pytest.skip("METATRAIL_DATA has no CIFAR-100")
    surveyed = named(source, real_data, cache)
    assert (class_counts(surveyed), surveyed.spec.tasks) == (classes, tasks)
    assert_no_image_in_two_parts(surveyed)
