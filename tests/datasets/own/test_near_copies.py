import gzip
import io
import re
import shutil
import zipfile
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from sample_data import encoded, noise, survey_folder, write, write_classes

from metatrail.datasets import catalog
from metatrail.datasets.files import similarity
from metatrail.datasets.files.similarity import THUMBNAIL, copy_groups, thumbnail
from metatrail.datasets.specs import DataError, DataSpec


def photo(name):
    return noise(name, (24, 18)).resize((96, 72), Image.Resampling.BICUBIC)


def jpeg(image, quality=85):
    return Image.open(io.BytesIO(encoded(image, "JPEG", quality=quality)))


def signed(image):
    copy = image.copy()
    ImageDraw.Draw(copy).text((image.width * 0.6, image.height * 0.85), "(c)", fill="white")
    return copy


EDITS = {
    "recompressed": lambda image: jpeg(image, 40),
    "halved": lambda image: image.resize((image.width // 2, image.height // 2)),
    "enlarged": lambda image: image.resize((image.width * 3, image.height * 2)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    "sharpened": lambda image: image.filter(ImageFilter.SHARPEN),
    "grey": lambda image: image.convert("L"),
    "signed": signed,
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: image.crop((4, 3, 92, 69)),
}


def groups_of(images):
    thumbnails = np.frombuffer(b"".join(map(thumbnail, images)), THUMBNAIL)
    return copy_groups(thumbnails, np.zeros(len(images), int))


def files(surveyed, part=None):
    rows = (row for c in surveyed.rows for rows in c.parts[slice(*part or [3])] for row in rows)
    return sorted("/".join(surveyed.shards.jobs[row].picture.path.split("/")[-2:]) for row in rows)


@pytest.mark.parametrize("kind", ["online", "few_shot"])
def test_one_of_each_picture_is_used_and_the_rest_are_counted(kind, root, cache):
    write_classes(root, dict.fromkeys("abcdef", 10), photo)
    for path in list(root.rglob("*.png")):
        for name, edit in EDITS.items():
            write(path.with_name(f"{path.stem}.{name}.png"), edit(Image.open(path)))
    surveyed = survey_folder(root, kind, cache, size=32)
    assert [name.split(".")[0] for name in files(surveyed)] == [
        f"{label}/{n}" for label in "abcdef" for n in range(10)
    ]
    assert not [name for name in files(surveyed) if "halved" in name]
    assert "540 of 600 images are near-copies, and are left out." in surveyed.notes
    if kind == "online":  # a fifth of the pictures, and not of the files
        assert {tuple(map(len, each.parts)) for each in surveyed.rows} == {(6, 2, 2)}
    kept = survey_folder(root, kind, cache, size=32, near_copies="keep")
    assert len(files(kept)) == 600
    assert any("not looked for" in note for note in kept.notes)


def test_a_copy_of_a_test_image_is_not_trained_on(root, cache):
    write_classes(root, {f"{part}/{c}": 4 for part in ("train", "test") for c in "ab"}, photo)
    write(root / "train/a/leak.png", photo("test/a/0").resize((200, 150)))
    used = files(survey_folder(root, "online", cache, size=32))
    assert len(used) == 16
    assert "a/leak.png" not in used


def test_no_label_is_picked_for_a_picture_that_has_two(root, cache):
    write_classes(root, dict.fromkeys("abcdef", 10), photo)
    write(root / "b/also.jpg", encoded(photo("a/0"), "JPEG"))
    surveyed = survey_folder(root, "online", cache, size=32)
    assert len(files(surveyed)) == 59
    assert not {"a/0.png", "b/also.jpg"} & set(files(surveyed))
    for n in range(1, 5):
        write(root / f"b/also{n}.jpg", encoded(photo(f"a/{n}"), "JPEG"))
    with pytest.raises(DataError, match=r"(?s)10 of 65 .*also.*data\.near_copies=keep"):
        survey_folder(root, "online", cache, size=32)


@pytest.mark.parametrize("kind", ["online", "few_shot"])
def test_one_file_in_two_class_folders_is_refused(kind, root, cache):
    write_classes(root, dict.fromkeys("abcdef", 6))
    shutil.copy(root / "f/0.png", root / "a/stray.png")
    with pytest.raises(DataError, match=r"a/stray\.png \(a\) = \S+f/0\.png \(f\)"):
        survey_folder(root, kind, cache)


def test_classes_that_differ_in_colour_alone_stay_apart(root, cache):
    def tinted(name):
        colour, number = name.split("/")
        return Image.blend(photo(number), Image.new("RGB", (96, 72), colour), 0.3)

    write_classes(root, {"red": 5, "blue": 5}, tinted)
    assert len(files(survey_folder(root, "online", cache, size=32))) == 10


def test_named_data_sets_keep_their_images(cache):
    surveyed = catalog.survey(DataSpec(source="rainbow_digits"), "online", None, None, cache)
    assert catalog.screened(surveyed, cache) is surveyed


def test_the_work_grows_with_the_images_and_not_with_their_pairs(monkeypatch, tmp_path):
    random, compared = np.random.default_rng(0), []
    thumbnails = np.zeros(20_000, THUMBNAIL)
    thumbnails["grey"][:10_000] = random.integers(20, 236, (10_000, 32, 32))
    thumbnails["grey"][10_000:] = thumbnails["grey"][:10_000] + random.integers(20, size=(32, 32))
    alike = similarity._alike

    def counted(edges, *rest):
        compared.append(len(edges) * edges.shape[1] ** 2)
        return alike(edges, *rest)

    monkeypatch.setattr(similarity, "_alike", counted)
    monkeypatch.setattr(similarity, "MOST_IN_MEMORY", 0)  # as with still more
    groups = copy_groups(thumbnails, np.zeros(20_000, int), tmp_path)
    assert np.array_equal(groups[:10_000], groups[10_000:])
    assert len(set(groups)) == 10_000
    assert 0 < sum(compared) < 20_000**2 / 10


def test_real_drawings_stay_distinct_and_real_copies_are_found(real_data):
    def unzipped(name, count):
        with zipfile.ZipFile(real_data / name) as archive:
            names = [each for each in archive.namelist() if each.endswith(("png", "jpg"))][:count]
            return [Image.open(archive.open(each)).convert("RGB") for each in names]

    drawings = unzipped("omniglot/images_evaluation.zip", 5000)
    assert len(set(groups_of(drawings))) == 5000
    content = gzip.decompress((real_data / "mnist/t10k-images-idx3-ubyte.gz").read_bytes())
    digits = np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28, 28)
    assert len(set(groups_of(list(map(Image.fromarray, digits))))) == 10_000
    originals = drawings[::50] + unzipped("butterflies100/butterflies100_84.zip", 8000)[::80]
    for name in ("recompressed", "halved", "brightened"):
        groups = groups_of(originals + list(map(EDITS[name], originals)))
        assert np.array_equal(groups[:200], groups[200:]), name


NAMED_COPIES = {
    "roboflow": ("p{}_jpg.rf.0a1b", ["p{}_jpg.rf.2c3d", "p{}_jpg.rf.4e5f"]),
    "suffixes": ("IMG_{}", ["IMG_{}_rot90", "IMG_{}_aug_2_flipped"]),
    "prefixes": ("{}", ["aug_1_{}", "rotated-{}"]),
    "words": ("leaf{}", ["leaf{}_crop_2", "leaf{} - Copy"]),
    "no source": ("s{}_aug0", ["s{}_aug1", "s{}_rot_180"]),
}


@pytest.mark.parametrize("naming", NAMED_COPIES)
def test_turned_copies_are_known_by_their_names(naming, root, cache):
    source, copies = NAMED_COPIES[naming]
    for label, number in product("ab", range(5)):
        image = photo(f"{label}{number}")
        for turns, name in enumerate([source, *copies]):
            write(
                root / label / f"{name.format(number)}.png", image.rotate(90 * turns, expand=True)
            )
    used = files(survey_folder(root, "online", cache))
    assert [re.search(r"\d", name.replace("aug_1", ""))[0] for name in used] == list("0123401234")
    if naming not in ("roboflow", "no source"):
        assert used == [f"{label}/{source.format(n)}.png" for label in "ab" for n in range(5)]
    assert len(files(survey_folder(root, "online", cache, near_copies="keep"))) == 30


@pytest.mark.parametrize("name", ["wheat_crop_{}", "dog_aug_{}", "cat ({})", "mirror_{}", "{}_rot"])
def test_names_that_only_look_like_copies_are_none(name, root, cache):
    for label, number in product("ab", range(5)):
        write(root / label / f"{name.format(number)}.png", photo(f"{label}{number}"))
    assert len(files(survey_folder(root, "online", cache))) == 10
