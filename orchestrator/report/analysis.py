"""A stored sweep's results: each learner's outcome, and how the learners compare."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from metatrail.orchestrator.report.estimates import (
    BySeed,
    Estimate,
    interval,
    mean,
    over_seeds,
    paired,
    stacked,
)
from metatrail.orchestrator.storage.schema import Experiment, Study, Trial
from metatrail.orchestrator.storage.store import Store

OVERALL = "overall"
EDGE = 0.05  # the share of a range, at either end, that counts as its edge


class Measure(NamedTuple):
    variant: str
    setting: str
    metric: str


def influence(finals: Sequence[Trial], measure: Measure) -> dict[int, float] | None:
    """Of each test image on a stream's accuracy. None unless every run has kept its answers."""
    found: dict[int, float] = defaultdict(float)
    for trial in finals:
        progress = trial.progress
        answers = [
            r.correct for r in progress.results if r.variant == measure.variant and r.correct
        ]
        if not answers or len(answers[0]) != progress.step:
            return None
        tasks = zip(progress.task_domains, progress.test_rows, answers[0], strict=True)
        own = [
            (rows, marks) for domain, rows, marks in tasks if measure.setting in (OVERALL, domain)
        ]
        for rows, marks in own:
            share, weight = marks.count("1") / len(rows), 100 / (len(finals) * len(own) * len(rows))
            for row, mark in zip(rows, marks, strict=True):
                found[row] += (int(mark) - share) * weight
    return dict(found)


@dataclass(frozen=True)
class Outcome:
    """A study with its final trials, of which it has none until every one is done."""

    study: Study
    finals: list[Trial]

    @classmethod
    def read(cls, store: Store, study: Study) -> "Outcome":
        trials = [store.trial(trial_id) for trial_id in study.finals]
        done = [trial for trial in trials if trial and trial.status == "done"]
        return cls(study, done if len(done) == len(trials) else [])

    @property
    def learner(self) -> str:
        return self.study.learner

    @cached_property
    def values(self) -> dict[Measure, BySeed]:
        found: dict[Measure, BySeed] = {}
        for trial in self.finals:
            for result in trial.progress.results:
                if result.values:
                    measure = Measure(result.variant, result.setting, result.metric)
                    found.setdefault(measure, BySeed())[trial.spec.seed] = result.values
        for measure, values in found.items():
            if measure.metric == "accuracy":
                values.influence = influence(self.finals, measure)
        return {measure: found[measure] for measure in sorted(found, key=_reading_order)}

    @property
    def metric(self) -> str:
        return "mse" if any(measure.metric == "mse" for measure in self.values) else "accuracy"

    @cached_property
    def score(self) -> BySeed:
        """The result in one figure: a stream's overall accuracy, or the mean over test shapes."""
        main = {m.setting: x for m, x in self.values.items() if m == ("", m.setting, self.metric)}
        if OVERALL in main or not main:
            return main.get(OVERALL, BySeed())
        return BySeed((seed, x.mean(0).tolist()) for seed, x in stacked([*main.values()]).items())

    def scores(self, setting: str | None) -> BySeed:
        """In one domain or shape, or else `score`."""
        if setting is None:
            return self.score
        return self.values.get(Measure("", setting, self.metric), BySeed())

    @property
    def gradients(self) -> int:
        return round(mean([trial.progress.gradients for trial in self.finals]))

    @property
    def seconds(self) -> float:
        return mean([trial.progress.seconds for trial in self.finals])


class Lead(NamedTuple):
    """The learner with the best mean, and how far it is ahead of each other, the closest first."""

    leader: Outcome
    gaps: list[tuple[Outcome, Estimate]]

    @property
    def is_clear(self) -> bool:
        """Beyond noise against every other learner."""
        return bool(self.gaps) and all(gap.excludes_zero for _, gap in self.gaps)


@dataclass(frozen=True)
class Comparison:
    """One experiment, with the outcome of each of its learners."""

    experiment: Experiment
    outcomes: list[Outcome]

    @cached_property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.values]

    @cached_property
    def measures(self) -> list[Measure]:
        found = {measure for outcome in self.finished for measure in outcome.values}
        return sorted(found, key=_reading_order)

    @property
    def metric(self) -> str:
        """The one that learners are compared by."""
        return self.finished[0].metric if self.finished else "accuracy"

    @cached_property
    def settings(self) -> list[str]:
        return unique(m.setting for m in self.measures if not m.variant)

    @cached_property
    def seeds(self) -> int:
        return max((len(outcome.finals) for outcome in self.finished), default=0)

    @property
    def intervals(self) -> str:
        """What `estimate` does, in words."""
        if self.seeds > 1:
            main = (o.values.get(Measure("", OVERALL, "accuracy"), BySeed()) for o in self.finished)
            images = (
                ", and for accuracy also over test images" if all(v.influence for v in main) else ""
            )
            return f"± is a 95% interval over {self.seeds} seeds{images}."
        unit = "tasks" if self.experiment.kind == "online" else "episodes"
        return f"One seed: ± is a 95% interval over {unit}, blind to how seeds differ."

    def estimate(self, values: BySeed | None) -> Estimate | None:
        if not values:
            return None
        return over_seeds(values) if self.seeds > 1 else interval(next(iter(values.values())))

    def lead(self, setting: str | None = None) -> Lead | None:
        """Among the learners whose score is finite."""
        sign = -1 if self.metric == "mse" else 1
        means = [(sign * over_seeds(x).mean, o) for o in self.finished if (x := o.scores(setting))]
        ranked = sorted((pair for pair in means if np.isfinite(pair[0])), key=lambda pair: -pair[0])
        if not ranked:
            return None
        leader, *others = (outcome for _, outcome in ranked)
        gaps = [
            (o, self.estimate(paired(leader.scores(setting), o.scores(setting)))) for o in others
        ]
        return Lead(leader, [(o, gap._replace(mean=sign * gap.mean)) for o, gap in gaps if gap])

    @cached_property
    def notes(self) -> list[str]:
        """What must stand beside every number."""
        notes = list(self.experiment.notes)
        kept = [o.learner for o in self.finished if any(trial.kept_under for trial in o.finals)]
        if kept:
            notes.append(f"Trials of {', '.join(kept)} were kept although the code had changed.")
        transductive = any(t.spec.network.transductive for o in self.finished for t in o.finals)
        if transductive and not any("transductive" in note.lower() for note in notes):
            notes.append("Transductive batch norm is on: test images influence each other.")
        return notes

    @property
    def problems(self) -> list[str]:
        return [
            f"{outcome.learner} has no result: {outcome.study.problem or 'it has not finished.'}"
            for outcome in self.outcomes
            if not outcome.finals
        ]


def comparisons(store: Store) -> list[Comparison]:
    return [
        Comparison(experiment, [Outcome.read(store, study) for study in experiment.studies])
        for experiment in store.sweep().experiments
    ]


def edges(study: Study, winner: Trial) -> dict[str, str]:
    """The searched options whose winning value lies at the `low` or `high` end of its range."""
    found = {}
    for name, searched in study.space.items():
        value, low, high = winner.spec.learner.options.get(name), searched.low, searched.high
        margin = EDGE
        if searched.values:  # of two values, or of words, either would be an edge
            numbers = [float(v) for v in searched.values if not isinstance(v, str | bool)]
            low, high, margin = (min(numbers), max(numbers), 0) if numbers[2:] else (None, None, 0)
        if low is None or high is None or low >= high or not isinstance(value, int | float):
            continue
        ends = np.array([low, high, min(max(value, low), high)])
        start, end, at = np.log(ends) if searched.log and low > 0 else ends
        share = (at - start) / (end - start)
        if not margin < share < 1 - margin:
            found[name] = "low" if share < 0.5 else "high"
    return found


def unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _reading_order(measure: Measure) -> tuple[object, ...]:
    """The main result first; then domains by name, or shapes by shots and then ways."""
    ways, _, shots = measure.setting.removesuffix("s").partition("w")
    shape = (int(shots), int(ways)) if ways.isdecimal() and shots.isdecimal() else (0, 0)
    metric = (measure.metric not in {"accuracy", "mse"}, measure.metric)
    return measure.variant, metric, measure.setting != OVERALL, shape, measure.setting
