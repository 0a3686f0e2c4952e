"""`metatrail list`: the experiments, the learners and their searched rates."""

from rich.console import Console
from rich.table import Table

from metatrail.orchestrator import roster
from metatrail.orchestrator.config import choices, experiment_file


def print_listing(console: Console) -> None:
    experiments = Table("experiment", "", box=None)
    for name in choices("experiment"):
        experiments.add_row(name, experiment_file(name)["about"])
    console.print(experiments)
    for kind in ("online", "few_shot"):
        learners = Table(f"{kind.replace('_', '-')} learner", "searched rates", "", box=None)
        for name in roster.names():
            if (content := roster.defaults(name))["kind"] == kind:
                rates = [rate for rate, bounds in content["space"].items() if bounds]
                learners.add_row(name, " ".join(rates), content["about"])
        console.print("", learners)
    console.print(
        f"\nbudget: {', '.join(choices('budget'))}; search: {', '.join(choices('search'))}"
    )
