"""The block graph: blocks by layer, and the pathways that each domain's tasks take through them.

The picture is a flow diagram. A band is as thick as the number of tasks that follow it.
"""

import json
from collections import Counter
from typing import NamedTuple

from metatrail.orchestrator.report.drawing.templating import colour, render, shortened
from metatrail.orchestrator.storage.schema import Progress

TOP, BOTTOM, COLUMN, BLOCK_WIDTH, GAP = 72, 24, 176, 66, 14
FLOW_HEIGHT = 230  # of all tasks together
LOWEST_BOX = 24
LONGEST_LABEL, LETTER_WIDTH = 26, 7.5


class Box(NamedTuple):
    x: float
    y: float
    height: float
    tasks: list[int]  # from top to bottom


class Band(NamedTuple):
    x0: float
    y0: float
    x1: float
    y1: float
    height: float
    domain: int
    tasks: int


def graph_json(progress: Progress) -> str:
    """Layers, blocks and tasks count from 1, as in the picture."""
    tasks = list(zip(progress.task_names, progress.task_domains, progress.pathways, strict=True))
    layers = list(zip(*progress.pathways, strict=True))
    edges = Counter(
        (layer, path[layer - 1] + 1, path[layer] + 1)
        for path in progress.pathways
        for layer in range(1, len(path))
    )
    content = {
        "blocks": [
            {
                "layer": layer + 1,
                "block": block + 1,
                "first_task": used.index(block) + 1,
                "tasks": used.count(block),
                "domains": Counter(d for _, d, path in tasks if d and path[layer] == block),
            }
            for layer, used in enumerate(layers)
            for block in sorted(set(used))
        ],
        "edges": [
            {"layer": layer, "from": start, "to": end, "tasks": count}
            for (layer, start, end), count in sorted(edges.items())
        ],
        "tasks": [
            {"name": name, "domain": domain, "pathway": [block + 1 for block in path]}
            for name, domain, path in tasks
        ],
    }
    return json.dumps(content, indent=1, ensure_ascii=False)


def graph_svg(progress: Progress) -> str:
    domains = sorted(set(progress.task_domains))
    # Column 0 is the domain, so that every band starts at its own label.
    routes = [
        (domains.index(domain), *path)
        for domain, path in zip(progress.task_domains, progress.pathways, strict=True)
    ]
    labels = [shortened(domain or "all tasks", LONGEST_LABEL) for domain in domains]
    left = 30 + LETTER_WIDTH * max(8, *map(len, labels))
    unit = FLOW_HEIGHT / len(routes)
    columns, height = _columns(routes, left, unit)
    return render(
        "graph.svg",
        width=left + COLUMN * (len(columns) - 1) + 24,
        height=TOP + height + BOTTOM,
        block_width=BLOCK_WIDTH,
        columns=columns,
        bands=_bands(routes, columns, unit),
        labels=labels,
        colours=[colour(n) for n in range(len(domains))],
        tasks=len(routes),
    )


def _columns(
    routes: list[tuple[int, ...]], left: float, unit: float
) -> tuple[list[dict[int, Box]], float]:
    """Each column's boxes, centred, and ordered by where their tasks come from."""
    stacks: list[dict[int, list[int]]] = []
    place = {task: route[0] for task, route in enumerate(routes)}
    for column in range(len(routes[0])):
        users: dict[int, list[int]] = {}
        for task in sorted(place, key=lambda task: (routes[task][0], place[task], routes[task])):
            users.setdefault(routes[task][column], []).append(task)
        order = sorted(
            users, key=lambda box: sum(map(place.__getitem__, users[box])) / len(users[box])
        )
        stacks.append({box: users[box] for box in order})
        place = {task: n for n, task in enumerate(t for box in order for t in users[box])}

    def size(tasks: list[int]) -> float:
        return max(len(tasks) * unit, LOWEST_BOX)

    heights = [sum(size(tasks) + GAP for tasks in stack.values()) - GAP for stack in stacks]
    columns: list[dict[int, Box]] = []
    for column, (stack, height) in enumerate(zip(stacks, heights, strict=True)):
        x, y = left + column * COLUMN - BLOCK_WIDTH, TOP + (max(heights) - height) / 2
        columns.append({})
        for box, tasks in stack.items():
            columns[-1][box] = Box(x, y, size(tasks), tasks)
            y += size(tasks) + GAP
    return columns, max(heights)


def _bands(routes: list[tuple[int, ...]], columns: list[dict[int, Box]], unit: float) -> list[Band]:
    """One band for the tasks of a domain that go from one box to another."""
    bands = []
    for n in range(len(columns) - 1):
        here, there = columns[n], columns[n + 1]
        flows = Counter((route[0], route[n], route[n + 1]) for route in routes)
        leaving, arriving = (
            {key: box.y + (box.height - len(box.tasks) * unit) / 2 for key, box in boxes.items()}
            for boxes in (here, there)
        )
        ordered = sorted((d, here[a].y, there[b].y, a, b) for d, a, b in flows)
        for domain, _, _, start, end in ordered:
            count = flows[domain, start, end]
            x0, x1, height = here[start].x + BLOCK_WIDTH, there[end].x, count * unit
            bands.append(Band(x0, leaving[start], x1, arriving[end], height, domain, count))
            leaving[start] += height
            arriving[end] += height
    return bands
