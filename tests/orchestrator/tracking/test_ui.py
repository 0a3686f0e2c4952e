import json
import re
import socket
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from stored_sweep import stored_sweep

from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.tracking import ui
from metatrail.orchestrator.tracking.experiment_link import ExperimentLink

SERVE = """
import pathlib, sys
from metatrail.orchestrator.storage.store import Store
from metatrail.orchestrator.tracking.ui import serve
serve(Store(pathlib.Path(sys.argv[1])), 0)
"""


def test_the_link_opens_on_the_runs_until_terminated(tmp_path):
    store = stored_sweep(tmp_path / "a b%41?#é", {"stream": ["osml"]}, trials=0, seeds=1)
    command = [sys.executable, "-c", SERVE, store.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            link = r"(http://127.0.0.1:(\d+))/#/experiments/(\d+)/runs\?workflowType=machine"
            site, port, experiment = re.search(link, process.stdout.readline()).groups()
            opener = build_opener(ProxyHandler({}))
            about = opener.open(f"{site}/api/2.0/mlflow/experiments/get?experiment_id={experiment}")
            assert json.load(about)["experiment"]["name"] == "made_up"
            run_id = next((store.folder / "artifacts").iterdir()).name
            picture = opener.open(f"{site}/get-artifact?run_id={run_id}&path=block_graph.svg")
            assert picture.read().startswith(b"<svg")
            with pytest.raises(HTTPError, match="403"):  # as when reached under another name
                opener.open(Request(f"{site}/", headers={"Host": "elsewhere.invalid"}))
            with store.locked():  # a sweep can be resumed meanwhile
                pass
        finally:
            process.terminate()
    assert process.returncode == 0
    ui.listen(int(port)).close()


def test_a_taken_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(ui, "USUAL_PORT", port)
        with ui.listen(None) as other:
            assert other.getsockname()[1] != port
        with pytest.raises(Refusal, match=str(port)):
            ui.listen(port)


def test_a_tracking_server_needs_only_a_link(tmp_path, capsys):
    store = stored_sweep(tmp_path, trials=0)
    store.save_sweep(store.sweep().model_copy(update={"tracking_uri": "http://127.0.0.1:1/"}))
    ExperimentLink("abc", "7").save(store)
    ui.serve(store, None)
    assert "http://127.0.0.1:1/#/experiments/7/runs" in capsys.readouterr().out
