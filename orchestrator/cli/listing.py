"""`metatrail list`: the experiments, the learners and their searched rates."""

from rich.console import Console
from rich.table import Table

from metatrail.orchestrator.config import learners
from metatrail.orchestrator.config.layers import choices, packaged


def print_listing(console: Console) -> None:
    experiments = Table("experiment", "", box=None)
    for name in choices("experiment"):
        experiments.add_row(name, packaged(f"experiment/{name}")[-1].values["about"])
    console.print(experiments)
    for kind in ("online", "few_shot"):
        table = Table(f"{kind.replace('_', '-')} learner", "searched rates", "", box=None)
        for name in choices("learner"):
            if (content := learners.defaults(name))["kind"] in (kind, "any"):
                rates = [rate for rate, bounds in content["space"].items() if bounds]
                table.add_row(name, " ".join(rates), content["about"])
        console.print("", table)
    groups = ("recipe", "budget", "search")
    console.print("\n" + "; ".join(f"{group}: {', '.join(choices(group))}" for group in groups))
