"""One run of a sweep, from a checked config to its summary, report and MLflow runs."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

from rich.console import Console
from rich.text import Text

from metatrail.datasets import catalog
from metatrail.datasets.catalog import Survey
from metatrail.datasets.files import inventory
from metatrail.orchestrator.config.schema import Config
from metatrail.orchestrator.earlier_results import Handover
from metatrail.orchestrator.execution.placement import Machines, machines
from metatrail.orchestrator.execution.progress import ProgressDisplay
from metatrail.orchestrator.execution.sharding import shard
from metatrail.orchestrator.preflight import capacity, checks
from metatrail.orchestrator.report.analysis import comparisons, unique
from metatrail.orchestrator.report.page import write_report
from metatrail.orchestrator.report.summary import print_results, write_summary
from metatrail.orchestrator.report.wording import model_to_use
from metatrail.orchestrator.search.plan import Plan, StudyPlan
from metatrail.orchestrator.search.trial_queue import TrialQueue
from metatrail.orchestrator.storage.model_folder import REPLAY, is_export_of, read_card
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking.tracker import Tracker

StartRay = Callable[[], Machines]
"""Starts Ray when it is first called, unless `workers=0`. A finished sweep never calls it."""


def run_sweep(config: Config, console: Console) -> bool:
    """Start or resume. True if every learner ended with a result."""

    def say(*lines: str) -> None:
        for line in filter(None, lines):
            console.print(Text(line), soft_wrap=True)

    store = Store(config.out)
    checks.check_places(config, store)
    surveys = checks.survey_data(config)
    if not store.has_sweep() or config.overrides != store.sweep().overrides:
        # A command that was accepted before is spared the import of PyTorch.
        checks.check_machine(config, surveys)
    with store.driven(), ExitStack() as ray:
        ray.callback(inventory.release, config.cache)  # a Python caller lives on
        start_ray = cache(lambda: ray.enter_context(machines(config.running)))
        checks.check_folder(store)  # it may have changed before the lock was ours
        surveys = {name: screened(s, config, start_ray, console) for name, s in surveys.items()}
        say(*unique(line for x in surveys.values() if x.listing.own for line in x.account))
        handover = Handover(store, redone=checks.settle_code_changes(config, surveys, store))
        plan = Plan(config, surveys, TrialQueue(store, config.running, handover.redone))
        plan.advance()
        say(*unique(replace(each, grid={}).description for each in config.experiments))
        say(*handover.notice(plan.sweep))
        if plan.sweep.tracking_uri:
            say(f"MLflow's runs go to {plan.sweep.tracking_uri}.")
        # Beside trials in this process, its thread would show in their profiles and their output.
        uri, at_the_end = config.running.tracking_uri, config.running.workers == 0
        with Tracker(store, uri, waiting=True, only_at_the_end=at_the_end) as tracker:
            plan.queue.on_saved, plan.on_changed = tracker.notify, tracker.notify_sweep
            plan.on_shown = partial(handover.show, plan.sweep)
            # Earlier results keep their place until a trial starts, so a false start costs nothing.
            if plan.finished or not handover.displaces_results(plan.sweep):
                plan.show()
            try:
                if not plan.finished:
                    train(config, plan, surveys, start_ray, console)
            finally:
                plan.queue.pause_all()
                write_summary(store)
            say(*handover.clear_models(plan.sweep))
            for name, study in zip(plan.sweep.models, plan.studies, strict=True):
                if not study.study.problem:
                    survey = surveys[study.experiment.name]
                    export(study, f"models/{name}", survey, config, start_ray, console)
            ray.close()
            write_report(store)
    print_results(store, console)
    own = comparisons(store) if config.running.images else []
    for name in filter(None, (model_to_use(plan.sweep, each) for each in own)):
        model = shlex.quote(str(store.folder / "models" / name))
        say(f"Model to use: metatrail fit {model} --support IMAGES --out CLASSIFIER")
    say(tracker.problem)
    if spoken := [path for path in map(store.output_file, plan.queue.entries) if path.is_file()]:
        say(f"Output of {len(spoken)} trials, such as: {spoken[-1]}")
    if left_out := len(set(store.trial_ids()) - set(plan.queue.entries)):
        say(f"{left_out} stored trials ran with other settings or data, and are left out.")
    say(f"Report: {store.folder / 'report.html'}", f"Charts: {store.folder / 'figures'}")
    say(f"Browse: metatrail ui {shlex.quote(config.out)}")
    return not any(study.study.problem for study in plan.studies)


def screened(survey: Survey, config: Config, start_ray: StartRay, console: Console) -> Survey:
    """Sharding comes first, since it leaves the thumbnails by which near-copies are found."""
    shards, cache = survey.shards, config.cache
    unseen = survey.unscreened and shards and not shards.has_thumbnails(cache)
    if unseen and catalog.needs_ray(survey, cache):
        capacity.check_data(config, [survey])
        shard(survey, config, start_ray(), console)
    return catalog.screened(survey, cache)


def train(
    config: Config, plan: Plan, surveys: dict[str, Survey], start_ray: StartRay, console: Console
) -> None:
    checks.check_learners(config, surveys)
    fitting = capacity.trials_that_fit(config, surveys)
    for survey in surveys.values():
        shard(survey, config, start_ray(), console)
    with ProgressDisplay(plan, console) as display:
        display.say(f"Sweep {config.name} in {plan.queue.store.place}; Ctrl-C pauses it.")
        found = start_ray().at_most(fitting)
        if found.share and found.workers != 0 and not config.running.gpus_per_trial:
            from metatrail.orchestrator.preflight.gpu_share import with_fitting_share

            found = with_fitting_share(found, config, surveys)
        display.say(found.description)
        data = {name: catalog.load(survey, config.cache) for name, survey in surveys.items()}
        if found.workers == 0:
            from metatrail.orchestrator.execution.in_process import run_plan
        else:
            from metatrail.orchestrator.execution.tune import run_plan

        run_plan(plan, data, found, display.tick)


def export(
    study: StudyPlan,
    name: str,
    survey: Survey,
    config: Config,
    start_ray: StartRay,
    console: Console,
) -> None:
    store = study.queue.store
    card = read_card(store.folder / name)
    replayed = [store.folder / REPLAY / file for file in card.replay if file] if card else []
    whole = is_export_of(store.folder / name, study.finals[0].trial)
    if not (whole and all(path.is_file() for path in replayed)):
        from metatrail.orchestrator.models.export import exported

        if catalog.needs_ray(survey, config.cache):
            shard(survey, config, start_ray(), console)
        model = exported(study, study.finals[0], survey, catalog.load(survey, config.cache))
        model.write(store.folder / name, with_images=False, exported=True)
    store.adopt(REPLAY)
    store.adopt(name)
