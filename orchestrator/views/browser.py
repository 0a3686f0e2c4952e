"""`metatrail ui`: a light MLflow UI for one sweep, on loopback."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import quote

from metatrail.orchestrator.errors import Refusal, SweepError
from metatrail.orchestrator.store import Store
from metatrail.orchestrator.views import database
from metatrail.orchestrator.views.address import Address
from metatrail.orchestrator.views.tracking import Tracker, configure_mlflow

HOST, USUAL_PORT = "127.0.0.1", 5000
START_SECONDS = 120


def serve(store: Store, port: int | None = None) -> None:
    """Returns when interrupted or terminated."""
    uri = store.sweep().tracking_uri
    if uri and uri.startswith(("http://", "https://")):
        print(f"This sweep is tracked at {runs_link(store, uri)}", flush=True)
        return
    port = free_port(port)
    with suppress(KeyboardInterrupt), terminated_as_interrupted():
        bring_in_step(store, uri)
        with server(store, uri, port) as process:
            link = runs_link(store, f"http://{HOST}:{port}")
            print(f"MLflow is at {link}\nPress Ctrl-C to stop it.", flush=True)
            raise SweepError(f"MLflow's server ended with code {process.wait()}.")


def runs_link(store: Store, site: str) -> str:
    """Without `workflowType`, a fresh browser opens on MLflow's page for language models."""
    address = Address.read(store)
    runs = f"/{quote(address.experiment_id)}/runs" if address and address.experiment_id else ""
    return f"{site.rstrip('/')}/#/experiments{runs}?workflowType=machine_learning"


def free_port(asked: int | None) -> int:
    for port in [asked] if asked is not None else [USUAL_PORT, 0]:
        with suppress(OSError, OverflowError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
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
def server(store: Store, uri: str | None, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """One worker without job runners needs a sixth of the memory of `mlflow ui`."""
    configure_mlflow()
    backend = uri or database.sqlite_uri(store.folder / database.FILE)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", backend]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    light = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        cwd = None if uri else folder  # it imports from there; but a user's URI may be relative
        process = subprocess.Popen(
            command, cwd=cwd, env=light, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read().decode(errors="replace")[-600:]
                    raise SweepError(f"MLflow's server did not start. It said:\n{said}")
                time.sleep(0.2)
            yield process
        finally:
            with suppress(ProcessLookupError):  # SQLite undoes any write that this cuts short
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def answers(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=5)) as client:
        client.request("GET", "/health")
        return client.getresponse().status == 200
    return False


@contextmanager
def terminated_as_interrupted() -> Iterator[None]:
    stops = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    before = [signal.signal(stop, signal.default_int_handler) for stop in stops]
    try:
        yield
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler)
