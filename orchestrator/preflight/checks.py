"""Everything that can be refused before any training: data, learners, devices and stored code."""

from dataclasses import replace
from pathlib import Path

from metatrail.datasets import catalog
from metatrail.datasets.cache import is_writable
from metatrail.datasets.catalog import Survey
from metatrail.datasets.files.archives import is_our_own
from metatrail.datasets.files.buckets import place_of
from metatrail.datasets.specs import DataSpec, Kind
from metatrail.orchestrator.config.schema import Config, ExperimentConfig
from metatrail.orchestrator.config.tracking_uri import check_uri
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.execution import cluster
from metatrail.orchestrator.execution.placement import local_gpu_share
from metatrail.orchestrator.search.plan import first_spec
from metatrail.orchestrator.storage.code_hash import trial_code
from metatrail.orchestrator.storage.schema import Trial, TrialSpec
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.trial.body_checks import check_depth, check_module

WRITTEN_OVER = ("summary.csv", "report.html", "mlflow.db", "models", "tables")


def check_folder(store: Store) -> None:
    if store.has_sweep():
        store.sweep()  # refuses a newer format before anything is touched
    elif not store.trial_ids():
        for name in WRITTEN_OVER:
            if (store.folder / name).exists():
                raise Refusal(
                    f"{store.place} is no sweep, and its {name} would be written over. "
                    "Choose another out=."
                )


def check_places(config: Config, store: Store) -> None:
    check_folder(store)
    if not (store.bucket or is_writable(store.folder)):
        raise Refusal(f"Cannot write to {store.folder}. Choose another out=.")
    check_uri(config.running.tracking_uri)
    # Listings pass over a sweep's folder, so it must not be one that holds the user's images.
    images, out = config.running.images, store.folder
    root = Path(images).expanduser().resolve() if images else None
    if root and out.is_relative_to(root) and out.is_dir():
        foreign = any(out.iterdir()) and not is_our_own(out)
        if out == root or foreign:
            raise Refusal(
                f"out={store.place} is a part of images={images}. Choose a new folder, such as "
                f"out={root / 'runs' / config.name}."
            )


def check_machine(config: Config, surveys: dict[str, Survey]) -> None:
    check_learners(config, surveys)
    if not cluster.is_wanted():  # a cluster's GPUs may not have been started yet
        local_gpu_share(config.running.gpus_per_trial)


def with_stages(config: Config) -> list[ExperimentConfig]:
    stages = [each.pretraining for each in config.experiments if each.pretraining]
    return [*stages, *config.experiments]


def survey_data(config: Config) -> dict[str, Survey]:
    data_root, images = (
        place_of(path) if path else None
        for path in (config.running.data_root, config.running.images)
    )
    surveys: dict[str, Survey] = {}
    alike: dict[str, Survey] = {}  # most points of a grid ask for the same

    def survey(data: DataSpec, kind: Kind) -> Survey:
        return catalog.survey(data, kind, data_root, images, config.cache)

    chosen, why = None, list[str]()
    if main := next((x for x in config.experiments if x.data.backbone == "auto"), None):
        plain = survey(main.data.model_copy(update={"backbone": None}), main.kind)
        if plain.regression:
            raise Refusal("Regression has no images: leave backbone unset.")
        chosen, why = chosen_backbone(plain, config.cache)
    for each in with_stages(config):
        if (asked := repr((each.data, each.kind))) not in alike:
            if each.data.backbone == "auto":
                found = survey(each.data.model_copy(update={"backbone": chosen}), each.kind)
                listing = replace(found.listing, warnings=[*found.listing.warnings, *why])
                alike[asked] = replace(found, listing=listing)
            else:
                alike[asked] = survey(each.data, each.kind)
        found = alike[asked]
        found = found.shortened(each.most_tasks) if each.most_tasks else found
        check_depth(each.network, found.input_shape)
        surveys[each.name] = found
    return surveys


def chosen_backbone(survey: Survey, cache: Path) -> tuple[str, list[str]]:
    """On training and validation images alone."""
    from metatrail.orchestrator.models.fitted.backbone_choice import choose

    if survey.kind == "online":  # whose test images depend on which are near-copies
        survey = catalog.screened(survey, cache)
    assert survey.shards is not None
    pictures = [job.picture for job in survey.shards.jobs for _ in job.transforms]
    # Transforms make several classes of the same pictures.
    classes = {tuple(pictures[n] for n in (*x.train, *x.validation)): None for x in survey.rows}
    return choose(list(classes), survey.preprocessing.get("levels", {}), cache)


def check_learners(config: Config, surveys: dict[str, Survey]) -> None:
    """Build each learner, which may refuse a combination of its options."""
    from metatrail.orchestrator.trial.build import build_learner, build_network

    for experiment in config.experiments:
        for learner in experiment.learners:
            spec, name = (
                first_spec(experiment, learner, surveys[experiment.name]),
                learner.spec.name,
            )
            check_module(spec)
            try:
                build_learner(spec, build_network(spec, "cpu"), learner.source)
            except (TypeError, ValueError) as error:
                raise Refusal(f"Cannot build {name} for {experiment.name}: {error}") from None
            wider = set(spec.data.spec.test_ways or ()) - {spec.data.outputs}
            if spec.learner.options.get("head") == "trained" and wider:
                raise Refusal(
                    f"learner.{name}.head=trained fits only {spec.data.outputs} ways. "
                    f"Set data.test_ways=[{spec.data.outputs}]."
                )


def settle_code_changes(config: Config, surveys: dict[str, Survey], store: Store) -> list[Trial]:
    """Stop, unless told what to do with trials whose code has changed. Lists those to redo."""

    def family(spec: TrialSpec) -> str:
        """What all of a study's trials share. Other sweeps' trials in the store are left alone."""
        network = spec.network.model_copy(update={"blocks": []})
        return repr((spec.experiment, spec.learner.name, spec.data, spec.training, network))

    codes = {
        family(first_spec(each, learner, surveys[each.name])): trial_code(
            learner.spec.target, learner.source
        )
        for each in with_stages(config)
        for learner in each.learners
    }
    stale: list[tuple[Trial, str]] = []
    for trial in filter(None, map(store.trial, store.trial_ids())):
        code = codes.get(family(trial.spec))
        if code and code not in (trial.code, *trial.kept_under):
            stale.append((trial, code))
    choice = config.running.on_code_change
    if stale and choice == "stop":
        names = ", ".join(sorted({trial.spec.learner.name for trial, _ in stale}))
        raise Refusal(
            f"The code has changed since {len(stale)} stored trials ran ({names}). Add one of:\n"
            "  on_code_change=keep   go on from them; the report will say so\n"
            "  on_code_change=redo   run them again; the old ones move to OUT/replaced"
        )
    for trial, code in stale:
        if choice == "keep":
            trial.kept_under.append(code)
            store.save_trial(trial)
    return [trial for trial, _ in stale] if choice == "redo" else []
