"""`OUT/earlier`: what a new command displaces. All else in OUT then belongs to one sweep."""

import hashlib
from pathlib import Path

from metatrail.datasets.files.archives import short_hash
from metatrail.orchestrator.report.analysis import comparisons, unique
from metatrail.orchestrator.report.page import report_files
from metatrail.orchestrator.report.summary import write_summary
from metatrail.orchestrator.storage.model_folder import is_export_of, read_card
from metatrail.orchestrator.storage.schema import Sweep, Trial
from metatrail.orchestrator.storage.store import OUTPUT, Store

FOLDER = "earlier"


class Handover:
    """The change from the sweep that a folder shows to a new one. Make it holding the lock."""

    def __init__(self, store: Store, redone: list[Trial]) -> None:
        self.store, self.redone = store, {trial.id: trial for trial in redone}
        self.old = store.sweep() if store.has_sweep() else None
        found = comparisons(store) if self.old else []
        self.results = [outcome for each in found for outcome in each.outcomes if outcome.finals]
        self.shown = {  # the trial behind each of its models
            self.old.model_name(each.experiment, outcome.learner): outcome.finals[0]
            for each in found
            for outcome in each.outcomes
            if self.old and outcome.finals
        }
        # Named by its results, so that going back and forth between two sweeps makes two copies.
        runs = [(trial.id, trial.created_ms) for each in self.results for trial in each.finals]
        self.archive = f"{FOLDER}/{self.old and self.old.name}-{short_hash(repr(runs))[:10]}"

    def displaces_results(self, new: Sweep) -> bool:
        kept = {(*s.finals,) for s in new.studies if not self.redone.keys() & s.finals}
        return any((*each.study.finals,) not in kept for each in self.results)

    def notice(self, new: Sweep) -> list[str]:
        lines, place = [], self.store.place
        if self.old and self.displaces_results(new):
            learners = ", ".join(unique(each.learner for each in self.results))
            data = ", ".join(unique(each.data or each.name for each in self.old.experiments))
            lines.append(
                f"{place} shows other results ({learners} on {data}). They are set aside in "
                f"{place}/{self.archive}."
            )
        for folder, target in self._stray_models(new).items():
            if not target.startswith(self.archive):
                lines.append(
                    f"{place}/{folder} is not what this sweep exports, so it moves to {target}."
                )
        return lines

    def archive_results(self) -> None:
        """Copy the old sweep without its checkpoints, for `report`, `status` and `ui` to open."""
        if not (self.old and self.results):
            return
        store, copy = self.store, Store(self.store.folder / self.archive)
        trials = [
            f"trials/{i}/{file}" for i in self.old.trial_ids for file in ("trial.json", OUTPUT)
        ]
        for name in (*trials, *report_files(store)):
            if (store.folder / name).is_file():
                copy.write(name, (store.folder / name).read_bytes())
        copy.save_sweep(self.old.model_copy(update={"tracking_uri": None}))
        write_summary(copy)
        store.adopt(self.archive)

    def show(self, new: Sweep) -> None:
        """Copies come before removals, so that a kill at any moment loses nothing."""
        if self.displaces_results(new):
            self.archive_results()
        self.clear_models(new)
        if self.old and (self.redone or set(self.old.trial_ids) - set(new.trial_ids)):
            for name in reversed(report_files(self.store)):
                self.store.remove(name)
        self.store.remove("summary.csv")
        while self.redone:
            self.store.set_aside(self.redone.popitem()[1])
        self.store.save_sweep(new)
        write_summary(self.store)

    def clear_models(self, new: Sweep) -> list[str]:
        """Free the place of each model that the sweep has yet to export. Says what moved where."""
        moves = self._stray_models(new)
        for folder, target in moves.items():
            if (self.store.folder / target).exists():  # an equal copy
                self.store.remove(folder)
            else:
                self.store.move(folder, target)
        return [
            f"{folder} is not what this sweep exports, so it has moved to {moves[folder]}."
            for folder in moves
        ]

    def _stray_models(self, new: Sweep) -> dict[str, str]:
        """Earlier sweeps' exports, and anything that lies where this sweep exports."""
        store, moves = self.store, {}
        studies = new.models
        for path in sorted(store.folder.glob("models/[!.]*")):
            if study := studies.get(path.name):
                first = next((x for x in study.finals[:1] if x not in self.redone), None)
                if first and is_export_of(path, store.trial(first)):
                    continue
            elif not self._is_export(path):
                continue
            content = _contents(path)
            target = f"{self.archive}/models/{path.name}"
            taken = (store.folder / target).exists() and _contents(store.folder / target) != content
            own = self.displaces_results(new) and is_export_of(path, self.shown.get(path.name))
            if taken or not own:
                target = f"{FOLDER}/models/{path.name}-{content}"
            moves[f"models/{path.name}"] = target
        return moves

    def _is_export(self, path: Path) -> bool:
        card = read_card(path)
        if card is None or path.name not in (card.spec.learner.name, *self.shown):
            return False
        return (card.exported or card.format == 1) and card.trial in self.store.trial_ids()


def _contents(path: Path) -> str:
    """A hash of a file, or of all the files in a folder."""
    digests = []
    for file in sorted(each for each in (path, *path.rglob("*")) if each.is_file()):
        with file.open("rb") as stream:
            digests.append(
                (str(file.relative_to(path)), hashlib.file_digest(stream, "sha256").digest())
            )
    return short_hash(repr(digests))[:10]
