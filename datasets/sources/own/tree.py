"""Labels from folder names: [split/][domain/]class/image, with the split at any level."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from metatrail.datasets.files.archives import Files, Name, some
from metatrail.datasets.sources.own.labelled_image import PARTS, LabelledImage
from metatrail.datasets.specs import DataError

LAYOUTS = (
    "The layouts are CLASS/IMAGE and DOMAIN/CLASS/IMAGE, either of them inside train, val and "
    "test folders, or a table with the columns path and label."
)


def read_tree(
    root: Path, images: Files, folders: Sequence[Name]
) -> tuple[list[LabelledImage], str]:
    """The entries, and the layout in words."""
    depth = _depth(root, images)
    unlabelled = DataError(f"The images in {root} are in no class folders.\n{LAYOUTS}")
    if depth == 0:
        raise unlabelled
    levels = [{name[level] for name in images} for level in range(depth)]
    # A level with one name, such as an archive's top folder, tells nothing.
    telling = [level for level in range(depth) if len(levels[level]) > 1] or [depth - 1]
    split = next((i for i in telling if all(name.lower() in PARTS for name in levels[i])), None)
    naming = [level for level in telling if level != split]
    if not naming:
        raise unlabelled
    if len(naming) > 2:
        example = next(iter(images))
        choices = (root.joinpath(*example[: level + 1]) for level in naming[-3:-1])
        raise DataError(
            f"{'/'.join(example)} lies {len(naming)} folders deep, so its class is unclear.\n"
            f"Give one part in its place, such as {' or '.join(map(str, choices))}. {LAYOUTS}"
        )
    if len(naming) == 2 and (splits := [n for n in levels[naming[0]] if n.lower() in PARTS]):
        raise DataError(
            f"{some(sorted(splits))} could be splits or domains, next to "
            f"{some(sorted(levels[naming[0]] - set(splits)))}.\nMove the other folders out to "
            "use them as splits, or rename them to use all as domains."
        )

    def entry(name: Name) -> LabelledImage:
        domain = name[naming[0]] if len(naming) == 2 else ""
        part = 0 if split is None else PARTS.get(name[split].lower(), 0)
        return LabelledImage(images.get(name), name[naming[-1]], domain, part=part)

    # A folder without images is a class too, where it stands beside a class with images.
    parents = {name[: naming[-1]] for name in images}
    empty = [name for name in folders if name[:-1] in parents]
    padded = [(*name, *[""] * depth) for name in empty]
    words = {split: "SPLIT", naming[0]: "DOMAIN", naming[-1]: "CLASS"}
    layout = "/".join(words.get(level) or min(levels[level]) for level in range(depth))
    return list(map(entry, [*images, *padded])), f"{layout}/IMAGE"


def _depth(root: Path, images: Files) -> int:
    """How many folders lie above every image."""
    depth, _ = Counter(len(name) - 1 for name in images).most_common(1)[0]
    if strays := ["/".join(name) for name in images if len(name) - 1 != depth]:
        usual = next("/".join(name) for name in images if len(name) - 1 == depth)
        raise DataError(
            f"Most images in {root} lie as deep as {usual}, but these do not: {some(strays)}.\n"
            f"Move them into a class folder or away, or give a folder further in. {LAYOUTS}"
        )
    return depth
