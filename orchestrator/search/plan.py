"""What a sweep does next: any earlier stage, the search, then the winner on fresh seeds.

The plan is a function of the config and the stored scores. So resuming, extending and starting
afresh are one and the same.
"""

from collections.abc import Callable
from typing import Any

from metatrail.datasets.catalog import Survey
from metatrail.orchestrator.config.learners import LearnerConfig
from metatrail.orchestrator.config.overrides import without_credentials
from metatrail.orchestrator.config.schema import Config, ExperimentConfig
from metatrail.orchestrator.search import searchers
from metatrail.orchestrator.search.halving import Halving
from metatrail.orchestrator.search.trial_queue import QueuedTrial, TrialQueue
from metatrail.orchestrator.storage.schema import (
    DataFacts,
    Experiment,
    Options,
    Study,
    Sweep,
    TrialSpec,
)
from metatrail.orchestrator.trial.messages import Update

SEARCH_SEED = 0  # the final runs count from 1


def first_spec(experiment: ExperimentConfig, learner: LearnerConfig, survey: Survey) -> TrialSpec:
    """The search's trial with the defaults; every other spec is a change of this one."""
    facts = {name: getattr(survey, name) for name in DataFacts.model_fields}
    return TrialSpec(
        experiment=experiment.stem,
        kind=experiment.kind,
        phase="search",
        seed=SEARCH_SEED,
        learner=learner.spec,
        network=experiment.network,
        training=experiment.training,
        data=DataFacts(**facts),
    )


def changed(spec: TrialSpec, **changes: Any) -> TrialSpec:
    return TrialSpec(**{name: getattr(spec, name) for name in TrialSpec.model_fields} | changes)


def cause_of(entry: QueuedTrial) -> str:
    """Why a trial will give no result; empty if it has given one or still may."""
    if entry.given_up and entry.trial:
        return f"failed: {entry.trial.error.partition(chr(10) * 2)[0]}"
    return "diverged" if entry.progress.outcome == "diverged" else ""


class StudyPlan:
    def __init__(
        self,
        queue: TrialQueue,
        experiment: ExperimentConfig,
        learner: LearnerConfig,
        spec: TrialSpec,
        stage: QueuedTrial | None,
        sized_by: "StudyPlan | None",
    ) -> None:
        self.queue, self.experiment, self.learner, self.spec = queue, experiment, learner, spec
        self.stage, self.sized_by = stage, sized_by
        self.study = Study(learner=learner.spec.name, space=learner.space, basis=spec.id)
        search = experiment.search
        self.candidates = [] if search.trials == 1 else searchers.up_front(learner, search)
        at_share = (min(m for m in spec.milestones if m >= r * spec.steps) for r in search.rungs)
        self.halving = Halving(sorted({*at_share, spec.steps}), search.keep)
        self.study.rungs = self.halving.rungs
        self.entered: set[str] = set()  # the queue may have them from another cell of a grid
        self.begun, self.exhausted = False, search.method in ("sobol", "grid")

    @property
    def finals(self) -> list[QueuedTrial]:
        return [self.queue.entries[trial_id] for trial_id in self.study.finals]

    @property
    def finished(self) -> bool:
        return bool(self.study.finals or self.study.problem) and not any(
            entry.has_work for entry in self.finals
        )

    def advance(self) -> bool:
        """Take every decision that the scores so far allow. True if `study` has changed."""
        study = self.study
        before = (len(study.search), len(study.finals), study.problem)
        if not self.begun and not study.problem and self.prerequisites_met():
            self.begun = True
            if len(self.candidates) > 1:
                self.enter(self.candidates)
            else:
                self.start_finals(
                    self.candidates[0] if self.candidates else self.spec.learner.options
                )
        if study.search and not study.finals and not study.problem:
            self.advance_search()
        for entry in self.finals:
            if (cause := cause_of(entry)) and not study.problem:
                study.problem = f"The final run with seed {entry.spec.seed} {cause}"
        return before != (len(study.search), len(study.finals), study.problem)

    def prerequisites_met(self) -> bool:
        if self.stage:
            if cause := cause_of(self.stage):
                self.study.problem = f"Pre-training {cause}"
            if self.stage.progress.outcome != "done":
                return False
        if self.sized_by:
            first = next(iter(self.sized_by.finals), None)
            if first is None or first.progress.outcome != "done":
                if self.sized_by.finished:
                    self.study.problem = (
                        f"It is sized by {self.sized_by.study.learner}, which failed"
                    )
                return False
            blocks = [max(used) + 1 for used in zip(*first.progress.pathways, strict=True)]
            self.spec = changed(
                self.spec, network=self.spec.network.model_copy(update={"blocks": blocks})
            )
        return True

    def with_options(self, options: Options, **changes: Any) -> TrialSpec:
        learner = self.spec.learner.model_copy(update={"options": options})
        return changed(self.spec, learner=learner, **changes)

    def enrol(self, spec: TrialSpec, rungs: tuple[int, ...], priority: int) -> None:
        self.queue.enrol(spec, self.experiment.name, self.learner.source, rungs, priority)

    def enter(self, candidates: list[Options]) -> None:
        rungs = tuple(self.halving.rungs[:-1])
        length = round(self.experiment.search.cooldown * self.spec.steps)
        cooldowns = dict.fromkeys(rungs, length) if length and self.spec.is_annealed else {}
        for options in candidates:
            spec = self.with_options(options, cooldowns=cooldowns)
            if spec.id not in self.entered:
                self.enrol(spec, rungs, priority=len(self.study.search))
                self.study.search.append(spec.id)
                self.entered.add(spec.id)
                self.halving.enter(spec.id)
                self.queue.allow(spec.id, self.halving.rungs[0])

    def advance_search(self) -> None:
        queue, halving, study = self.queue, self.halving, self.study
        while True:
            for trial_id, until in halving.judge(queue.score_at):
                if until is None:
                    queue.stop(trial_id)
                else:
                    queue.allow(trial_id, until)
            if self.exhausted or len(halving.scores[0]) < len(study.search):
                break
            self.ask_for_more()
        if not (halving.settled and self.exhausted):
            return
        study.winner = halving.winner
        if study.winner:
            self.start_finals(queue.entries[study.winner].spec.learner.options)
        else:
            cause = cause_of(queue.entries[study.search[0]])
            study.problem = f"No trial of the search reached its end. The first {cause}"

    def ask_for_more(self) -> None:
        entered = len(self.study.search)
        options = [self.queue.entries[each].spec.learner.options for each in self.study.search]
        tried = list(zip(options, self.halving.scores[0], strict=True))
        self.enter(searchers.following(self.learner, self.experiment.search, tried))
        self.exhausted = len(self.study.search) == entered

    def start_finals(self, options: Options) -> None:
        for seed in range(1, self.experiment.seeds + 1):
            spec = self.with_options(options, phase="final", seed=seed)
            self.enrol(spec, (), priority=len(self.study.search) + seed)
            if seed == 1:  # the run that is exported
                self.queue.need_weights(spec.id)
            self.queue.allow(spec.id, spec.steps)
            self.study.finals.append(spec.id)


class Plan:
    def __init__(self, config: Config, surveys: dict[str, Survey], queue: TrialQueue) -> None:
        self.queue, self.studies = queue, list[StudyPlan]()
        self.on_changed: Callable[[], None] = lambda: None
        self.on_shown: Callable[[], None] = lambda: queue.store.save_sweep(self.sweep)
        self.shown, queue.on_starting = False, self.show
        tracking_uri = config.running.tracking_uri
        self.sweep = Sweep(
            name=config.name,
            budget=config.budget,
            overrides=config.overrides,
            tracking_uri=tracking_uri and without_credentials(tracking_uri),
            experiments=[self.lay_out(each, surveys) for each in config.experiments],
        )

    def lay_out(self, experiment: ExperimentConfig, surveys: dict[str, Survey]) -> Experiment:
        survey, stage = surveys[experiment.name], None
        notes = [*survey.notes, experiment.note]
        if before := experiment.pretraining:
            stage = self.enrol_stage(before, surveys[before.name])
            notes.append(f"Every learner starts from one network pre-trained on {before.stem}.")
        if experiment.recipe == "modern":
            notes.append("Every learner has the modern recipe, which the papers' learners had not.")
        if experiment.network.transductive:
            notes.append("Batch norm is transductive: test images share their statistics.")
        plans: dict[str, StudyPlan] = {}
        for learner in experiment.learners:
            spec = changed(
                first_spec(experiment, learner, survey), pretrained=stage and stage.spec.id
            )
            sized_by = plans[learner.sized_by] if learner.sized_by else None
            plans[learner.spec.name] = StudyPlan(
                self.queue, experiment, learner, spec, stage, sized_by
            )
        self.studies += plans.values()
        return Experiment(
            name=experiment.stem,
            grid=experiment.grid,
            kind=experiment.kind,
            notes=[note for note in notes if note],
            data=survey.origin,
            stage=stage.spec.id if stage else None,
            studies=[plan.study for plan in plans.values()],
        )

    def enrol_stage(self, experiment: ExperimentConfig, survey: Survey) -> QueuedTrial:
        spec = changed(first_spec(experiment, experiment.learners[0], survey), phase="stage")
        stage = self.queue.enrol(spec, experiment.name, None, (), priority=-1)
        self.queue.need_weights(spec.id)
        self.queue.allow(spec.id, spec.steps)
        return stage

    def show(self) -> None:
        """From now on this is the folder's sweep. It is so at the latest when a trial starts."""
        if not self.shown:
            self.on_shown()
            self.shown = True
            self.on_changed()

    def advance(self) -> None:
        changes = [plan.advance() for plan in self.studies]
        if any(changes) and self.shown:
            self.queue.store.save_sweep(self.sweep)
            self.on_changed()

    def record(self, trial_id: str, update: Update) -> bool:
        """Take in a worker's update, and say whether its trial goes on."""
        self.queue.keep_output(trial_id, update)
        if not update.error:
            self.queue.record(trial_id, update)
        if update.progress:
            self.advance()
        goes_on = not update.error and self.queue.entries[trial_id].has_work
        if not goes_on:
            self.release(trial_id, update.error)
        return goes_on

    def release(self, trial_id: str, error: str = "") -> None:
        self.queue.release(trial_id, error)
        self.advance()

    @property
    def finished(self) -> bool:
        return not self.queue.running and not self.queue.has_waiting
