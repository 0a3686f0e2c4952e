"""CIFAR-FS (Bertinetto et al., 2019): all 600 images of each CIFAR-100 class, split by class."""

import io
from dataclasses import replace
from functools import partial
from zipfile import ZipFile

import numpy as np
from PIL import Image

from metatrail.datasets.files.archives import Files, list_files, read_bytes, repacked, stamp
from metatrail.datasets.files.downloads import Remote
from metatrail.datasets.sources import named
from metatrail.datasets.specs import DataError
from metatrail.datasets.types import Listing, Picture, Request

FOLDER, IMAGES, SIDE = "cifar100", 60_000, 32
BINARY = Remote(
    "cifar-100-binary.tar.gz",
    "md5:03b5dce01913d631647c71ecec9e9cb8",
    ("https://www.cs.toronto.edu/~kriz/",),
)
ADVICE = f"{BINARY.name}, or a folder for each class, such as train/apple and test/apple"
RECORD = np.dtype([("coarse", "u1"), ("fine", "u1"), ("planes", "u1", (3, SIDE, SIDE))])
# The other 64 classes are for training.
VALIDATION = """
    beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter
    sea shark television tractor"""
TEST = """
    baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail
    sweet_pepper table telephone wardrobe whale woman worm"""
PARTS = dict.fromkeys(VALIDATION.split(), "validation") | dict.fromkeys(TEST.split(), "test")


def cifar_fs(request: Request) -> Listing:
    files = named.gather(request, FOLDER, BINARY, bundle="train.bin")
    classes = named.by_folder(files) or named.by_folder(_from_binary(request, files))
    named.require(request, FOLDER, ADVICE, PARTS, classes)
    listing = named.benchmark(request, "CIFAR-100", classes, PARTS, IMAGES)
    return replace(listing, size=SIDE, test_ways=(5,))


def _from_binary(request: Request, files: Files) -> Files:
    bundles = named.called(files, "train.bin", "test.bin")
    names = named.called(files, "fine_label_names.txt")
    if not names:
        raise named.missing(request, FOLDER, f"{ADVICE}. Not found: fine_label_names.txt")
    version = str([(file, stamp(file.path)) for file in (*bundles, *names)])
    fill = partial(_write_class_folders, bundles, read_bytes(names[0]).decode().split())
    return list_files(repacked(FOLDER, version, request.cache, fill), request.cache)[0]


def _write_class_folders(bundles: list[Picture], names: list[str], archive: ZipFile) -> None:
    for number, bundle in enumerate(bundles):
        content = read_bytes(bundle)
        records = np.frombuffer(content, RECORD, len(content) // RECORD.itemsize)
        if records.nbytes != len(content) or (records["fine"] >= len(names)).any():
            raise DataError(f"{bundle} is cut off or is not CIFAR-100's. Get it again.")
        for index, record in enumerate(records):
            image = io.BytesIO()
            Image.fromarray(record["planes"].transpose(1, 2, 0)).save(image, "PPM")
            archive.writestr(f"{names[record['fine']]}/{number}-{index}.ppm", image.getvalue())
