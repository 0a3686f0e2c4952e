"""CUB-200-2011's birds, whole and not cropped, split by class as Chen et al. (2019) do."""

import re
from collections import Counter

from metatrail.datasets.files.downloads import Remote
from metatrail.datasets.sources import named
from metatrail.datasets.types import Listing, Request

FOLDER, CLASSES, IMAGES = "cub", 200, 11_788
ARCHIVE = Remote(
    "CUB_200_2011.tgz",
    "md5:97eceeb196236b17998738112f37df78",
    ("https://data.caltech.edu/records/65de6-vp158/files/",),
)
ADVICE = f"{ARCHIVE.name}, or its class folders, named like 001.Black_footed_Albatross"
# By a class's number modulo 4. Those with odd numbers are for training.
PARTS = {2: "validation", 0: "test"}


def cub(request: Request) -> Listing:
    files = named.gather(request, FOLDER, ARCHIVE)
    # The masks, a download of their own, have the same class folders.
    photos = {name: file for name, file in files.items() if "segmentations" not in name}
    classes = [each for each in named.by_folder(photos) if re.match(r"\d{3}\.", each.name)]
    numbers = {each.name: int(each.name[:3]) for each in classes}
    if Counter(numbers.values()) != Counter(range(1, CLASSES + 1)):
        found = f"Found {len(classes)} such folders, and not one of each number up to {CLASSES}"
        raise named.missing(request, FOLDER, f"{ADVICE}. {found}")
    parts = {name: PARTS[number % 4] for name, number in numbers.items() if number % 4 in PARTS}
    return named.benchmark(request, "CUB", classes, parts, IMAGES)
