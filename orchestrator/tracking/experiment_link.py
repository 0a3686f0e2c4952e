"""`tracking.json`: which MLflow experiment is this sweep's. It moves with the folder."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from metatrail.orchestrator.storage.store import Store

FILE = "tracking.json"


@dataclass
class ExperimentLink:
    sweep_id: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]  # random, for shared servers
    experiment_id: str = ""  # where it was last found, for links
    place: str = ""  # where the sweep last lay

    @staticmethod
    def of(store: Store) -> "ExperimentLink":
        """A sweep that has moved keeps its experiment. A copy gets one of its own."""
        address = ExperimentLink.read(store)
        if address and address.place == store.place:
            return address
        if address is None or address._is_still_there():
            address = ExperimentLink(secrets.token_hex(5))
        address.place = store.place
        address.save(store)
        return address

    def _is_still_there(self) -> bool:
        if "://" in self.place or not self.place:  # objects in S3 are copied, and never moved
            return bool(self.place)
        original = ExperimentLink.read(Store(Path(self.place)))
        return original is not None and original.sweep_id == self.sweep_id

    @staticmethod
    def read(store: Store) -> "ExperimentLink | None":
        try:
            return TypeAdapter(ExperimentLink).validate_json((store.folder / FILE).read_bytes())
        except (OSError, ValueError):
            return None

    def save(self, store: Store) -> None:
        store.write(FILE, TypeAdapter(ExperimentLink).dump_json(self))
