"""An experiment in words: its answer, and what the names in its tables mean."""

import re

from metatrail.orchestrator.config.layers import choices
from metatrail.orchestrator.config.learners import defaults
from metatrail.orchestrator.report.analysis import Comparison, Lead, Outcome
from metatrail.orchestrator.report.estimates import Estimate
from metatrail.orchestrator.report.table_formats import shown
from metatrail.orchestrator.report.tables import decimals
from metatrail.orchestrator.storage.schema import Sweep

VARIANTS = {
    "head=random": "a test task's head starts at random",
    "head=trained": "a test task starts from the head of meta-training",
    "data=support": "only the support half of each task's images is learned from",
    "episodes=within_alphabet": "all classes of a test episode are of one alphabet",
    "steps=1": "one gradient step adapts to a test task",
    "steps=5": "five gradient steps adapt to a test task",
}


def verdict(comparison: Comparison) -> str:
    """Who leads, by how much, whether that is beyond noise, and at what cost."""
    if not (lead := comparison.lead()):
        return ""
    leader, name = lead.leader, lead.leader.learner
    score = _score(comparison, leader)
    if not lead.gaps:
        return (
            f"{name} has {score}, for {leader.gradients:,} gradient evaluations and "
            f"{leader.seconds:,.1f} seconds a run."
        )
    second, gap = next((x for x in lead.gaps if not x[1].excludes_zero), lead.gaps[0])
    margin = f"{_points(comparison, gap)} ahead of {second.learner}"
    beaten = [outcome.learner for outcome, each in lead.gaps if each.excludes_zero]
    if lead.is_clear:
        answer = f"{name} leads beyond noise, with {score}, {margin}."
    else:
        answer = f"No clear winner: {name} has {score}, {margin}, which is within noise."
        answer += f" Only its lead over {_listed(beaten)} is beyond noise." if beaten else ""
    one_seed = "With one seed, noise leaves out how seeds differ." * (comparison.seeds == 1)
    said = [answer, *_other_leads(comparison, lead), _cost(leader, second), one_seed]
    return " ".join(filter(None, said))


def model_to_use(sweep: Sweep, comparison: Comparison) -> str | None:
    """The leader's, unless its lead over frozen features is within noise."""
    if not (lead := comparison.lead()):
        return None
    close = [outcome.learner for outcome, gap in lead.gaps if not gap.excludes_zero]
    learner = "frozen" if "frozen" in close else lead.leader.learner
    return sweep.model_name(comparison.experiment, learner)


def _score(comparison: Comparison, outcome: Outcome) -> str:
    figure = shown(comparison.estimate(outcome.score), decimals(comparison.metric))
    what = f"an MSE of {figure}" if comparison.metric == "mse" else f"{figure}% accuracy"
    count, shapes = max(map(len, outcome.score.values())), comparison.settings
    if comparison.experiment.kind == "online":
        return f"{what} over {_counted(count, 'task')}"
    where = f"each of {len(shapes)} shapes" if shapes[1:] else shapes[0]
    return f"{what} over {_counted(count, 'episode')} of {where}"


def _points(comparison: Comparison, gap: Estimate) -> str:
    return shown(gap, decimals(comparison.metric)) + " points" * (comparison.metric != "mse")


def _other_leads(comparison: Comparison, overall: Lead) -> list[str]:
    """The domains or shapes in which another learner is clearly the best."""
    places: dict[str, list[str]] = {}
    for setting in comparison.settings:
        lead = comparison.lead(setting)
        if lead and lead.is_clear and lead.leader is not overall.leader:
            places.setdefault(lead.leader.learner, []).append(setting)
    return [f"On {_listed(where)}, {name} leads beyond noise." for name, where in places.items()]


def _cost(ours: Outcome, theirs: Outcome) -> str:
    def times(own: float, other: float) -> str:
        return f"{own / other:,.{2 if own < other else 1}f} times"

    if not (theirs.gradients and theirs.seconds):
        return (
            f"A run of {ours.learner} takes {ours.seconds:,.1f} seconds, and one of "
            f"{theirs.learner} {theirs.seconds:,.1f}."
        )
    return (
        f"{ours.learner} takes {times(ours.seconds, theirs.seconds)} the seconds of "
        f"{theirs.learner}, and {times(ours.gradients, theirs.gradients)} its gradient evaluations."
    )


def glossary(*comparisons: Comparison) -> dict[str, str]:
    """Of their learners, variants and first shape."""
    learners, variants, shapes = {}, {}, dict[str, str]()
    for outcome in (outcome for each in comparisons for outcome in each.finished):
        learner = outcome.finals[0].spec.learner
        if learner.is_users_own:
            learners[learner.name] = f"your own, from {learner.target.rpartition(':')[0]}"
        elif learner.name in choices("learner"):
            learners[learner.name] = defaults(learner.name)["about"]
        for variant, setting, _ in outcome.values:
            options = ", ".join(f"{k}={x}" for k, x in learner.variants.get(variant, {}).items())
            if variant:
                variants[variant] = (
                    f"a variant in which {VARIANTS.get(variant) or options or variant}"
                )
            if not shapes and (shape := re.fullmatch(r"(\d+)w(\d+)s", setting)):
                ways, shots = map(int, shape.groups())
                shapes[setting] = _shape(ways, shots, outcome.metric == "mse")
    return learners | variants | shapes


def _shape(ways: int, shots: int, regression: bool) -> str:
    if regression:
        return f"test tasks with {_counted(ways, 'output')} and {_counted(shots, 'example')}"
    return f"test tasks of {ways} classes (ways), with {_counted(shots, 'image')} of each (shots)"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
