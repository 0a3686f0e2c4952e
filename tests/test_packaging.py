"""The package mapping is a hand-kept list, and what it misses is left out of a wheel silently."""

import fnmatch
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
SOURCES = [
    path.relative_to(ROOT)
    for folder in SETUP["package-dir"].values()
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
]


def test_every_source_file_reaches_the_wheel():
    assert {".".join(["metatrail", *path.parent.parts]) for path in SOURCES} == {*SETUP["packages"]}
    patterns = ["*.py", *SETUP["package-data"]["*"]]
    assert [p for p in SOURCES if not any(fnmatch.fnmatch(p.name, each) for each in patterns)] == []


@pytest.mark.parametrize(
    ("library", "home"),
    [
        (r"ray\.data", "datasets/sharding/pipeline.py"),
        (
            r"ray\.tune|ray import tune",
            "orchestrator/execution/tune.py orchestrator/execution/actor.py",
        ),
        (
            "mlflow",  # the first alone imports the second, and MLflow alone the third
            "orchestrator/tracking/mlflow_sync.py orchestrator/tracking/logged_models.py "
            "orchestrator/models/fitted/serving.py",
        ),
    ],
)
def test_each_heavy_library_is_imported_in_one_place(library, home):
    statement = re.compile(rf"^\s*(import|from) ({library})\b", re.MULTILINE)
    code = (path for path in SOURCES if path.suffix == ".py")
    found = {str(path) for path in code if statement.search((ROOT / path).read_text())}
    assert found == set(home.split())


def test_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"
