"""Exported models in MLflow's Models tab. Each belongs to its learner's run."""

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from metatrail.orchestrator.tracking.runs import Model

MODEL = "metatrail.model"  # its version: a tag on a model, and on its run once it is whole


class LoggedModels:
    def __init__(self, client: MlflowClient, experiment_id: str) -> None:
        self.client, self.experiment_id = client, experiment_id
        self.by_run: dict[str, list[LoggedModel]] = {}
        token = None
        while True:
            page = client.search_logged_models([experiment_id], page_token=token)
            for model in (model for model in page if MODEL in model.tags):
                self.by_run.setdefault(model.source_run_id or "", []).append(model)
            if not (token := page.token):
                break

    def add(self, model: Model, run_id: str, time_ms: int, step: int) -> None:
        tags = {MODEL: model.files.version}
        made = self.client.create_logged_model(
            self.experiment_id, model.name, run_id, tags, model.params
        )
        self.by_run.setdefault(run_id, []).append(made)
        self.mend(model, run_id)
        metrics = [
            Metric(name, value, time_ms, step, model_id=made.model_id)
            for name, value in model.metrics.items()
        ]
        self.client.log_batch(run_id, metrics, synchronous=True)
        self.client.log_outputs(run_id, [LoggedModelOutput(made.model_id, step)])
        self.client.finalize_logged_model(made.model_id, "READY")

    def mend(self, model: Model, run_id: str) -> None:
        """Send the files that are missing."""
        for held in self.by_run.get(run_id, []):
            repository = get_artifact_repository(held.artifact_location, self.client.tracking_uri)
            if missing := {*model.files.paths} - {x.path for x in repository.list_artifacts(None)}:
                with model.files.written(missing) as folder:
                    repository.log_artifacts(folder)

    def remove(self, run_id: str) -> None:
        while held := self.by_run.get(run_id):
            self.client.delete_logged_model(held[-1].model_id)
            held.pop()
