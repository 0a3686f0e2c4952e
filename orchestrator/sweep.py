"""One run of a sweep, from a checked config to its summary, report and MLflow runs."""

import hashlib
import shlex
from contextlib import nullcontext
from pathlib import Path

from rich.console import Console
from rich.text import Text

from metatrail.datasets import catalog
from metatrail.datasets.catalog import Survey
from metatrail.orchestrator import preflight
from metatrail.orchestrator.config import Config
from metatrail.orchestrator.display import Display
from metatrail.orchestrator.ledger import Entry, Ledger
from metatrail.orchestrator.placement import machines
from metatrail.orchestrator.plan import Plan
from metatrail.orchestrator.records import ModelCard
from metatrail.orchestrator.store import Store
from metatrail.orchestrator.views.report import write_report
from metatrail.orchestrator.views.summary import print_results, write_summary
from metatrail.orchestrator.views.tracking import Tracker


def run_sweep(config: Config, console: Console) -> bool:
    """Start or resume. True if every learner ended with a result."""
    store = Store(config.out)
    preflight.check_folder(store)
    surveys = preflight.survey_data(config)
    if not store.has_sweep() or config.overrides != store.sweep().overrides:
        # A command that was accepted before is spared the import of PyTorch.
        preflight.check_machine(config, surveys)
    with store.driven():
        preflight.check_folder(store)  # it may have changed before the lock was ours
        preflight.settle_code_changes(config, store)
        plan = Plan(config, surveys, Ledger(store, config.running))
        plan.advance()
        store.save_sweep(plan.sweep)
        with Tracker(store, config.running.tracking_uri) as tracker:
            plan.ledger.on_saved, plan.on_changed = tracker.notify, tracker.notify_sweep
            try:
                if not plan.finished:
                    train(config, plan, surveys, console)
            finally:
                plan.ledger.pause_all()
                write_summary(store)
            export_models(config, plan, surveys)
            write_report(store)
    print_results(store, console)
    closing = [tracker.problem] if tracker.problem else []
    if left_out := len(set(store.trial_ids()) - set(plan.ledger.entries)):
        closing.append(
            f"{left_out} stored trials ran with other settings or data, and are left out."
        )
    closing.append(f"Report: {store.folder / 'report.html'}")
    closing.append(f"Browse: metatrail ui {shlex.quote(config.out)}")
    console.print(Text("\n".join(closing)), soft_wrap=True)
    return not any(study.study.problem for study in plan.studies)


def train(config: Config, plan: Plan, surveys: dict[str, Survey], console: Console) -> None:
    preflight.check_learners(config, surveys)
    with Display(plan, console) as display:
        display.say(f"Sweep {config.name} in {plan.ledger.store.place}; Ctrl-C pauses it.")
        with machines(config.running) as found:
            display.say(found.description)
            data = {name: catalog.load(survey, config.cache) for name, survey in surveys.items()}
            found.warm_up(plan.ledger.count_waiting())
            from metatrail.orchestrator.scheduling import run_plan

            run_plan(plan, data, found.share, found.workers, display.tick)


def export_models(config: Config, plan: Plan, surveys: dict[str, Survey]) -> None:
    for study in plan.studies:
        if study.study.problem:
            continue
        store, name = plan.ledger.store, f"models/{study.study.learner}"
        if not holds_model(store.folder / name, study.finals[0]):
            from metatrail.orchestrator.export import exported

            survey = surveys[study.experiment.name]
            needs_ray = catalog.needs_ray(survey, config.cache)
            with machines(config.running) if needs_ray else nullcontext():
                data = catalog.load(survey, config.cache)
            exported(study, study.finals[0], survey, data).save(store.folder / name)
        store.adopt(name)


def holds_model(folder: Path, entry: Entry) -> bool:
    """Whether the folder has this very run's model, whole."""
    try:
        card = ModelCard.model_validate_json((folder / "model.json").read_bytes())
        digest = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    except (OSError, ValueError):
        return False
    made_ms = entry.trial.created_ms if entry.trial else None
    return (card.trial, card.created_ms, card.sha256) == (entry.spec.id, made_ms, digest)
