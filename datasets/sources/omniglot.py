"""Omniglot (Lake et al., 2015): 30 alphabets to train and validate on, and 20 to test on."""

from collections import Counter, defaultdict

from metatrail.datasets.files.archives import is_image, list_files, short_hash
from metatrail.datasets.files.downloads import Remote, fetch, places
from metatrail.datasets.files.duplicates import identified
from metatrail.datasets.sharding.transforms import TURNS
from metatrail.datasets.specs import DataError, DataSpec
from metatrail.datasets.splits import held_out
from metatrail.datasets.types import ImageClass, Listing, Picture, Request

MIRRORS = ("https://raw.githubusercontent.com/brendenlake/omniglot/master/python/",)
BACKGROUND = Remote(
    "images_background.zip",
    "sha256:ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
    MIRRORS,
)
EVALUATION = Remote(
    "images_evaluation.zip",
    "sha256:1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
    MIRRORS,
)
CHARACTERS, DRAWINGS = 1623, 32_460


def omniglot(request: Request) -> Listing:
    background = characters(request, BACKGROUND)
    evaluation = [held_out(each, "test") for each in characters(request, EVALUATION)]
    count = sum(len(part) for each in background + evaluation for part in each.parts)
    notes = []
    if (len(background + evaluation), count) != (CHARACTERS, DRAWINGS):
        notes.append(f"This copy of Omniglot has {count:,} drawings, not the usual {DRAWINGS:,}.")
    validation = _validation_alphabets(background)
    background = [held_out(c, "validation") if c.domain in validation else c for c in background]
    if request.spec.within_alphabet:
        _check_ways(request.spec, background + evaluation)
        notes.append("Each episode's characters are of one alphabet.")
    found, copies = identified(background + evaluation, request.cache)
    classes = [
        each._replace(name=f"{each.name}/{turn}", transform=turn) if each.train else each
        for each in found
        for turn in (TURNS if each.train else TURNS[:1])
    ]
    facts = [
        f"Validation alphabets: {', '.join(validation)}.",
        "Each quarter-turn of a training character counts as a class.",
    ]
    return Listing(
        classes,
        size=28,
        grey=True,
        invert=True,
        test_ways=(5, 10, 20, 50),
        queries=None,
        notes=notes,
        facts=facts,
        left_out=copies,
    )


def characters(request: Request, remote: Remote) -> list[ImageClass[Picture]]:
    folders = [place / remote.name.removesuffix(".zip") for place in places(request, "omniglot")]
    root = next((f for f in folders if f.is_dir()), None) or fetch(request, "omniglot", remote)
    drawings = defaultdict(list)
    for name, picture in list_files(root, request.cache)[0].items():
        if len(name) >= 3 and is_image(name[-1]):
            drawings[name[-3], name[-2]].append(picture)
    return [
        ImageClass(name, found, domain=alphabet) for (alphabet, name), found in drawings.items()
    ]


def _check_ways(spec: DataSpec, classes: list[ImageClass[Picture]]) -> None:
    sizes = [Counter(each.domain for each in classes if each.parts[part]) for part in range(3)]
    most = min(max(each.values(), default=0) for each in sizes)
    if max(spec.ways or 0, *spec.test_ways or [50]) > most:
        raise DataError(
            f"Within one alphabet, an episode has at most {most} ways. "
            f"Set ways={min(spec.ways or 5, most)} data.test_ways=[{min(20, most)}]."
        )


def _validation_alphabets(background: list[ImageClass[Picture]]) -> list[str]:
    """Whole alphabets with a tenth of the characters or more: enough for 50 ways."""
    sizes = Counter(each.domain for each in background)
    chosen: list[str] = []
    for alphabet in sorted(sizes, key=short_hash):
        if 10 * sum(sizes[each] for each in chosen) < len(background):
            chosen.append(alphabet)
    return sorted(chosen)
