import json
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest

from metatrail.orchestrator.report.drawing.block_graph import graph_json, graph_svg
from metatrail.orchestrator.storage.schema import Progress

SVG = "{http://www.w3.org/2000/svg}"


def progress_of(pathways, domains):
    names = [f"task {n}" for n in range(len(domains))]
    return Progress(pathways=pathways, task_domains=domains, task_names=names)


def test_json_counts_blocks_and_edges():
    graph = json.loads(graph_json(progress_of([[0, 0], [0, 1], [0, 1]], ["a", "b", "a"])))
    assert [tuple(block.values()) for block in graph["blocks"]] == [
        (1, 1, 1, 3, {"a": 2, "b": 1}),
        (2, 1, 1, 1, {"a": 1}),
        (2, 2, 2, 2, {"a": 1, "b": 1}),
    ]
    assert [tuple(edge.values()) for edge in graph["edges"]] == [(1, 1, 1, 1), (1, 1, 2, 2)]


@pytest.mark.parametrize(("blocks", "domains"), [(1, 1), (3, 7), (15, 12)])
def test_every_block_is_drawn_inside_the_picture_and_apart(blocks, domains):
    pathways = np.random.default_rng(0).integers(0, blocks, (56, 4))
    names = [f"domain {n % domains}" for n in range(56)]
    picture = ElementTree.fromstring(graph_svg(progress_of(pathways.tolist(), names)))
    boxes = sorted(
        [float(box.get(side)) for side in ("x", "y", "height")]
        for box in picture.iter(f"{SVG}rect")
        if box.get("class") == "block"
    )
    assert len(boxes) == sum(len(set(layer)) for layer in pathways.T)
    assert all(y + height < float(picture.get("height")) for _, y, height in boxes)
    assert all(a[0] != b[0] or a[1] + a[2] < b[1] for a, b in pairwise(boxes))


def test_a_domain_stays_text():
    picture = ElementTree.fromstring(graph_svg(progress_of([[0]], ["<script>&\x00</script>"])))
    assert "<script>& </script>" in [text.text for text in picture.iter(f"{SVG}text")]
