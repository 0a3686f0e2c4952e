import csv
import math
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import combinations
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from stored_sweep import stored_sweep

from metatrail.orchestrator.report.analysis import comparisons
from metatrail.orchestrator.report.drawing import figures, plotting
from metatrail.orchestrator.report.page import report_files, without_links, write_report
from metatrail.orchestrator.report.wording import verdict
from metatrail.orchestrator.storage.store import Store

DRAW = plotting.pictures


@pytest.fixture(autouse=True)
def blank_pictures(monkeypatch):
    """For speed, unless a test asks for `pictures`."""
    monkeypatch.setattr(plotting, "pictures", lambda chart: {"pdf": b"", "png": b""})


@pytest.fixture
def pictures(monkeypatch):
    monkeypatch.setattr(plotting, "pictures", DRAW)


class Page(HTMLParser):
    def __init__(self, store, others=()):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        write_report(store, others)
        self.feed((store.folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def table(store, name):
    with (store.folder / "tables" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def accuracies(store):
    """By learner, seed and task."""
    studies = store.sweep().experiments[0].studies
    return np.array(
        [[store.trial(i).progress.results[0].values for i in s.finals] for s in studies]
    )


def test_both_papers_tables_and_figures_on_one_page(tmp_path, pictures):
    learners = {
        "stream": ["osml", "nt", "nt_large"],
        "shots": ["hml", "hml_no_omega"],
        "regression": ["hml"],
    }
    store = stored_sweep(tmp_path, learners, notes=["A stand-in."])
    page = Page(store)
    expected = {
        "stream": "results differences ranks graphs samples_to_90 blocks_of_osml search",
        "shots": "results differences adaptation search",
        "regression": "results error_ratios adaptation search",
    }
    files = {
        f"tables/{experiment}-{name}.{suffix}"
        for experiment, names in expected.items()
        for name in names.split()
        for suffix in ("csv", "tex")
    }
    assert {f"tables/{path.name}" for path in tmp_path.glob("tables/*")} == files
    assert all("A stand-in." in (tmp_path / name).read_text() for name in files)
    charts = [f"figures/{path.name}" for path in tmp_path.glob("figures/*")]
    links = {value for name, value in page.attributes if name in {"href", "src"}}
    assert {link for link in links if not link.startswith(("#", "data:"))} == {*files, *charts}
    assert {*report_files(store)} == {"report.html", *files, *charts}
    assert page.attributes.count(("class", "verdict")) == 3
    assert sum(name == "src" for name, _ in page.attributes) == len(charts) / 2 > 15
    assert Image.open(tmp_path / "figures/shots-by_shape.png").width == 650
    pdf = (tmp_path / "figures/stream-regret.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"A stand-in." in pdf
    assert b'href="tables' not in without_links((tmp_path / "report.html").read_bytes())
    for words in ["nt: a new network", "5w1s: test tasks of 5 classes", "head=random: a variant"]:
        assert words in page.text
    for words in ["along the stream", "Regret against nt_large", "t-SNE", "at the high edge"]:
        assert words in page.text


def test_differences_ranks_and_regret_match_scipy(tmp_path):
    store = stored_sweep(tmp_path, {"stream": ["osml", "nt", "ftml"]}, seeds=4)
    write_report(store)
    values = accuracies(store)
    low, high = stats.ttest_rel(*values.mean(2)[:2]).confidence_interval()
    first = table(store, "stream-differences")[0]
    assert (first["learner"], first["minus"]) == ("osml", "nt")
    found = float(first["overall"]), float(first["overall ci95"])
    assert found == pytest.approx(((low + high) / 2, (high - low) / 2), rel=1e-5)
    rows, totals = table(store, "stream-ranks"), values.sum(2).mean(1)
    ranks = stats.rankdata(-values, axis=0).mean((1, 2))
    assert [float(row["average rank"]) for row in rows] == pytest.approx(ranks, rel=1e-5)
    assert [float(row["total regret"]) for row in rows] == pytest.approx(totals.max() - totals)


def test_any_sweeps_stand_side_by_side_with_what_sets_them_apart(tmp_path):
    stores = [
        stored_sweep(tmp_path / "all"),
        stored_sweep(tmp_path / "few", samples=200, notes=["A stand-in."]),
        stored_sweep(tmp_path / "twin", {"stream": ["ft"], "shots": ["hml"]}),
    ]
    text = Page(stores[0], stores[1:]).text
    assert "few: A stand-in." in text
    rows = table(stores[0], "sweeps-online_accuracy")
    names = [f"{row['sweep']} {row['learner']}" for row in rows]
    assert names == ["all osml", "all nt", "few osml", "few nt", "twin ft"]
    assert [row["data.samples"] for row in rows] == ["None", "None", "200", "200", "None"]
    assert float(rows[2]["overall"]) == pytest.approx(accuracies(stores[1])[0].mean(), rel=1e-5)
    assert table(stores[0], "sweeps-few_shot_accuracy")[0]["learner"] == "hml"


def test_each_row_says_on_how_many_episodes_it_was_scored(tmp_path):
    store = stored_sweep(tmp_path, {"shots": ["hml"]})
    for trial in map(store.trial, store.sweep().studies[0].finals):
        for result in trial.progress.results:
            result.values = result.values[: 4 if result.variant else 10]
        store.save_trial(trial)
    write_report(store)
    assert [row["episodes"] for row in table(store, "shots-results")] == ["10", "4"]


def test_names_stay_text(tmp_path, pictures):
    hostile = '"><script>alert(1)</script>'
    domains = [hostile, "=HYPERLINK(1)", r"\input{x} 5% a_b & $"]
    learners = {"stream": ["osml", r"[1]<img src=x>$\nope$"]}
    store = stored_sweep(tmp_path, learners, domains=domains, notes=[hostile])
    page = Page(store)
    assert "script" not in page.tags and ("src", "x") not in page.attributes
    assert hostile in page.text
    assert "'=HYPERLINK(1)" in table(store, "stream-results")[0]
    latex = (tmp_path / "tables" / "stream-results.tex").read_text()
    assert r"\textbackslash{}input\{x\} 5\% a\_b \& \$" in latex
    assert r"{[}1{]}\textless{}img" in latex


def test_an_unfinished_sweep_names_its_failures(tmp_path):
    store = stored_sweep(tmp_path, {"stream": ["osml", "nt", "ft"]})
    osml, nt, ft = store.sweep().experiments[0].studies
    changes = {
        osml.search[0]: {"status": "diverged"},
        osml.finals[0]: {"status": "failed", "error": "Out of memory\n\nTraceback"},
        nt.finals[0]: {"kept_under": ["beef"]},
    }
    for trial_id, change in changes.items():
        store.save_trial(store.trial(trial_id).model_copy(update=change))
    for trial_id in [*ft.search, *ft.finals]:
        shutil.rmtree(tmp_path / "trials" / trial_id)
    text = Page(store).text
    for words in ["osml has no result", "Out of memory", "diverged", "nt were kept although"]:
        assert words in text
    assert "Traceback" not in text
    shutil.rmtree(tmp_path / "trials")
    assert "nt has no result" in Page(store).text
    assert not [*tmp_path.glob("tables/*"), *tmp_path.glob("figures/*")]


def test_one_learner_one_seed_and_no_search(tmp_path, pictures):
    store = stored_sweep(tmp_path, {"stream": ["osml"]}, trials=0, seeds=1, tasks=1, domains=[""])
    assert "One seed" in Page(store).text


def test_errors_that_overflowed_are_shown_but_not_drawn(tmp_path, pictures):
    store = stored_sweep(tmp_path, {"regression": ["hml", "maml"]})
    trial = store.trial(store.sweep().experiments[0].studies[0].finals[0])
    trial.progress.results[0].values[0] = math.inf
    store.save_trial(trial)
    page = Page(store)
    assert table(store, "regression-results")[0]["5w1s"] == "inf"
    assert "Test result by shape" in page.text
    chart = figures.by_shape(comparisons(store)[0])
    assert [len(line.get_xdata()) for line in plotting.drawn(chart).axes[0].lines] == [1, 2]


def test_the_page_is_written_only_when_out_of_date(tmp_path):
    def page_file():
        write_report(store)
        return (tmp_path / "report.html").stat().st_ino

    store = stored_sweep(tmp_path)
    first = page_file()
    assert page_file() == first
    (tmp_path / "tables" / "stream-ranks.tex").unlink()
    second = page_file()
    assert second != first
    store.save_trial(store.trial(store.trial_ids()[0]).model_copy(update={"status": "failed"}))
    assert page_file() != second


def test_the_rand_index_of_pathways_and_domains_matches_a_count_of_pairs(tmp_path):
    store = stored_sweep(tmp_path, {"stream": ["osml", "nt"]})
    Page(store)
    indices = []
    for trial_id in store.sweep().experiments[0].studies[0].finals:
        progress = store.trial(trial_id).progress
        path, domain = (
            np.array([a == b for a, b in combinations(labels, 2)])
            for labels in (progress.pathways, progress.task_domains)
        )
        chance = path.mean() * domain.sum()
        indices.append(
            ((path & domain).sum() - chance) / ((path.sum() + domain.sum()) / 2 - chance)
        )
    (row,) = table(store, "stream-graphs")
    assert (row["learner"], row["most blocks in a layer"]) == ("osml", "3")
    assert float(row["adjusted Rand index"]) == pytest.approx(np.mean(indices), abs=1e-5)
    assert float(row["lowest of any seed"]) == pytest.approx(min(indices), abs=1e-5)


def test_intervals_cover_the_test_images_that_all_seeds_share(tmp_path):
    """Seeds that agree on every image leave just the binomial error, or McNemar's for a pair."""
    store = stored_sweep(tmp_path, domains=[""])
    for study, right in zip(store.sweep().studies, (90, 85), strict=True):
        for trial in map(store.trial, study.finals):
            result = trial.progress.results[0]
            result.values, result.correct = [right] * 6, ["1" * right + "0" * (100 - right)] * 6
            trial.progress.test_rows = np.arange(600).reshape(6, 100).tolist()
            trial.progress.reviews = {6: [50.0] * 6}
            store.save_trial(trial)
    assert "also over test images" in (page := Page(store)).text
    assert ("alt", "test accuracy (%) by task: on arrival, after task 6") in page.attributes
    for name, share in [("results", 0.9), ("differences", 0.05)]:
        found = float(table(store, f"stream-{name}")[0]["overall ci95"])
        assert found == pytest.approx(196 * math.sqrt(share * (1 - share) / 600), rel=1e-4)


def with_accuracies(folder, **by_learner):
    """A stream on which each learner has these accuracies under its three seeds."""
    store = stored_sweep(folder, {"stream": list(by_learner)}, trials=0, seeds=3, domains=[""])
    for cost, study in enumerate(store.sweep().studies, 1):
        for trial, x in zip(map(store.trial, study.finals), by_learner[study.learner], strict=True):
            trial.progress.results[0].values = [x] * 6
            trial.progress.seconds, trial.progress.gradients = 2 * cost, 100 * cost**2
            store.save_trial(trial)
    write_report(store)
    return verdict(comparisons(store)[0]), (folder / "tables/stream-results.tex").read_text()


def test_a_lead_beyond_noise_is_said_with_its_cost_and_is_bold(tmp_path):
    said, latex = with_accuracies(tmp_path, nt=[50, 60, 70], osml=[54, 65, 76])
    gap = stats.ttest_rel([54, 65, 76], [50, 60, 70]).confidence_interval().high - 5
    assert said.startswith("osml leads beyond noise, with 65.00 ± ")
    assert f"over 6 tasks, 5.00 ± {gap:.2f} points ahead of nt" in said
    assert "2.0 times the seconds of nt, and 4.0 times its gradient" in said
    assert latex.count(r"\textbf") == 1 and r"osml & \textbf{65.00" in latex


def test_the_highest_mean_is_not_bold_while_any_learner_is_within_noise(tmp_path):
    said, latex = with_accuracies(tmp_path, nt=[50, 60, 70], osml=[54, 65, 76], ft=[70, 50, 40])
    assert said.startswith("No clear winner: osml has 65.00")
    assert "ahead of ft, which is within noise. Only its lead over nt is" in said
    assert r"\textbf" not in latex


def test_in_regression_the_lowest_error_leads(tmp_path):
    (found,) = comparisons(stored_sweep(tmp_path, {"regression": ["finetune", "hml"]}, seeds=5))
    assert verdict(found).startswith("hml leads beyond noise, with an MSE of 6.")
    assert "10 episodes of each of 2 shapes, 1." in verdict(found)


def test_a_band_is_the_standard_error_over_seeds(tmp_path):
    store = stored_sweep(tmp_path, seeds=4)
    each_task = figures.learning_charts(comparisons(store)[0])[0]
    band = plotting.drawn(each_task).axes[0].collections[0].get_paths()[0].vertices
    for task, values in enumerate(accuracies(store)[0].T, 1):
        heights = band[band[:, 0] == task, 1]
        expected = values.mean() + stats.sem(values) * np.array([-1, 1])
        assert [heights.min(), heights.max()] == pytest.approx(expected)


def test_a_grid_has_one_table_and_a_table_and_chart_along_each_axis(tmp_path, pictures):
    cells = {
        (n, s): stored_sweep(tmp_path, samples=n, seeds=s, trials=0).sweep()
        for n in (10, 20)
        for s in (2, 3)
    }
    sweep = cells[10, 2].model_copy()
    sweep.experiments = [
        each.experiments[0].model_copy(update={"grid": {"samples": str(n), "seeds": str(s)}})
        for (n, s), each in cells.items()
    ]
    (store := Store(tmp_path)).save_sweep(sweep)
    with mock.patch("metatrail.orchestrator.report.page.MOST_CHARTED", 3):
        write_report(store)
    assert sorted(path.stem for path in tmp_path.glob("figures/*.pdf")) == [
        "grid-online_accuracy-samples",
        "grid-online_accuracy-seeds",
    ]
    rows = table(store, "grid-online_accuracy")
    assert [(int(row["samples"]), int(row["seeds"])) for row in rows[::2]] == list(cells)
    before, after = (
        [np.mean(store.trial(i).progress.results[0].values) for i in cells[n, 3].studies[0].finals]
        for n in (10, 20)
    )
    row = table(store, "grid-online_accuracy-samples")[1]
    low, high = stats.ttest_rel(after, before).confidence_interval()
    found = [float(row[x]) for x in ("samples=20", "last minus first", "last minus first ci95")]
    assert row["learner"] == "osml seeds=3"
    assert found == pytest.approx([np.mean(after), (low + high) / 2, (high - low) / 2], rel=1e-4)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_tables_compile_and_fit_a_paper(tmp_path):
    domains = [r"\input{x} 5% a_b & $", "é ~^<>|", *(f"domain {n}" for n in range(7))]
    learners = {"stream": ["osml", "[1]"], "shots": ["hml", "maml"], "regression": ["hml"]}
    write_report(stored_sweep(tmp_path, learners, domains=domains, tasks=9, notes=["50% #1"]))
    inputs = "".join(rf"\input{{{path}}}\clearpage" for path in tmp_path.glob("tables/*.tex"))
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        rf"\begin{{document}}{inputs}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert ended.returncode == 0 and "Overfull" not in ended.stdout, ended.stdout
