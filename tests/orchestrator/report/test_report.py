import csv
import math
import shutil
from html.parser import HTMLParser
from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from stored_sweep import stored_sweep

from metatrail.orchestrator.report.drawing.charts import Axis, Scale
from metatrail.orchestrator.report.page import write_report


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


def test_both_papers_tables_and_figures_on_one_page(tmp_path):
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
    links = {value for name, value in page.attributes if name in {"href", "src"}}
    assert {link for link in links if not link.startswith("#")} == files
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
    assert "few: data.samples=200." in text
    assert "A stand-in." in text
    rows = table(stores[0], "sweeps-online_accuracy")
    names = [f"{row['sweep']} {row['learner']}" for row in rows]
    assert names == ["all osml", "all nt", "few osml", "few nt", "twin ft"]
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


def test_names_stay_text(tmp_path):
    hostile = '"><script>alert(1)</script>'
    domains = [hostile, "=HYPERLINK(1)", r"\input{x} 5% a_b & $"]
    learners = {"stream": ["osml", "[1]<img src=x>"]}
    store = stored_sweep(tmp_path, learners, domains=domains, notes=[hostile])
    page = Page(store)
    assert not page.tags & {"script", "img"}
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
    assert not list(tmp_path.glob("tables/*"))


def test_one_learner_one_seed_and_no_search(tmp_path):
    store = stored_sweep(tmp_path, {"stream": ["osml"]}, trials=0, seeds=1, tasks=1, domains=[""])
    assert "One seed" in Page(store).text


def test_errors_that_overflowed_are_shown_but_not_drawn(tmp_path):
    store = stored_sweep(tmp_path, {"regression": ["hml", "maml"]})
    trial = store.trial(store.sweep().experiments[0].studies[0].finals[0])
    trial.progress.results[0].values[0] = math.inf
    store.save_trial(trial)
    page = Page(store)
    assert table(store, "regression-results")[0]["5w1s"] == "inf"
    assert not [value for name, value in page.attributes if name != "href" and "nan" in value]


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


@pytest.mark.parametrize("log", [False, True])
def test_ticks_lie_where_their_labels_say(log):
    for low, high in np.sort(10 ** np.random.default_rng(0).uniform(-6, 2.5, (200, 2))).tolist():
        scale = Scale(Axis("", log=log), [low, high], 0, 100)
        assert len(scale.ticks) >= 2
        for at, label in scale.ticks:
            assert at == pytest.approx(scale(float(label)), abs=1)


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
    assert "also over test images" in (text := Page(store).text)
    assert "after task 6" in text
    for name, share in [("results", 0.9), ("differences", 0.05)]:
        found = float(table(store, f"stream-{name}")[0]["overall ci95"])
        assert found == pytest.approx(196 * math.sqrt(share * (1 - share) / 600), rel=1e-4)
