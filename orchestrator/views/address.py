"""`tracking.json`: which MLflow experiment is this sweep's. It moves with the folder."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, TypeAdapter

from metatrail.orchestrator.store import Store

FILE = "tracking.json"


@dataclass
class Address:
    sweep_id: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]  # random, for shared servers
    experiment_id: str = ""  # where it was last found, for links

    @staticmethod
    def read(store: Store) -> "Address | None":
        try:
            return TypeAdapter(Address).validate_json((store.folder / FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def save(self, store: Store) -> None:
        store.write(FILE, TypeAdapter(Address).dump_json(self))
