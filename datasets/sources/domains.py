"""OSML's stream of three fine-grained domains, a stand-in for it, and three unlike domains."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from metatrail.datasets.files.archives import Files, read_bytes
from metatrail.datasets.files.downloads import Remote, fetch
from metatrail.datasets.files.duplicates import identified
from metatrail.datasets.sources import named, omniglot
from metatrail.datasets.specs import DataError
from metatrail.datasets.splits import shuffled, split_images, split_like_paper
from metatrail.datasets.types import ImageClass, Listing, Picture, Request

CLASSES = 100
OXFORD = "https://www.robots.ox.ac.uk/~vgg/data/"
FLOWERS = Remote(
    "102flowers.tgz",
    "sha256:2d01ecc807db462958cfe3d92f57a8c252b4abd240eb955770201e45f783b246",
    (OXFORD + "flowers/102/",),
)
FLOWER_LABELS = Remote(
    "imagelabels.mat",
    "sha256:4903e94206bac23bf772aadf06451916df56b58fc483a62db32a97b82656651d",
    FLOWERS.mirrors,
)
AIRCRAFT = Remote(
    "fgvc-aircraft-2013b.tar.gz",
    "md5:d4acdd33327262359767eeaa97a4f732",
    (OXFORD + "fgvc-aircraft/archives/",),
)
FUNGI = (
    "fungi_train_val.tgz and train_val_annotations.tgz of the 2018 FGVCx challenge (unpack both "
    "or neither). experiment=fine_grained is a stand-in"
)
CARS = "the Stanford Cars images, in a folder for each model"
BUTTERFLIES = "Kaggle's gpiosenka/butterfly-images40-species, in a folder for each species"

Classes = list[ImageClass[Picture]]


def meta_dataset(request: Request) -> Listing:
    # Fungi comes first, so that its absence is reported before the others' 3 GB are downloaded.
    return _stream(request, {"fungi": _fungi, "flowers": _flowers, "aircraft": _aircraft}, [])


def fine_grained(request: Request) -> Listing:
    cars = partial(_class_folders, "stanford_cars", CARS)
    butterflies = partial(_class_folders, "butterflies100", BUTTERFLIES)
    note = "A stand-in: cars and butterflies replace the paper's Aircraft and Fungi."
    return _stream(request, {"cars": cars, "butterflies": butterflies, "flowers": _flowers}, [note])


def mixed(request: Request) -> Listing:
    """Domains so unlike that a block graph should tell them apart."""
    cars = partial(_class_folders, "stanford_cars", CARS)
    found = _stream(request, {"cars": cars, "characters": _characters, "flowers": _flowers}, [])
    return replace(found, size=32)


def _stream(
    request: Request, readers: Mapping[str, Callable[[Request], Classes]], notes: list[str]
) -> Listing:
    classes, facts = [], []
    for domain, read in readers.items():
        try:
            found = read(request)
        except (KeyError, IndexError, ValueError) as error:
            raise DataError(
                f"The label files of {domain} are damaged or do not match its images ({error!r}). "
                "Get the data set again."
            ) from error
        largest = sorted(found, key=lambda each: -len(each.train))[:CLASSES]
        classes += [each._replace(domain=domain) for each in largest]
        facts.append(f"{domain.capitalize()}: the {len(largest)} largest of {len(found)} classes.")
        if len(largest) < CLASSES:
            notes.append(f"{domain.capitalize()} has {len(largest)} classes here, not {CLASSES}.")
    classes, copies = identified(classes, request.cache)
    # A character has only 20 drawings, which the paper's split would all hold out.
    split = [(split_images if c.domain == "characters" else split_like_paper)(c) for c in classes]
    return Listing(split, notes=notes, facts=facts, left_out=copies)


def _characters(request: Request) -> Classes:
    """Omniglot's first 30 alphabets, shuffled so that the first 100 characters come from all."""
    found = omniglot.characters(request, omniglot.BACKGROUND)
    return shuffled([each._replace(name=each.title, domain="") for each in found])


def _class_folders(folder: str, advice: str, request: Request) -> Classes:
    classes = named.by_folder(named.gather(request, folder, advice))
    if not classes:
        raise named.missing(request, folder, advice)
    return classes


def _flowers(request: Request) -> Classes:
    """Class folders, or the official flat `jpg/image_00001.jpg` with `imagelabels.mat`."""
    files = named.gather(request, "flowers102", FLOWERS)
    if len(classes := named.by_folder(files)) > 1:
        return classes
    from scipy.io import loadmat

    tables = named.called(files, FLOWER_LABELS.name)
    table = tables[0] if tables else Picture(str(fetch(request, "flowers102", FLOWER_LABELS)))
    labels = loadmat(io.BytesIO(read_bytes(table)))["labels"].ravel()
    pictures = _by_stem(files)
    return named.by_label(
        (f"{label:03}", pictures[f"image_{number:05}"]) for number, label in enumerate(labels, 1)
    )


def _aircraft(request: Request) -> Classes:
    """Variants, cropped to their box, which also removes the copyright banner."""
    files = named.gather(request, "aircraft", AIRCRAFT)
    lists = (f"images_variant_{part}.txt" for part in ("train", "val", "trainval", "test"))
    variants = dict(_id_lines(files, *lists))
    boxes, pictures = dict(_id_lines(files, "images_box.txt")), _by_stem(files)
    if not variants or not boxes:
        raise named.missing(request, "aircraft", f"the whole of {AIRCRAFT.name}")

    def cropped(image: str) -> Picture:
        left, top, right, bottom = map(int, boxes[image].split())
        return pictures[image]._replace(box=(left - 1, top - 1, right, bottom))  # counted from 1

    return named.by_label((variant, cropped(image)) for image, variant in variants.items())


def _fungi(request: Request) -> Classes:
    files = named.gather(request, "fungi", FUNGI)
    pictures = {name[-2:]: picture for name, picture in named.images_in(files).items()}
    labelled = []
    for table in named.called(files, "train.json", "val.json"):
        coco = json.loads(read_bytes(table))
        images = {each["id"]: tuple(each["file_name"].split("/")[-2:]) for each in coco["images"]}
        # Some species share a name, so the id is part of the label.
        names = {each["id"]: f"{each['name']} ({each['id']})" for each in coco["categories"]}
        for each in coco["annotations"]:
            labelled.append((names[each["category_id"]], pictures[images[each["image_id"]]]))
    if not labelled:
        raise named.missing(request, "fungi", FUNGI)
    return named.by_label(labelled)


def _by_stem(files: Files) -> dict[str, Picture]:
    return {Path(name[-1]).stem: picture for name, picture in named.images_in(files).items()}


def _id_lines(files: Files, *names: str) -> Iterator[tuple[str, str]]:
    for table in named.called(files, *names):
        for line in filter(None, read_bytes(table).decode().splitlines()):
            image, rest = line.split(maxsplit=1)
            yield image, rest
