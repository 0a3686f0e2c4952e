"""Collections as people have them: each is read at once, or after one refusal's first advice."""

import json
import unicodedata

import openpyxl
import pytest
from own_images import (
    LABELS,
    PHOTOS,
    expected,
    of,
    offered,
    put,
    put_others,
    read_back,
    rows,
    save,
    save_inside,
)
from sample_data import pack, write, write_classes

from metatrail.datasets.sources.own.collection import read_collection
from metatrail.datasets.specs import DataError, Reading

CASES = {}
WHOLE, SPLIT = expected(splits=False), expected()
CLASSES, FLAT = "{0.label}/{0.file}", "images/{0.file}"
BATCHES = "batch_{0.part}/{0.file}"


def layout(right, advice=None):
    """A case writes into a folder, and may return what to give as `images=`."""

    def register(build):
        CASES[build.__name__] = build, right, advice

    return register


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_layout_gives_its_right_answer(case, as_stream, root, cache):
    build, right, advice = CASES[case]
    images, settings = build(root) or root, []
    if advice:
        with pytest.raises(DataError) as refusal:
            read_back(images, cache, as_stream=as_stream)
        settings = offered(str(refusal.value))[0]
        assert settings == [advice.format(root=root)]
    assert read_back(images, cache, *settings, as_stream=as_stream) == right


def test_the_reading_says_where_it_came_from_and_what_it_left_out(root, cache):
    CASES["ids_and_an_unlabelled_test_folder"][0](root)
    found = read_collection(root, Reading(), cache, as_stream=False)
    assert found.labels_from == "the column breed of labels.csv" and not found.splits_from
    assert [(each.reason, each.count, each.examples[0]) for each in found.left_out] == [
        ("Images without a label", 4, "test/0.png"),
        ("Ignored, as not images", 1, "sample_submission.csv"),
    ]


def test_stand_ins_for_test_labels_stay_out_when_the_splits_are_dropped(root, cache):
    CASES["a_test_table_whose_labels_are_all_zero"][0](root)
    assert read_back(root, cache, "data.drop=split") == WHOLE


def test_classes_may_have_the_names_of_other_things(root, cache):
    names = ["train", "valid", "images", "mask", "bullet_train", "cat", "dog", "unknown", "s1"]
    found = read_collection(write_classes(root, dict.fromkeys(names, 1)), Reading(), cache, True)
    assert sorted(row.label for row in found.rows) == sorted(names)


# Folders


@layout(SPLIT)
def splits_by_other_names(root):
    for split, folder in {"train": "training_set", "val": "ValData", "test": "test set"}.items():
        put(root / folder, CLASSES, of(split))


@layout(SPLIT)
def splits_with_a_prefix_and_unpacked_into_themselves(root):
    put(root, "seg_{0.split}/seg_{0.split}/" + CLASSES, of("train", "test"))
    put(root, "seg_val/" + CLASSES, of("val"))


@layout(SPLIT)
def splits_inside_the_classes(root):
    put(root, "{0.label}/{0.split}/{0.file}")


@layout(SPLIT, "data.layout=data/SPLIT/CLASS")
def splits_beside_other_pictures(root):
    put(root, "data/{0.split}/" + CLASSES)
    put_others(root, "docs/figures/{}.png")


@layout(WHOLE)
def a_flat_test_folder(root):
    put(root, "train/" + CLASSES)
    put_others(root, "test/{}.png")


@layout(WHOLE)
def a_test_folder_with_one_heap(root):
    put(root, "train/" + CLASSES)
    put_others(root, "test/unknown/{}.png")
    put_others(root, "unlabeled/{}.png")


@layout(WHOLE, "data.exclude=test_images")
def a_test_heap_among_the_classes(root):
    put(root, CLASSES)
    put_others(root, "test_images/{}.png")


@layout(WHOLE)
def masks_in_each_class(root):
    put(root, "{0.label}/images/{0.file}")
    for label in LABELS:
        put_others(root, label + "/masks/{}.png")


@layout(WHOLE)
def masks_in_a_tree_of_their_own(root):
    put(root, "images/" + CLASSES)
    for label in LABELS:
        put_others(root, f"segmentations/{label}/{{}}.png")


@layout(WHOLE)
def masks_named_after_their_images(root):
    put(root, CLASSES)
    for photo in PHOTOS:
        put_others(root, f"{photo.label}/{photo.id}_mask.png", 1)


@layout(WHOLE, "data.layout=NESTED")
def classes_at_mixed_depths(root):
    above = dict(zip(LABELS, ["a", "a/b", "a/b", "c", "c/d/e", "c/d/e"], strict=True))
    for photo in PHOTOS:
        put(root / above[photo.label], CLASSES, [photo])


@layout(SPLIT, "data.layout=SPLIT/NESTED")
def a_class_that_lies_deeper_in_one_split(root):
    for photo in PHOTOS:
        above = "trees/tall" if (photo.label, photo.split) == ("ash", "test") else "trees"
        put(root, f"{photo.split}/{'other' if photo.label == 'NA' else above}/" + CLASSES, [photo])


@layout(WHOLE, "data.layout=CLASS")
def a_class_with_a_folder_of_more(root):
    put(root, CLASSES, PHOTOS[2:])
    put(root, "{0.label}/more/{0.file}", PHOTOS[:2])


@layout(WHOLE, "data.layout=CLASS/GROUP")
def a_folder_for_each_patient(root):
    put(root, "{0.label}/patient_{0.number}/{0.file}")


@layout(WHOLE, "data.layout=CLASS")
def batches_inside_the_classes(root):
    put(root, "{0.label}/" + BATCHES)


@layout(SPLIT)
def accents_composed_here_and_apart_there(root):
    put(root, "{0.split}/" + CLASSES, of("train"))
    for photo in of("val", "test"):
        label = unicodedata.normalize("NFD", photo.label)
        put(root / photo.split / label, "{0.file}", [photo])


@layout(SPLIT)
def an_archive_for_each_split(root):
    for split in ("train", "val", "test"):
        put(root / "work", CLASSES, of(split))
        pack(root / "work", root / split, "zip")


@layout(WHOLE)
def class_folders_and_files_about_other_things(root):
    put(root, CLASSES)
    write(root / "README.txt", f"Caf\xe9 photos, such as ash/{PHOTOS[0].file}.\n".encode("cp1252"))
    write(root / "labels.txt", "\n".join(f"{n} {label}" for n, label in enumerate(LABELS)))
    write(root / "meta/checksums.txt", "".join(f"{p.id}aa  {p.label}/{p.file}\n" for p in PHOTOS))
    save(root / "sizes.csv", ["file", "width", "seconds"], rows("{0.file}", "8", "0.{0.part}5"))
    for photo in PHOTOS:
        write(root / photo.label / f"{photo.id}.json", json.dumps({"image": photo.file, "x": 1}))


# Lists of splits


@layout(SPLIT)
def lists_of_paths_without_extensions(root):
    put(root, "images/" + CLASSES)
    for split in ("train", "val", "test"):
        save(root / f"meta/{split}.txt", None, rows("{0.label}/{0.id}", photos=of(split)))
    save(root / "meta/trainval.txt", None, rows("{0.label}/{0.id}", photos=of("train", "val")))


@layout(SPLIT)
def lists_of_the_held_out_images_alone(root):
    put(root, CLASSES)
    save(root / "validation_list.txt", None, rows(CLASSES, photos=of("val")))
    save(root / "testing_list.txt", None, rows(CLASSES, photos=of("test")))


@layout(SPLIT)
def a_column_of_splits_beside_class_folders(root):
    put(root, CLASSES)
    names = {"train": "Training", "val": "Validation", "test": "PrivateTest"}
    save(root / "partition.csv", ["image_id", "usage"], [[p.file, names[p.split]] for p in PHOTOS])


@layout(expected(of("train", "test")), "data.unmatched=skip")
def a_column_with_a_split_that_is_none(root):
    put(root, CLASSES)
    cells = [[photo.file, ("train", "extra", "test")[photo.part]] for photo in PHOTOS]
    save(root / "partition.csv", ["image_id", "set"], cells)


@layout(SPLIT)
def a_json_of_splits(root):
    put(root, CLASSES)
    lists = {split: [CLASSES.format(p) for p in of(split)] for split in ("train", "val", "test")}
    write(root / "split.json", json.dumps(lists))


@layout(expected(photo._replace(part=photo.number % 6 // 2) for photo in PHOTOS))
def lists_of_classes(root):
    put(root, "data/" + CLASSES)
    for part, split in enumerate(("train", "val", "test")):
        write(root / f"splits/{split}.txt", "\n".join(LABELS[2 * part : 2 * part + 2]))


@layout(SPLIT)
def numbered_lists_that_repeat_the_class_folders(root):
    put(root, CLASSES)
    for split in ("train", "val", "test"):
        cells = [[CLASSES.format(photo), photo.number % 6] for photo in of(split)]
        save(root / f"{split}.txt", None, cells, " ")


# Tables


@layout(WHOLE)
def ids_and_an_unlabelled_test_folder(root):
    put(root, "train/{0.file}")
    put_others(root, "test/{}.png")
    save(root / "labels.csv", ["id", "breed"], rows("{0.id}", "{0.label}"))
    save(root / "sample_submission.csv", ["id", "breed"], [[n, "ash"] for n in range(4)])


@layout(WHOLE)
def ids_that_start_again_in_the_test_folder(root):
    put(root, "train_images/{0.number}.png")
    put_others(root, "test_images/{}.png")
    save(root / "train.csv", ["id", "label"], rows("{0.number}", "{0.label}"))
    save(root / "test.csv", ["id"], [[n] for n in range(4)])


@layout(WHOLE)
def a_test_table_whose_labels_are_all_zero(root):
    put(root, FLAT)
    put_others(root, "images/t{}.png")
    save(root / "train.csv", ["image", "label"], rows("{0.file}", "{0.label}"))
    save(root / "test.csv", ["image", "label"], [[f"t{n}.png", "0"] for n in range(4)])


@layout(WHOLE)
def a_table_beside_zipped_images(root):
    put(root / "work", BATCHES)
    pack(root / "work", root / "photos", "gztar")
    save(root / "labels.csv", ["name", "category"], rows("{0.file}", "{0.label}"))


@layout(SPLIT)
def a_table_for_each_split(root):
    put(root, FLAT)
    for split in ("train", "val", "test"):
        cells = rows("{0.file}", "{0.label}", photos=of(split))
        save(root / f"{split}_labels.csv", ["filename", "label"], cells)


@layout(SPLIT)
def a_sheet_for_each_split(root):
    put(root, "images/{0.number:04}.png")
    book = openpyxl.Workbook()
    for split in ("train", "val", "test"):
        sheet = book.create_sheet(split.title())
        for row in (
            ["Our trees"],
            [],
            ["No.", "Species"],
            *([p.number, p.label] for p in of(split)),
        ):
            sheet.append(row)
    book.save(root / "trees.xlsx")
    write(root / "~$trees.xlsx", "Excel has it open")


@layout(WHOLE)
def labels_in_merged_cells(root):
    put(root, FLAT)
    book = openpyxl.Workbook()
    book.active.append(["label", "file"])
    for number, label in enumerate(LABELS):
        for photo in PHOTOS[number::6]:
            book.active.append([label, photo.file])
        book.active.merge_cells(f"A{6 * number + 2}:A{6 * number + 7}")
    book.save(root / "trees.xlsx")


@layout(SPLIT)
def one_table_whose_paths_hold_the_splits(root):
    put(root, "{0.split}/{0.file}")
    save(root / "labels.csv", ["path", "label"], rows("{0.split}/{0.file}", "{0.label}"))


@layout(SPLIT)
def one_hot_tables_in_each_split(root):
    put(root, "{0.split}/{0.file}")
    for split in ("train", "val", "test"):
        cells = [[p.file, *(f" {int(p.label == each)}" for each in LABELS)] for p in of(split)]
        save(root / split / "_classes.csv", ["filename", *(f" {each}" for each in LABELS)], cells)


@layout(SPLIT, "data.layout=SPLIT/NESTED")
def lists_with_fine_and_coarse_labels_beside_nested_folders_and_prose(root):
    for photo in PHOTOS:
        path = f"{photo.split}/kind {photo.number % 2}/{'tall/' * (photo.label == 'ash')}"
        put(root / path, CLASSES, [photo])
        with (root / f"{photo.split}.txt").open("a") as file:
            print(
                path + CLASSES.format(photo),
                photo.number % 6,
                photo.number % 2,
                sep=", ",
                file=file,
            )
    write(root / "about/ash.txt", "Ash is a tall tree")


@layout(WHOLE)
def json_lines_and_batch_folders(root):
    put(root, BATCHES)
    save(root / "metadata.jsonl", ["file_name", "label"], rows(BATCHES, "{0.label}"))


@layout(WHOLE, "data.label_column=breed")
def other_headers_and_folders_that_could_be_classes(root):
    put(root, "day{0.part}/{0.file}")
    save(root / "notes.csv", ["photo", "breed"], rows("{0.file}", "{0.label}"))


@layout(WHOLE, "data.label_column=dx")
def several_columns_that_could_be_the_label(root):
    put(root, FLAT)
    save(root / "meta.csv", ["image_id", "site", "dx"], rows("{0.id}", "s{0.part}", "{0.label}"))


@layout(WHOLE)
def a_name_and_a_number_for_each_class(root):
    put(root, FLAT)
    cells = [[n, p.id, p.number % 6, p.label] for n, p in enumerate(PHOTOS)]
    save(root / "meta.tsv", ["", "image_id", "class_id", "species"], cells, "\t")


@layout(WHOLE)
def names_that_repeat_in_the_class_folders(root):
    for photo in PHOTOS:
        write(root / photo.label / f"{photo.number // 6}.png", photo.content)
    cells = [[f"{photo.number // 6}.png", photo.label] for photo in PHOTOS]
    save(root / "labels.csv", ["file", "label"], cells)


@layout(WHOLE)
def a_list_with_spaces_in_paths_and_labels(root):
    put(root, "my photos/tree {0.file}")
    return save(root / "list.txt", None, rows("my photos/tree {0.file}", "{0.label}"), " ")


@layout(WHOLE, "data.image_folder={root}/images")
def a_table_that_is_kept_apart(root):
    put(root, FLAT)
    return save(root / "meta/labels.csv", ["id", "label"], rows("{0.file}", "{0.label}"))


@layout(WHOLE)
def paths_from_another_machine(root):
    put(root, FLAT)
    cells = rows("C:\\Users\\me\\shoot\\{0.id}.PNG", "{0.label}")
    save(root / "labels.csv", ["path", "label"], cells)


@layout(WHOLE, "data.label_column=diagnosis")
def a_row_for_each_patients_folder(root):
    put(root, "p{0.id}/{0.file}")
    save(root / "patients.csv", ["patient", "diagnosis"], rows("p{0.id}", "{0.label}"))


@layout(WHOLE)
def label_studio_csv(root):
    put(root, "media/upload/3/{0.file}")
    header = ["annotation_id", "annotator", "choice", "id", "image", "lead_time"]
    cells = rows(
        "{0.number}", "{0.part}", "{0.label}", "{0.number}", "/data/upload/3/{0.file}", "2.5"
    )
    return save(root / "export.csv", header, cells)


@layout(WHOLE)
def label_studio_json(root):
    put(root, "my images/{0.file}")
    tasks = [
        {
            "id": photo.number,
            "data": {"image": f"/data/local-files/?d=my%20images/{photo.file}"},
            "annotations": [{"result": [{"type": "choices", "value": {"choices": [photo.label]}}]}],
        }
        for photo in PHOTOS
    ]
    write(root / "export.json", json.dumps(tasks))


@layout(WHOLE)
def coco(root):
    put(root, FLAT)
    content = {
        "images": [{"id": photo.number, "file_name": photo.file} for photo in PHOTOS],
        "annotations": [{"image_id": n, "category_id": n % 6} for n in range(len(PHOTOS))],
        "categories": [{"id": number, "name": label} for number, label in enumerate(LABELS)],
    }
    write(root / "annotations/instances.json", json.dumps(content))


@layout(WHOLE)
def a_json_from_file_to_label(root):
    put(root, FLAT)
    write(root / "labels.json", json.dumps({photo.file: photo.label for photo in PHOTOS}))


@layout(WHOLE)
def a_json_of_columns(root):
    put(root, FLAT)
    columns = {
        "image": {p.number: p.file for p in PHOTOS},
        "y": {p.number: p.label for p in PHOTOS},
    }
    write(root / "frame.json", json.dumps(columns))


@layout(expected(of("train", "val")))
def parquet_with_the_images_inside(root):
    save_inside(root / "data/train-00000-of-00002.parquet", of("train")[:7])
    save_inside(root / "data/train-00001-of-00002.parquet", of("train")[7:])
    save_inside(root / "data/validation-00000-of-00001.parquet", of("val"))
    save_inside(root / "data/test-00000-of-00001.parquet", of("test"), labels=False)
