"""Where MLflow's runs go, refused before any training if MLflow could not use it."""

import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from metatrail.datasets.cache import is_writable
from metatrail.orchestrator.config.overrides import Flat, without_credentials
from metatrail.orchestrator.errors import Refusal

VARIABLE = "MLFLOW_TRACKING_URI"
SERVERS = ("http", "https", "databricks")
DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def from_environment() -> Flat:
    return {"tracking_uri": uri} if (uri := os.environ.get(VARIABLE)) else {}


def absolute_uri(uri: Any) -> Any:
    if isinstance(uri, str) and re.match("sqlite:///[^/]", uri):  # `ui` may start elsewhere
        return f"sqlite:///{quote(str(Path.cwd()))}/{uri.removeprefix('sqlite:///')}"
    return uri


def is_database_in(uri: str | None, out: str) -> bool:
    """Whether it is just the default, spelled out."""
    file = Path(unquote((uri or "").removeprefix("sqlite:///")))
    return file.resolve() == Path(out, "mlflow.db").resolve()


def check_uri(uri: str | None) -> None:
    if uri and (fault := _fault(uri)):
        key = "tracking_uri" if os.environ.get(VARIABLE) != uri else VARIABLE
        raise Refusal(
            f"{key}={without_credentials(uri)} {fault}.\n"
            "Mend it, or add tracking_uri=null to keep MLflow's runs in the sweep's folder."
        )


def _fault(uri: str) -> str:
    scheme, _, rest = uri.partition("://")
    if rest and scheme.partition("+")[0] in DATABASES:
        return _database_fault(uri)
    if uri == "databricks" or (rest and scheme in SERVERS):
        return ""
    if rest and entry_points(group="mlflow.tracking_store", name=scheme):
        return ""
    return "is neither a server (https://HOST) nor a database (sqlite:///FILE)"


def _database_fault(uri: str) -> str:
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(uri)
        url.get_dialect().import_dbapi()
    except (ArgumentError, ValueError):  # whose text would repeat a password
        return "is no address of a database"
    except ImportError as error:
        return f"needs the driver {error.name}, which is not installed"
    if url.get_backend_name() != "sqlite":
        return ""
    file = Path(url.database or "").absolute()
    return "" if is_writable(file) and not file.is_dir() else "cannot be written"
