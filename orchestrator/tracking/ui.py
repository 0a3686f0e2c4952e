"""`metatrail ui`: a light MLflow UI for one sweep, on loopback."""

import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking import database
from metatrail.orchestrator.tracking.experiment_link import ExperimentLink
from metatrail.orchestrator.tracking.first_screen import RESULTS, browser_defaults
from metatrail.orchestrator.tracking.tracker import Tracker, configure_mlflow

HOST, USUAL_PORT = "127.0.0.1", 5000


def serve(store: Store, port: int | None = None) -> None:
    """Returns when interrupted or terminated."""
    uri = store.sweep().tracking_uri
    if uri and uri.startswith(("http://", "https://")):
        print(f"This sweep is tracked at {runs_link(store, uri)}", flush=True)
        return
    with listen(port) as listener, suppress(KeyboardInterrupt), terminated_as_interrupted():
        configure_mlflow()
        bring_in_step(store, uri)
        import uvicorn

        from metatrail.orchestrator.tracking.mlflow_sync import web_app

        backend = uri or database.sqlite_uri(store.folder / database.FILE)
        address = ExperimentLink.read(store)
        script = browser_defaults(store.sweep(), address.experiment_id if address else "")
        app = web_app(backend, store.folder / database.ARTIFACTS, script)
        # Its lifespan handler would clear away what other MLflow servers left on this machine.
        config = uvicorn.Config(app, lifespan="off", log_level="error", timeout_graceful_shutdown=2)
        link = runs_link(store, f"http://{HOST}:{listener.getsockname()[1]}")
        print(f"MLflow is at {link}\nPress Ctrl-C to stop it.", flush=True)
        uvicorn.Server(config).run([listener])


def runs_link(store: Store, site: str) -> str:
    """Without `workflowType`, a fresh browser opens on MLflow's page for language models."""
    address = ExperimentLink.read(store)
    page, mode = f"{site.rstrip('/')}/#/experiments", "workflowType=machine_learning"
    if not (address and address.experiment_id):
        return f"{page}?{mode}"
    return f"{page}/{quote(address.experiment_id)}/runs?{mode}&viewStateShareKey={RESULTS}"


def listen(asked: int | None) -> socket.socket:
    for port in [asked] if asked is not None else [USUAL_PORT, 0]:
        with suppress(OSError, OverflowError):
            return socket.create_server((HOST, port))
    raise Refusal(f"Port {asked} is not free. Choose another, or leave it out.")


def bring_in_step(store: Store, uri: str | None) -> None:
    with ExitStack() as stack:
        try:
            stack.enter_context(store.locked())
        except Refusal:  # a driver is at work and does this itself, or the folder is read-only
            if uri is None and not (store.folder / database.FILE).exists():
                raise
            return
        with Tracker(store, uri) as tracker:
            pass
    if tracker.problem:
        print(tracker.problem, file=sys.stderr, flush=True)


@contextmanager
def terminated_as_interrupted() -> Iterator[None]:
    stops = [signal.SIGINT, signal.SIGTERM]  # a shell starts background jobs deaf to the first
    before = [signal.signal(stop, signal.default_int_handler) for stop in stops]
    try:
        yield
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler)
