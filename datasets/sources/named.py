"""What the readers of named photo sets share: finding the files, packed or not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from metatrail.datasets.files.archives import Files, is_archive, is_image, list_files
from metatrail.datasets.files.downloads import Remote, fetch, home, places
from metatrail.datasets.files.duplicates import identified
from metatrail.datasets.specs import DataError, some
from metatrail.datasets.splits import held_out
from metatrail.datasets.types import ImageClass, Listing, Picture, Request


def gather(request: Request, folder: str, otherwise: Remote | str, bundle: str = "") -> Files:
    """The files of a data set's folder. Its archives are opened if no image lies unpacked.

    A `bundle` is a file that holds the images. Without any images, `otherwise` is downloaded or,
    if it is text, says what to put there.
    """
    for place in places(request, folder):
        files = list_files(place, request.cache)[0] if place.is_dir() else {}
        if not (images_in(files) or called(files, bundle)):
            for name in [name for name in files if is_archive(name[-1])]:
                files |= list_files(place.joinpath(*name), request.cache)[0]
        if images_in(files) or called(files, bundle):
            return files
    if isinstance(otherwise, Remote):
        return list_files(fetch(request, folder, otherwise), request.cache)[0]
    raise missing(request, folder, otherwise)


def missing(request: Request, folder: str, advice: str) -> DataError:
    return DataError(
        f"The data set {folder} is missing or incomplete, and cannot be downloaded for you.\n"
        f"Put into {home(request, folder)}, packed or unpacked: {advice}.\n"
        f"Or set data_root= to the folder that holds {folder}/."
    )


def images_in(files: Files) -> Files:
    return {name: picture for name, picture in files.items() if is_image(name[-1])}


def called(files: Files, *names: str) -> list[Picture]:
    """The files with one of these names, in any folder."""
    return [picture for name, picture in files.items() if name[-1] in names]


def by_label(labelled: Iterable[tuple[str, Picture]]) -> list[ImageClass[Picture]]:
    classes = defaultdict(list)
    for label, picture in labelled:
        classes[label].append(picture)
    return [ImageClass(label, classes[label]) for label in sorted(classes)]


def by_folder(files: Files) -> list[ImageClass[Picture]]:
    """A class for each folder name. Folders above it, such as train and test, are merged."""
    return by_label((name[-2], each) for name, each in images_in(files).items() if len(name) > 1)


def require(
    request: Request,
    folder: str,
    advice: str,
    names: Iterable[str],
    found: list[ImageClass[Picture]],
) -> None:
    if lacking := sorted(set(names) - {each.name for each in found}):
        raise missing(request, folder, f"{advice}. Not found: {some(lacking)}")


def benchmark(
    request: Request,
    title: str,
    classes: list[ImageClass[Picture]],
    parts: Mapping[str, str],
    images: int,
) -> Listing:
    """`parts` says which classes are for `validation` and `test`. The others are for training."""
    split = [held_out(each, parts[each.name]) if each.name in parts else each for each in classes]
    split, copies = identified(split, request.cache)
    return Listing(split, notes=incomplete(title, classes, images), left_out=copies)


def incomplete(title: str, classes: list[ImageClass[Picture]], usual: int) -> list[str]:
    """A note for the results, if this copy has another number of images than published ones."""
    count = sum(len(part) for each in classes for part in each.parts)
    note = f"This copy of {title} has {count:,} images, not the usual {usual:,}."
    return [] if count == usual else [note]
