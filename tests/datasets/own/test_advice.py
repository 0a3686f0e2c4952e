"""Every refusal of a user's images is provoked, and each piece of its advice is followed.

A printed setting is added to the command as a shell would read it. Advice in words is paired here
with the deed that it asks for.
"""

import ast
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from own_images import LABELS, PHOTOS, of, offered, put, put_others, rows, save
from PIL import Image
from sample_data import encoded, noise, pack, write, write_classes

import metatrail.datasets
from metatrail.datasets import catalog
from metatrail.datasets.specs import DataError, DataSpec
from metatrail.orchestrator.config.overrides import COMMAND_LINE, interpolated, nest, parse

SOURCE = Path(metatrail.datasets.__file__).parent
COVERED = [
    *(path for path in (SOURCE / "sources/own").rglob("*.py") if path.stem != "in_memory"),
    *(SOURCE / f"{name}.py" for name in ("holdout", "resolve", "splits")),
    *(SOURCE / f"files/{name}.py" for name in ("duplicates", "images", "levels", "near_copies")),
]
KINDS = {"folder_few_shot": "few_shot", "folder_stream": "online"}
STREAM = "experiment=folder_stream"
CLASSES, FLAT, HEADER = "{0.label}/{0.file}", "images/{0.file}", ["path", "label"]
CASES = {}


def surveyed(arguments, cache):
    given = interpolated(nest(parse(arguments)[COMMAND_LINE]), {})
    spec = DataSpec(source="folder", size=8, **given.get("data", {}))
    images = Path(given["images"]) if given.get("images") else None
    found = catalog.survey(spec, KINDS[given["experiment"]], None, images, cache)
    return catalog.screened(found, cache)


def refusal(*arguments, says, choices=0):
    """A case writes into a folder. It returns, for each phrase of advice, a function that acts on
    it or the arguments that do; `-KEY` takes a setting away."""

    def register(build):
        CASES[build.__name__] = build, arguments, says, choices

    return register


def provoked(case, root, cache):
    build, arguments, says, _ = CASES[case]
    shutil.rmtree(root.parent / "images", ignore_errors=True)
    deeds = build(root) or {}
    typed = (each.format(root=root) for each in arguments)
    command = ["experiment=folder_few_shot", f"images={root}", *typed]
    with pytest.raises(DataError, match=says) as refused:
        surveyed(command, cache)
    return command, str(refused.value), deeds


@pytest.mark.parametrize("case", CASES)
def test_each_piece_of_advice_works(case, root, cache):
    command, message, deeds = provoked(case, root, cache)
    assert len(offered(message)) == CASES[case][-1], message
    assert deeds or offered(message), "a refusal without a way out"
    for settings in offered(message):
        assert surveyed([*command, *settings], cache).rows
    for phrase in deeds:
        command, message, deeds = provoked(case, root, cache)
        assert phrase in message
        if callable(deed := deeds[phrase]):
            deed()
        else:
            unset = tuple(f"{each[1:]}=" for each in deed.split() if each.startswith("-"))
            command = [each for each in command if not each.startswith(unset)]
            command += [each for each in deed.split() if not each.startswith("-")]
        assert surveyed(command, cache).rows, phrase


def test_no_refusal_is_without_a_case(root, cache, monkeypatch):
    reached, construct = set(), DataError.__init__

    def noted(error, *arguments):
        caller = sys._getframe(1)
        reached.add((Path(caller.f_code.co_filename), caller.f_lineno))
        construct(error, *arguments)

    monkeypatch.setattr(DataError, "__init__", noted)
    for case in CASES:
        provoked(case, root, cache)
    written = {
        (path, node.lineno)
        for path in COVERED
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "DataError"
    }
    assert len(written) > 40
    assert sorted(written - reached) == []


def remove(*paths):
    for path in paths:
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def flat_with_table(root, header=HEADER, *cells, more=(), name="labels.csv"):
    """Returns what puts a sound table in its place."""
    put(root, FLAT)
    save(root / name, header, [*rows(FLAT, "{0.label}", *cells), *more])
    return partial(save, root / name, HEADER, rows(FLAT, "{0.label}"))


# Where the images are


@refusal("images=null", says="Say where")
def no_images_given(root):
    put(root, CLASSES)
    return {"images=PATH": f"images={root}"}


@refusal(says="does not exist")
def a_wrong_path(root):
    return {"Give a folder": partial(put, root, CLASSES)}


@refusal("images={root}/photos.rar", says="is no folder")
def an_unknown_archive(root):
    put(root / "unpacked", CLASSES)
    write(root / "photos.rar", "Rar!")
    return {"Unpack it": f"images={root}/unpacked"}


@refusal(says="no class folders")
def no_labels(root):
    put(root, FLAT)
    return {
        "a folder for each": lambda: (remove(root), put(root, CLASSES)),
        "columns path and label": partial(flat_with_table, root),
    }


@refusal(says="no class folders", choices=1)
def a_preview_beside_an_archive(root):
    put(root / "work", CLASSES)
    pack(root / "work", root / "my photos", "zip")
    put_others(root, "preview.png", 1)


@refusal(STREAM, says="several archives", choices=4)
def two_archives(root):
    for name, photos in (("a", PHOTOS[:18]), ("b", PHOTOS[18:])):
        put(root / "work", CLASSES, photos)
        pack(root / "work", root / name, "zip")


@refusal("data.image_folder=photos", says="is no folder")
def a_wrong_image_folder(root):
    flat_with_table(root)
    return {"Correct it": "data.image_folder=images", "leave it unset": "-data.image_folder"}


@refusal("data.exclude=junk", says="is no folder or image")
def a_wrong_exclusion(root):
    put(root, CLASSES)
    put_others(root, "Junk/{}.png")
    return {"Correct it": "data.exclude=Junk", "leave it unset": "-data.exclude"}


@refusal("data.exclude=images", says="No labelled image is left")
def all_excluded(root):
    flat_with_table(root)
    return {"data.exclude unset": "-data.exclude"}


# Folders


@refusal(STREAM, says="several ways", choices=3)
def mixed_depths(root):
    for photo in PHOTOS:
        above = ["a", "a/b", "a/b", "c", "c/d", "c/d"][photo.number % 6]
        put(root / above, "{0.label}/{0.file}", [photo])
    write_classes(root, {"a/e/f": 3})


@refusal(says="each is in several folders", choices=3)
def names_that_repeat(root):
    write_classes(root, {f"{upper}/{lower}": 2 for upper in "abcdef" for lower in "uvwxyz"})


@refusal(says="in no class folder", choices=1)
def a_stray_image(root):
    put(root, CLASSES)
    put_others(root, "logo.png", 1)


@refusal(says="lie beside other folders", choices=2)
def a_third_folder_beside_the_splits(root):
    put(root, "{0.split}/" + CLASSES, of("train", "test"))
    write_classes(root / "extra", dict.fromkeys(LABELS, 2))


@refusal(says="mere storage", choices=1)
def batch_folders(root):
    for photo in PHOTOS:
        put(root / f"batch_{photo.number // 6}", "{0.file}", [photo])
    cells = rows("{0.file}", "{0.label}")
    return {"put it beside the images": partial(save, root / "labels.csv", HEADER, cells)}


@refusal(says="may be a class, or test images", choices=2)
def a_class_called_test(root):
    put(root, CLASSES)
    put_others(root, "test/{}.png")


@refusal("data.layout=class", says="in capitals")
def a_layout_without_a_class(root):
    put(root, CLASSES)
    return {"CLASS": "data.layout=CLASS", "Leave it unset": "-data.layout"}


@refusal("data.layout=SPLIT/CLASS", says="fits none")
def a_layout_that_does_not_fit(root):
    put(root, CLASSES)
    return {"Leave it unset": "-data.layout"}


# Tables


@refusal("data.table=label.csv", says="is none of the files labels.csv")
def a_wrong_table(root):
    flat_with_table(root)
    return {"Correct it": "data.table=labels.csv", "leave it unset": "-data.table"}


@refusal("data.label_column=kind", says="They have label, path")
def a_wrong_column(root):
    flat_with_table(root)
    return {"Correct": "data.label_column=label", "leave it unset": "-data.label_column"}


@refusal(says="not UTF-8")
def another_encoding(root):
    mend = flat_with_table(root)
    write(root / "labels.csv", (root / "labels.csv").read_text().encode("cp1252"))
    return {"Save it again as CSV UTF-8": mend}


@refusal(says="train.txt: it is not UTF-8", choices=1)
def a_list_from_powershell(root):
    put(root, CLASSES)
    text = "\n".join(CLASSES.format(photo) for photo in PHOTOS)
    write(root / "train.txt", text.encode("utf-16"))
    return {"Save it again as UTF-8": partial(write, root / "train.txt", text)}


@refusal(says="does not read this format", choices=1)
def a_format_that_is_not_read(root):
    put(root, CLASSES)
    write(root / "cvat.xml", "".join(f'<image name="{photo.file}"/>' for photo in PHOTOS))
    cells = rows(CLASSES, "{0.label}")
    return {
        "CSV UTF-8 in its place": lambda: (
            remove(root / "cvat.xml"),
            save(root / "a.csv", HEADER, cells),
        )
    }


@refusal(says="Cannot read .*notes.parquet", choices=1)
def a_damaged_table_beside_a_sound_one(root):
    flat_with_table(root, name="our [labels], final.csv")
    write(root / "notes.parquet", "PAR1")
    return {"Save it again": partial(save, root / "notes.parquet", ["note"], [["x"]])}


@refusal(says="no rows", choices=1)
def an_empty_table(root):
    put(root, CLASSES)
    table = save(root / "labels.csv", HEADER, [])
    fill = partial(save, table, HEADER, rows(CLASSES, "{0.label}"))
    return {"Fill it in": fill, "delete it": table.unlink}


@refusal(says="two columns called label")
def a_column_twice(root):
    return {"Remove one": flat_with_table(root, [*HEADER, "Label"], "x")}


@refusal(says="Row 38 of labels.csv has more cells")
def a_comma_in_a_label(root):
    put_others(root, "images/x.png", 1)
    flat_with_table(root, more=[["images/x.png", "ash", "old"]])
    noted = [["images/x.png", "ash", "old"]]
    return {"name the column": partial(flat_with_table, root, [*HEADER, "note"], "", more=noted)}


@refusal(says="names none of them", choices=1)
def labels_by_another_id(root):
    put(root, CLASSES)
    table = save(root / "labels.csv", ["sample", "label"], rows("S-{0.number}", "{0.label}"))
    return {"a column path": partial(save, table, HEADER, rows("{0.file}", "{0.label}"))}


@refusal("images={root}/pairs.csv", says="Several columns", choices=2)
def two_columns_of_images(root):
    put(root, FLAT)
    put_others(root, "images/{}.png", 36)
    cells = rows(FLAT, "images/{0.number}.png", "{0.label}")
    save(root / "pairs.csv", ["left eye", "right eye", "label"], cells)


@refusal(says="Several columns", choices=2)
def two_columns_of_images_inside(root):
    columns = {
        "front": [photo.content for photo in PHOTOS],
        "back": [encoded(noise(-photo.number - 1)) for photo in PHOTOS],
        "label": [photo.label for photo in PHOTOS],
    }
    root.mkdir()
    pyarrow.parquet.write_table(pyarrow.table(columns), root / "data.parquet")


@refusal(says="fits several images", choices=2)
def an_id_in_two_folders(root):
    put(root, "small/{0.file}")
    put(root, "large/{0.file}")
    table = save(root / "labels.csv", ["id", "label"], rows("{0.id}", "{0.label}"))
    whole = rows("large/{0.file}", "{0.label}") + rows("small/{0.file}", "{0.label}")
    return {"Write the folder and the extension": partial(save, table, HEADER, whole)}


@refusal(says=r"are not there \(1\): C:.photos.a\.png \(row 38 of labels.csv\)", choices=1)
def a_missing_file(root):
    flat_with_table(root, more=[["C:\\photos\\a.png", "ash"]])
    return {"in or below the table's folder": partial(put_others, root, "new/a.png", 1)}


@refusal("images={root}/a/b/labels.csv", says="are not there")
def images_far_from_their_table(root):
    put(root, FLAT)
    save(root / "a/b/labels.csv", ["id", "label"], rows("{0.file}", "{0.label}"))
    return {"set data.image_folder": f"data.image_folder={root}/images"}


@refusal(says="not in labels.csv", choices=2)
def images_without_a_row(root):
    put(root, CLASSES)
    save(root / "labels.csv", HEADER, rows(CLASSES, "{0.label}")[1:])


@refusal(STREAM, says="not in test.txt, train.txt", choices=2)
def images_in_no_list(root):
    put(root, CLASSES)
    for split in ("train", "test"):
        save(root / f"{split}.txt", None, rows(CLASSES, photos=of(split)))


@refusal(says=r"no label \(1\): row 38", choices=1)
def an_empty_label(root):
    put_others(root, "images/x.png", 1)
    flat_with_table(root, more=[["images/x.png", ""]])
    return {"Correct": partial(flat_with_table, root, more=[["images/x.png", "ash"]])}


@refusal(STREAM, says="ash in row 2 of labels.csv, moth in row 38", choices=1)
def two_labels_in_one_table(root):
    return {"delete these rows": flat_with_table(root, more=[[FLAT.format(PHOTOS[0]), "moth"]])}


@refusal(says="tables disagree", choices=2)
def an_old_table_beside_the_new(root):
    flat_with_table(root)
    save(root / "labels old.csv", HEADER, rows(FLAT, "kind {0.label}"))


@refusal(says="label different images", choices=3)
def tables_of_different_images(root):
    put(root, FLAT)
    save(root / "checked.csv", HEADER, rows(FLAT, "{0.label}")[:18])
    save(root / "predictions.csv", HEADER, rows(FLAT, "{0.label}")[18:])


@refusal(says="The labels may be in the column", choices=3)
def several_label_columns(root):
    put(root, CLASSES)
    cells = [[CLASSES.format(p), p.number // 6, p.number % 9] for p in PHOTOS]
    save(root / "meta.csv", ["photo", "owner's type", "${size}"], cells)


@refusal(says="unless they are in the column patient", choices=1)
def patients_as_the_only_column(root):
    flat_with_table(root, ["photo", "patient"])


@refusal(STREAM, says="may be in the column is_valid", choices=2)
def a_column_that_may_be_a_split(root):
    put(root, FLAT)
    cells = [[FLAT.format(photo), photo.label, photo.part == 1] for photo in PHOTOS]
    save(root / "labels.csv", [*HEADER, "is_valid"], cells)


@refusal(STREAM, says="The split in row 38 of labels.csv is tset", choices=2)
def a_misspelt_split(root):
    put_others(root, "images/x.png", 1)
    table = partial(flat_with_table, root, [*HEADER, "subset"], "{0.split}")
    table(more=[["images/x.png", "ash", "tset"]])
    return {"train, val or test": partial(table, more=[["images/x.png", "ash", "test"]])}


@refusal(STREAM, says="The split in row 2 of labels.csv is 0", choices=1)
def numbers_for_splits(root):
    flat_with_table(root, [*HEADER, "split"], "{0.part}")


@refusal(STREAM, says="into different splits", choices=3)
def lists_of_several_folds(root):
    put(root, CLASSES)
    for fold, (train, test) in enumerate([(PHOTOS[:24], PHOTOS[24:]), (PHOTOS[12:], PHOTOS[:12])]):
        save(root / f"trainlist0{fold}.txt", None, rows(CLASSES, photos=train))
        save(root / f"testlist0{fold}.txt", None, rows(CLASSES, photos=test))


@refusal(STREAM, says="task 1 has several", choices=2)
def a_task_in_two_domains(root):
    put(root, FLAT)
    cells = [[FLAT.format(p), p.label, "1", "ab"[p.number % 2]] for p in PHOTOS]
    table = save(root / "labels.csv", [*HEADER, "task", "domain"], cells)
    renamed = [[path, label, domain, domain] for path, label, _, domain in cells]
    return {"Rename them": partial(save, table, [*HEADER, "task", "domain"], renamed)}


# Images


@refusal(says="Unreadable")
def an_unreadable_file(root):
    put(root, CLASSES)
    raw = write(root / "ash/a.dng", "raw")
    return {"Remove them": raw.unlink, "save them again": partial(write, raw, noise("raw"))}


@refusal(says="in two classes", choices=1)
def one_file_in_two_classes(root):
    put(root, CLASSES)
    return {"delete the wrong one": write(root / "NA/x.png", PHOTOS[0].content).unlink}


@refusal(says="near-copies of images in other classes", choices=1)
def near_copies_in_two_classes(root):
    write_classes(root, dict.fromkeys("abcdef", 4), lambda name: noise(name).resize((64, 64)))
    copies = [
        write(root / f"b/again{n}.png", Image.open(root / f"a/{n}.png").resize((60, 60)))
        for n in range(2)
    ]
    return {"delete the wrong ones": partial(remove, *copies)}


@refusal(says="On that scale 18 of 36 are blank", choices=3)
def floats_in_two_units(root):
    for photo in PHOTOS:
        values = np.asarray(noise(photo.number).convert("F")) * (1e-3, 1)[photo.number // 18]
        tiff = encoded(Image.fromarray((values + 1).astype(np.float32)), "TIFF")
        write(root / photo.label / f"{photo.id}.tif", tiff)


# Splits and sizes


@refusal(says=r"Too few distinct images .* tail \(1\)", choices=1)
def a_long_tail(root):
    put(root, CLASSES)
    put_others(root, "tail/{}.png", 1)
    return {
        "Add images": partial(put_others, root, "tail/{}.png", 2),
        "remove these classes": partial(remove, root / "tail"),
    }


@refusal("shots=4", "data.queries=2", says=r"Too few distinct images .* few \(3\)", choices=1)
def too_many_shots(root):
    put(root, CLASSES)
    put_others(root, "few/{}.png", 3)
    setting = "data.shots=2 data.test_shots=[2] data.queries=1"
    return {setting: setting}


@refusal(STREAM, says=r"Too few distinct images in none \(0\), two \(2\)", choices=1)
def small_classes_in_a_stream(root):
    put(root, CLASSES)
    write_classes(root, {"two": 2, "none": 0})
    return {
        "Add images": partial(write_classes, root, {"two": 3, "none": 3}),
        "remove these classes": partial(remove, root / "two", root / "none"),
    }


@refusal("data.min_images=7", says="No class has 7")
def all_classes_too_small(root):
    put(root, CLASSES)
    return {"Lower data.min_images": "data.min_images=6"}


@refusal(says="Too few classes", choices=1)
def too_few_classes_in_their_own_splits(root):
    write_classes(root, dict.fromkeys(["train/a", "train/b", "test/x", "test/y"], 3))
    return {"Add classes": partial(write_classes, root, {"train/c": 2, "train/d": 2})}


@refusal(STREAM, says="No training images for x, y", choices=2)
def classes_of_their_own_in_a_stream(root):
    write_classes(root, dict.fromkeys(["test/x", "test/y", *(f"train/{c}" for c in "abcd")], 3))


@refusal(says="share some classes", choices=1)
def splits_that_share_some_classes(root):
    write_classes(root, dict.fromkeys(["test/x", "test/y", *(f"train/{c}" for c in "abcdx")], 3))
    return {"Keep each class in one split": partial(remove, root / "train/x")}


@refusal(STREAM, says="part the images of these groups", choices=2)
def a_patient_in_two_splits(root):
    put(root, FLAT)
    cells = [[FLAT.format(p), p.label, p.split, p.number % 18] for p in PHOTOS]
    save(root / "labels.csv", [*HEADER, "split", "group"], cells)


@refusal(says="Too few distinct groups", choices=1)
def one_group_in_each_class(root):
    flat_with_table(root, [*HEADER, "group"], "{0.label}")


@refusal(STREAM, says="stand alone: c/z", choices=1)
def a_domain_of_one_class(root):
    write_classes(root, dict.fromkeys(["a/x", "a/y", "c/z"], 3))


@refusal(STREAM, "ways=2", says="tasks are fixed", choices=1)
def ways_against_fixed_tasks(root):
    flat_with_table(root, [*HEADER, "task"], "1")
    return {"Leave data.ways unset": "-ways", "or at 6": "ways=6"}


@refusal(STREAM, "ways=7", says="does not fit 6 classes")
def too_many_ways_for_a_stream(root):
    put(root, CLASSES)
    return {"use 2": "ways=2", "to 6": "ways=6"}


@refusal(STREAM, "data.tasks=3", says="only 2 tasks")
def too_many_tasks(root):
    put(root, CLASSES)
    return {"data.tasks=2": "data.tasks=2"}


@refusal(STREAM, "samples=16", says="does not fit")
def too_many_samples(root):
    put(root, CLASSES)
    return {"samples=3": "samples=3", "to 15": "samples=15", "leave it unset": "-samples"}


@refusal("ways=5", says="do not fit the classes")
def too_many_ways_for_episodes(root):
    put(root, CLASSES)
    setting = "data.ways=2 data.test_ways=[2]"
    return {setting: setting}


@refusal("samples=9", says="no effect")
def a_setting_of_the_other_kind(root):
    put(root, CLASSES)
    return {"leave it unset": "-samples"}
