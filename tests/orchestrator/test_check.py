import json

import numpy as np
import pytest
from PIL import Image
from without_ray import run_here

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
    assert any(line.startswith("osml beta3 beta4 beta5 beta1 beta2") for line in lines)
    assert any(line.startswith("hml_no_omega alpha beta hml") for line in lines)


def check_json(photos, capsys, *overrides):
    code = check(photos, "--json", *overrides)
    return code, json.loads(capsys.readouterr().out)


def test_check_tells_scripts_what_a_run_would_use(photos, capsys):
    (photos / "class 0/copy.png").write_bytes((photos / "class 0/0.png").read_bytes())
    (photos / "notes.md").write_text("Ours.")
    code, found = check_json(photos, capsys, "experiment=folder_stream")
    assert (code, found["problems"], found["classes"], found["images"]) == (0, [], 30, 180)
    assert found["splits"] == {"train": 120, "validation": 30, "test": 30}
    assert found["labels_from"] == "the names of the folders in photos, as CLASS/IMAGE"
    assert [each["count"] for each in found["left_out"]] == [1, 1]
    assert found["left_out"][0]["examples"] == ["notes.md"]
    _, found = check_json(photos, capsys, "experiment=folder_few_shot")
    assert found["split_classes"] == {"train": 19, "validation": 5, "test": 6}
    assert found["splits"] == {"train": 114, "validation": 30, "test": 36}
    assert not (photos.parent / "out").exists()


def test_a_script_can_follow_the_advice_that_check_gives_it(photos, capsys):
    (photos / "lone").mkdir()
    Image.new("RGB", (9, 9)).save(photos / "lone/0.png")
    code, found = check_json(photos, capsys, "experiment=folder_few_shot")
    assert (code, found["images"]) == (2, 0) and "lone (1)" in found["problems"][0]
    (choice,) = found["choices"]
    code, found = check_json(photos, capsys, "experiment=folder_few_shot", *choice["add"])
    assert (code, found["classes"], found["images"]) == (0, 30, 180)
    assert "Blank images" in found["warnings"][0]
    code, found = check_json(photos, capsys, "data.layot=CLASS")
    assert code == 2 and "Did you mean data.layout" in found["problems"][0]


def test_run_says_what_it_read_and_its_trials_do_not_depend_on_how(photos, monkeypatch, capsys):
    (photos / "notes.md").write_text("Ours.")
    places = [f"images={photos}", f"out={photos.parent / 'out'}"]
    command = ["experiment=folder_few_shot", "budget=smoke", "learners=[protonet]", *places]
    assert run_here(monkeypatch, *command)
    printed = capsys.readouterr().out
    for line in ("Labels: from the names", "Splits: held out by Metatrail", "(1): notes.md"):
        assert line in printed
    assert run_here(monkeypatch, *command, "data.layout=CLASS", "data.min_images=2") == []
