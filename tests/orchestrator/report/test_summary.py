import csv
import io

import numpy as np
import pytest
from rich.console import Console
from scipy import stats
from stored_sweep import stored_sweep

from metatrail.orchestrator.report.summary import print_results, summary_rows, write_summary
from metatrail.orchestrator.report.table_formats import as_text


def written(store):
    write_summary(store)
    with (store.folder / "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def printed(store):
    console = Console(file=io.StringIO(), width=80)
    print_results(store, console)
    return console.file.getvalue()


def test_rows_are_over_seeds(tmp_path):
    store = stored_sweep(tmp_path, seeds=3)
    finals = store.sweep().experiments[0].studies[0].finals
    means = [np.mean(store.trial(i).progress.results[0].values) for i in finals]
    row = written(store)[0]
    assert ",".join(row) == "experiment,budget,learner,variant,setting,metric,mean,ci95,n"
    *names, mean, ci95, n = row.values()
    assert names == ["stream", "quick", "osml", "", "overall", "accuracy"]
    expected = [np.mean(means), stats.sem(means) * stats.t.ppf(0.975, 2), 3]
    assert [float(mean), float(ci95), int(n)] == pytest.approx(expected, rel=1e-5)


def test_one_seed_has_no_interval_in_the_file_and_a_named_one_in_print(tmp_path):
    store = stored_sweep(tmp_path, seeds=1, trials=0)
    assert {(row["ci95"], row["n"]) for row in written(store)} == {("", "1")}
    assert "interval over tasks" in printed(store)


def test_a_learner_with_an_unfinished_seed_has_no_rows(tmp_path):
    store = stored_sweep(tmp_path)
    trial = store.trial(store.sweep().experiments[0].studies[0].finals[1])
    store.save_trial(trial.model_copy(update={"status": "paused"}))
    assert {row.learner for row in summary_rows(store)} == {"nt"}
    assert "osml has no result" in printed(store)


def test_the_file_does_not_depend_on_time(tmp_path):
    store = stored_sweep(tmp_path)
    before = written(store)
    for trial in map(store.trial, store.trial_ids()):
        trial.progress.seconds += 5
        store.save_trial(trial)
    assert written(store) == before


@pytest.mark.parametrize("label", ["=1+1", "+1", "-x", "@SUM(A1)", "\tx", "\r=1", "  =1"])
def test_formulas_become_text(label):
    assert as_text(label) == f"'{label}"


def test_other_labels_are_as_typed(tmp_path):
    domains = ["a,b", 'say "é"', "x\r=1", "a=b", "=cmd"]
    settings = {row["setting"] for row in written(stored_sweep(tmp_path, domains=domains))}
    assert settings == {"overall", *domains[:-1], "'=cmd"}


def test_many_domains_print_whole_at_80_columns(tmp_path):
    domains = ["[red]x[/red]", ":smile:", "\x1b[2J", *(f"domain{n}" for n in range(9))]
    store = stored_sweep(tmp_path, domains=domains, tasks=12, notes=["[/bold] stand-in"])
    text = printed(store)
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    for expected in [*domains[:2], "[/bold] stand-in", "gradients", "seconds"]:
        assert expected in text
    for row in summary_rows(store):
        assert row.metric != "accuracy" or f"{row.mean:.2f} ± {row.ci95:.2f}" in text


def test_other_sweeps_are_printed_too(tmp_path):
    console, other = Console(file=io.StringIO()), stored_sweep(tmp_path / "b", {"stream": ["ft"]})
    print_results(stored_sweep(tmp_path / "a"), console, [other])
    assert f"{summary_rows(other)[0].mean:.2f}" in console.file.getvalue()
