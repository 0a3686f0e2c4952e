"""A hash of some modules and of all that they import from Metatrail. No list of them is kept."""

import ast
import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from importlib.util import resolve_name

PACKAGES = ("algorithms", "configs", "datasets", "orchestrator")

Source = tuple[str, str]
"""A module's text, and the package in which its relative imports begin."""


@cache
def own_source(module: str) -> Source | None:
    """None unless it is a module of Metatrail."""
    top, package, *inner = [*module.split("."), "__init__"]
    if top != "metatrail" or package not in PACKAGES:
        return None
    root = files(f"metatrail.{package}")
    for parts in (inner, inner[:-1]):
        if parts and (path := root.joinpath("/".join(parts) + ".py")).is_file():
            return path.read_text("utf-8"), ".".join([top, package, *parts[:-1]])
    return None


def source_hash(
    modules: Iterable[str], source_of: Callable[[str], Source | None] = own_source
) -> str:
    """Comments, docstrings and layout do not count. Empty if none of the modules has a source."""
    found, waiting = {}, list(modules)
    while waiting:
        module = waiting.pop()
        if module and module not in found and (source := source_of(module)) is not None:
            found[module], imported = digest(*source)
            waiting += [*imported, module.rpartition(".")[0]]
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()[:12] if found else ""


@cache
def digest(text: str, package: str = "") -> tuple[str, list[str]]:
    """A file's hash, and every name in it that may be an imported module."""
    tree, imported = ast.parse(text), []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported += [module, *(f"{module}.{name.name}" for name in node.names)]
        elif isinstance(node, ast.Import):
            imported += [name.name for name in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_docstring(line)]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), imported


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
