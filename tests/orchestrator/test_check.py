import numpy as np
import pytest
from PIL import Image

from metatrail.orchestrator.cli.main import main


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for label in range(30):
        (tmp_path / "photos" / f"class {label}").mkdir(parents=True)
        for n in range(6):
            pixels = random.integers(256, size=(20, 20, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / f"class {label}" / f"{n}.png")
    return tmp_path / "photos"


def check(photos, *overrides):
    places = [
        f"images={photos}",
        f"out={photos.parent / 'out'}",
        f"cache={photos.parent / 'cache'}",
    ]
    with pytest.raises(SystemExit) as ended:
        main(["check", "budget=smoke", *places, *overrides])
    return ended.value.code


@pytest.mark.parametrize("experiment", ["folder_few_shot", "folder_stream"])
def test_check_counts_estimates_and_draws_but_stores_no_trial(photos, experiment, capsys):
    first, second = sorted((photos / "class 0").iterdir())[:2]
    second.write_bytes(first.read_bytes())
    assert check(photos, f"experiment={experiment}") == 0
    printed = capsys.readouterr().out
    for part in ("classes", "Identical files", "Time: about", "Memory: about", "Disk: about"):
        assert part in printed
    assert [path.name for path in photos.parent.glob("out/[!.]*")] == [f"samples-{experiment}.png"]


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("shots=9", "shots"),
        ("network.depth=6", "32 pixels allow 5 blocks"),
        ("learner.hml.omega=sometimes", "one of new_head, always, never"),
    ],
)
def test_check_refuses_what_run_would(photos, override, says, capsys):
    assert check(photos, "experiment=folder_few_shot", "learners=[hml]", override) == 2
    assert says in capsys.readouterr().err
    assert not (photos.parent / "out").exists()


def test_list_names_every_learner_with_its_rates(capsys):
    with pytest.raises(SystemExit):
        main(["list"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith("osml beta1 beta2 beta3 beta4 beta5") for line in lines)
    assert any(line.startswith("hml_no_omega alpha beta hml") for line in lines)
