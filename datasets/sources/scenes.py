"""Scene categories: SUN, on which HML was tested, and MiniPlaces as its stand-in."""

from dataclasses import replace

from metatrail.datasets.files.archives import Files, Name
from metatrail.datasets.files.duplicates import identified
from metatrail.datasets.resolve import WAYS
from metatrail.datasets.sources import named
from metatrail.datasets.specs import some
from metatrail.datasets.splits import split_classes
from metatrail.datasets.types import Listing, Request

FEWEST_IMAGES = 10  # enough for 5 shots and 5 queries
SUN = "SUN2012.tar.gz or SUN397.tar.gz. experiment=places is a stand-in"
PLACES = "MIT's MiniPlaces images, or any folder for each scene"
BROKEN = ("sun_bhenjvsvrtumjuri.jpg", "sun_aophkoiosslinihb.jpg")  # in every copy of SUN397


def sun(request: Request) -> Listing:
    listing = _scenes(request, named.gather(request, "sun", SUN))
    return replace(listing, notes=["SUN's classes are split our way: the paper's is unpublished."])


def places(request: Request) -> Listing:
    listing = _scenes(request, named.gather(request, "miniplaces", PLACES))
    return replace(listing, notes=["A stand-in: MiniPlaces replaces the paper's SUN2012."])


def _scenes(request: Request, files: Files) -> Listing:
    images = named.images_in(files)
    labelled = [(_scene(name), each) for name, each in images.items() if name[-1] not in BROKEN]
    found = named.by_label(pair for pair in labelled if pair[0]) or named.by_folder(files)
    facts = []
    if unused := len(images) - sum(len(each.train) for each in found):
        facts.append(f"Left out: {unused:,} images that have no scene or are known to be broken.")
    found, copies = identified(found, request.cache)
    if small := [each.name for each in found if len(each.train) < FEWEST_IMAGES]:
        facts.append(f"Left out, with under {FEWEST_IMAGES} images: {some(small)}.")
    classes = [each for each in found if len(each.train) >= FEWEST_IMAGES]
    return Listing(split_classes(classes or found, WAYS), facts=facts, left_out=copies)


def _scene(name: Name) -> str:
    """The official layouts file a scene under its initial, as in `c/church/outdoor/`."""
    for index, folder in enumerate(name[:-2]):
        if folder == name[index + 1][0]:
            return "/".join(name[index + 1 : -1])
    return ""
