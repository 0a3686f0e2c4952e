"""The code behind a result: its hash, and the copy that workers run. Versions are never mixed."""

import ast
import hashlib
import shutil
from functools import cache
from importlib.resources import files
from pathlib import Path

PACKAGES = ("algorithms", "configs", "datasets", "orchestrator")
LOOP = "metatrail.orchestrator.trial"
# Only these can change a number. A data set's fingerprint covers the way that it is decoded.
FOLLOWED = (
    "metatrail.algorithms.",
    "metatrail.datasets.episodes",
    "metatrail.datasets.streams",
    "metatrail.datasets.sources.regression",
    "metatrail.orchestrator.assembly",
    "metatrail.orchestrator.protocols",
    "metatrail.orchestrator.scoring",
)


def code_hash(target: str, source: str | None = None) -> str:
    """Of the trial loop, the learner and what they import. Comments and layout do not count."""
    own, imported = digest(source) if source else ("", [target.rpartition(".")[0]])
    found, waiting = {"": own}, [LOOP, *imported]
    while waiting:
        module = waiting.pop()
        if module not in found and (text := source_of(module)) is not None:
            found[module], imported = digest(text)
            waiting += imported
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()[:12]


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


@cache
def source_of(module: str) -> str | None:
    _, package, *inner = module.split(".")
    path = files(f"metatrail.{package}").joinpath("/".join(inner) + ".py")
    return path.read_text("utf-8") if path.is_file() else None


@cache
def digest(source: str) -> tuple[str, list[str]]:
    """A file's hash, and the followed modules that it may import."""
    tree, imported = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}", *(f"{node.module}.{name.name}" for name in node.names)]
        elif isinstance(node, ast.Import):
            imported += [name.name for name in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not is_docstring(line)]
    text = ast.unparse(tree).encode()
    return hashlib.sha256(text).hexdigest(), [
        name for name in imported if name.startswith(FOLLOWED)
    ]


def is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
