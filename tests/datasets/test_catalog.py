import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sample_data import encoded, load_without_ray, noise, survey_folder, write, write_classes

from metatrail.datasets import catalog
from metatrail.datasets.catalog import survey
from metatrail.datasets.contact_sheet import write_contact_sheet
from metatrail.datasets.files import duplicates
from metatrail.datasets.specs import DataError, DataSpec

COUNTS = dict.fromkeys("abcdef", 6)


def test_a_survey_imports_nothing_heavy(cache):
    script = f"""
import sys
from pathlib import Path
from metatrail.datasets.catalog import DataSpec
from metatrail.datasets.catalog import survey
survey(DataSpec(source="rainbow_digits"), "online", None, None, Path({str(cache)!r}))
print(sorted({{"torch", "ray", "sklearn"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("kind", ["online", "few_shot"])
def test_the_fingerprint_follows_content_and_not_paths(kind, root, tmp_path, cache, monkeypatch):
    first = survey_folder(write_classes(root, COUNTS), kind, cache)
    other = tmp_path / "other"
    for number, path in enumerate(sorted(root.rglob("*.png"), reverse=True)):
        write(other / path.parent.name / f"{number}.png", path.read_bytes())
    second = survey_folder(other, kind, tmp_path / "other cache")
    assert (second.fingerprint, second.rows) == (first.fingerprint, first.rows)
    assert survey(first.spec, kind, None, root, cache).fingerprint == first.fingerprint

    seen = {first.fingerprint, survey_folder(root, kind, cache, size=9).fingerprint}
    write(root / "a/0.png", noise("edited"))
    seen.add(survey_folder(root, kind, cache).fingerprint)
    (root / "a/1.png").rename(root / "b/moved.png")
    seen.add(survey_folder(root, kind, cache).fingerprint)
    monkeypatch.setattr(catalog, "VERSION", -1)
    seen.add(survey_folder(root, kind, cache).fingerprint)
    assert len(seen) == 5


def test_a_second_survey_reads_only_what_changed(root, cache, monkeypatch):
    survey_folder(write_classes(root, COUNTS), "online", cache)
    changed, read = write(root / "a/0.png", noise("edited")), set()
    inspect = duplicates._inspect
    monkeypatch.setattr(duplicates, "_inspect", lambda p: read.add(p.path) or inspect(p))
    survey_folder(root, "online", cache)
    assert read == {str(changed)}


def test_a_survey_names_unreadable_files(root, cache):
    write_classes(root, COUNTS)
    write(root / "a/cut.jpg", encoded(noise("cut", (64, 64)), "JPEG")[:-900])
    write(root / "b/phone.HEIC", "not readable")
    (root / "c/broken.png").symlink_to(root / "nowhere")
    with pytest.raises(DataError, match=r"\(3\).*cut\.jpg.*phone\.HEIC.*broken\.png"):
        survey_folder(root, "online", cache)


@pytest.mark.parametrize("kind", ["online", "few_shot"])
def test_an_image_is_used_once_however_it_was_copied(kind, root, cache):
    write_classes(root, dict.fromkeys("abcdef", 10))
    for number in range(5):
        shutil.copy(root / f"a/{number}.png", root / f"a/copy {number}.png")
        shutil.copy(root / f"b/{number}.png", root / f"b/copy {number}.png")
    for name in "abcdef":
        write(root / f"d/resaved {name}.bmp", encoded(noise("d/0"), "BMP") + name.encode())
    surveyed = survey_folder(root, kind, cache, **({"queries": 2} if kind == "few_shot" else {}))
    assert any("(10)" in fact and "copy " in fact for fact in surveyed.account)
    data = load_without_ray(surveyed, cache)
    used = [data.inputs[row].tobytes() for c in data.classes for part in c.parts for row in part]
    assert len(used) == len(set(used)) == 60
    assert any("(6)" in fact and "resaved" in fact for fact in surveyed.account)


def test_a_class_that_decoding_shows_to_be_too_small_is_refused(root, cache):
    write_classes(root, COUNTS | {"a": 5})
    write(root / "a/resaved.bmp", encoded(noise("a/0"), "BMP"))
    with pytest.raises(DataError, match=r"(?s)resaved\.bmp.*a \(5\).*data\.queries=4"):
        survey_folder(root, "few_shot", cache, queries=5)
    assert survey_folder(root, "few_shot", cache).spec.queries == 4


def test_small_classes_are_named_with_a_setting_that_fits(root, cache):
    write_classes(root, dict.fromkeys("abcdef", 20) | {"few": 3, "none": 0})
    with pytest.raises(DataError, match=r"(?s)none \(0\), few \(3\).*shots=2 .*\[2\] .*queries=1"):
        survey_folder(root, "few_shot", cache, shots=5)
    (root / "none").rmdir()
    survey_folder(root, "few_shot", cache, shots=2, test_shots=[2], queries=1)
    derived = survey_folder(root, "few_shot", cache)
    assert (derived.spec.ways, derived.spec.queries, derived.spec.test_ways) == (2, 2, [2])
    assert "The smallest classes limit the queries: few (3)." in derived.facts


@pytest.mark.parametrize(
    ("kind", "counts", "settings", "message"),
    [
        ("few_shot", {"a": 5, "b": 5}, {}, "6 in all(?s:.*)folder_stream"),
        ("few_shot", COUNTS, {"ways": 5}, r"data.ways=2 data.test_ways=\[2\]"),
        ("few_shot", COUNTS, {"test_ways": [2, 9]}, r"data.test_ways=\[2\]"),
        ("few_shot", COUNTS, {"test_shots": [6]}, "6 support"),
        ("few_shot", COUNTS, {"samples": 9}, "no effect"),
        ("online", {"a": 5, "b": 5}, {"ways": 5}, "use 2 to 2"),
        ("online", {"a": 5, "b": 2, "c": 0}, {}, r"c \(0\), b \(2\)"),
        ("online", {"a": 5}, {}, "2 or more classes"),
        ("online", COUNTS, {"samples": 16}, "samples=3 to 15"),
        ("online", COUNTS, {"tasks": 3}, "tasks=2"),
        ("online", COUNTS, {"size": 5000}, "limit of 1024"),
    ],
)
def test_settings_that_the_data_cannot_meet_are_refused(
    kind, counts, settings, message, root, cache
):
    with pytest.raises(DataError, match=message):
        survey_folder(write_classes(root, counts), kind, cache, **settings)


@pytest.mark.parametrize(
    ("source", "message"),
    [("omniglott", "Choose from"), ("omniglot", "few_shot"), ("rainbow_digits", "folder_stream")],
)
def test_a_source_that_does_not_suit_is_refused(source, message, root, cache):
    with pytest.raises(DataError, match=message):
        survey(DataSpec(source=source), "online", None, root, cache)


@pytest.mark.parametrize("kind", ["online", "few_shot"])
def test_the_contact_sheet_shows_the_images_and_takes_labels_as_text(kind, root, cache):
    def green(name):
        image = Image.new("RGB", (8, 8), (0, 255, 0))
        image.paste(noise(name, (2, 1)))
        return image

    write_classes(root, dict.fromkeys([*"abcde", r"$\frac$"], 3), green)
    write_contact_sheet(survey_folder(root, kind, cache, near_copies="keep"), cache / "sheet.png")
    sheet = np.asarray(Image.open(cache / "sheet.png").convert("RGB"))
    assert (sheet == (0, 255, 0)).all(-1).mean() > 0.05
