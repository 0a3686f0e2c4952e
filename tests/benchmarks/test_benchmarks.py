import csv

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import episodic, module, online, plus
from benchmarks.timing import Contest, Row, Timing, check
from metatrail.algorithms.networks import Network

NETWORK = Network((8, 8, 3), width=3, depth=2)
RESNET = Network((8, 8, 3), width=2, depth=2, body="resnet12")
MODULE = Network((16, 16, 3), body=module.build)
CONTESTS = {
    "second order": lambda small: episodic.maml(NETWORK, 2, 1, 1, 2, True, small),
    "first order": lambda small: episodic.maml(NETWORK, 2, 1, 1, 2, False, small),
    "resnet12": lambda small: episodic.maml(RESNET, 2, 1, 1, 1, True, small),
    "resnet12, no inner step": lambda small: episodic.maml(RESNET, 2, 1, 1, 0, False, small),
    "module": lambda small: episodic.maml(MODULE, 2, 1, 1, 1, True, small),
    "module, first order": lambda small: episodic.maml(MODULE, 2, 1, 1, 1, False, small),
    "hml_plus": lambda small: plus.hml_plus(plus.modern(16, 3, 1, "cpu"), small),
    "osml_plus": lambda small: plus.osml_plus(plus.modern(16, 3, 1, "cpu"), small),
    "hml": lambda small: episodic.hml(NETWORK, 2, small),
    "osml": lambda small: online.contest(Network((16, 16, 3), 3, blocks=(2, 2, 2, 1)), small),
}


@pytest.mark.parametrize("build", CONTESTS.values(), ids=CONTESTS)
def test_peers_do_the_same_work(build):
    check(build)


def test_a_peer_that_does_other_work_is_refused():
    ours, other = (lambda: {"x": torch.ones(1)}), (lambda: {"x": torch.ones(1) + 1e-5})
    with pytest.raises(AssertionError, match="loop"):
        check(lambda small: Contest(ours, {"loop": other}))
    assert torch.get_default_dtype() == torch.float32


def test_the_file_names_each_workloads_fastest_peer(tmp_path):
    rows = [Row("a", Timing(2), {"slow": Timing(9), "fast": Timing(5)}), Row("b", Timing(1))]
    command.write(rows, "cpu", tmp_path / "build" / "bench.csv")
    assert list(csv.reader((tmp_path / "build" / "bench.csv").read_text().splitlines())) == [
        ["workload", "device", "ours_s", "peer", "peer_s", "ratio"],
        ["a", "cpu", "2.000000", "fast", "5.000000", "2.50"],
        ["b", "cpu", "1.000000", "", "", ""],
    ]
