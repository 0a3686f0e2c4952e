"""The code behind a result: its hash, and the copy that workers run. Versions are never mixed."""

import shutil
import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from metatrail.datasets.files.archives import short_hash
from metatrail.datasets.source_hash import PACKAGES, Source, digest, own_source, source_hash

WORKER = (
    "metatrail.orchestrator.trial.worker"  # through its imports: the trial loop and the decoding
)


@cache
def code_hash(target: str, source: str | None = None) -> str:
    """Of all that a worker runs of Metatrail for this learner, and of a user's learner file."""
    own, imported = digest(source) if source else ("", [target.rpartition(".")[0]])
    return short_hash(own + source_hash([WORKER, *imported]))[:12]


def trial_code(target: str, source: str | None = None) -> str:
    """`code_hash`, then that of any modules of the user's own which the learner file imports."""
    helpers = source_hash(digest(source)[1], helper_source) if source else ""
    return code_hash(target, source) + helpers


def helper_source(module: str) -> Source | None:
    """Of Metatrail, or of a module that is no library, such as an editable install."""
    top, *inner = module.split(".")
    if top == "metatrail" or top in sys.stdlib_module_names:
        return own_source(module)
    spec = find_spec(top)  # a function may import it later, so it need not be loaded yet
    for name in inner:
        places = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(name, list(places)) if places else None
    path = Path(spec.origin or "" if spec else "")
    # By the folder's name, since a .pth file or PYTHONPATH may bring in another environment's.
    if path.suffix != ".py" or {"site-packages", "dist-packages"} & {*path.parts}:
        return None
    return path.read_text("utf-8-sig"), module if path.stem == "__init__" else module.rpartition(
        "."
    )[0]


def copy_code(folder: Path) -> Path:
    """This Metatrail as one package inside `folder`, without any data that lies among its files."""
    for package in PACKAGES:
        source = Path(str(files(f"metatrail.{package}")))
        for path in source.rglob("*"):
            if path.suffix in {".py", ".pyc", ".yaml", ".jinja"}:
                target = folder / "metatrail" / package / path.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, target)
    return folder / "metatrail"
