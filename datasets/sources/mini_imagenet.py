"""miniImageNet (Vinyals et al., 2016), as episodes and as OSML's stream of three filters."""

import csv

from metatrail.datasets.files.archives import Files, read_bytes
from metatrail.datasets.files.duplicates import identified
from metatrail.datasets.sharding.transforms import FILTERS
from metatrail.datasets.sources import named
from metatrail.datasets.specs import DataError, some
from metatrail.datasets.splits import PAPER_TEST, PAPER_TRAIN, split_like_paper
from metatrail.datasets.types import ImageClass, Listing, Picture, Request

FOLDER, TITLE, IMAGES = "mini_imagenet", "miniImageNet", 60_000
ADVICE = (
    "class folders named like n01532829, or train.csv, val.csv and test.csv with their images. "
    "ImageNet's terms need your consent, and pickled copies are not read, as they can run code"
)
# The split of Ravi and Larochelle (2017). The other 64 classes are for training.
VALIDATION = """
    n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370
    n03417042 n03535780 n03584254 n03770439 n03773504 n03980874 n09256479"""
TEST = """
    n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484
    n02871525 n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357
    n04522168 n07613480"""
PARTS = dict.fromkeys(VALIDATION.split(), "validation") | dict.fromkeys(TEST.split(), "test")


def mini_imagenet(request: Request) -> Listing:
    return named.benchmark(request, TITLE, _classes(request), PARTS, IMAGES)


def filtered(request: Request) -> Listing:
    """Each filter has its own 100 images of a class if there are 300, and else all share theirs.

    Shared images keep their part, so none is trained on under one filter and scored under another.
    """
    classes = _classes(request)
    notes = named.incomplete(TITLE, classes, IMAGES)
    classes, copies = identified(classes, request.cache)
    each_filter = PAPER_TEST + PAPER_TRAIN
    scarce = {each.name for each in classes if len(each.train) < len(FILTERS) * each_filter}
    stream = []
    for index, transform in enumerate(FILTERS):
        for each in classes:
            own = each.train[0 if each.name in scarce else index * each_filter :]
            stream.append(
                split_like_paper(ImageClass(each.name, own, domain=transform, transform=transform))
            )
    notes.append("The blur, night and pencil filters are our own: the paper does not define them.")
    if scarce:
        notes.append(f"In {len(scarce)} classes, the three filters are applied to the same images.")
    return Listing(stream, notes=notes, left_out=copies)


def _classes(request: Request) -> list[ImageClass[Picture]]:
    files = named.gather(request, FOLDER, ADVICE)
    classes = named.by_folder(files)
    if not PARTS.keys() <= {each.name for each in classes}:
        classes = _from_tables(files) or classes
    named.require(request, FOLDER, ADVICE, PARTS, classes)
    return classes


def _from_tables(files: Files) -> list[ImageClass[Picture]]:
    pictures = {name[-1]: picture for name, picture in named.images_in(files).items()}
    labels: dict[str, str] = {}
    for table in named.called(files, "train.csv", "val.csv", "test.csv"):
        rows = csv.DictReader(read_bytes(table).decode("utf-8-sig", "replace").splitlines())
        if not {"filename", "label"} <= set(rows.fieldnames or ()):
            raise DataError(f"{table} needs the header filename,label.")
        labels |= {row["filename"]: row["label"] for row in rows}
    if absent := sorted(labels.keys() - pictures.keys()):
        raise DataError(f"miniImageNet's tables list images that are not there: {some(absent)}.")
    return named.by_label((label, pictures[name]) for name, label in labels.items())
