"""The options that a search tries. Asking for more trials never changes the earlier ones."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from metatrail.orchestrator.config.learners import LearnerConfig
from metatrail.orchestrator.config.schema import MOST_TRIALS, Search
from metatrail.orchestrator.errors import Refusal
from metatrail.orchestrator.storage.schema import Options, Range, Value

OPTUNA_START, OPTUNA_BATCH = 8, 4  # quasi-random trials first; then so many at a time
STRIDES = (1 / 4, 1 / 8, 1 / 16)  # of a climb, as shares of a range

Tried = Sequence[tuple[Options, float]]
"""The trials so far, with their scores at the first rung."""


def up_front(learner: LearnerConfig, search: Search) -> list[Options]:
    """The trials that depend on no result: the defaults, the paper's values, then the rest."""
    defaults, space = learner.spec.options, learner.space
    known = [inside(defaults, defaults, space)]
    if search.method != "grid":
        known.append(inside(defaults | learner.paper, defaults, space))
    drawn: Iterable[Options]
    if search.method == "grid":
        drawn = grid(defaults, space, search)
    elif search.method == "climb":
        drawn = climbed(learner, [(defaults | known[0], 0.0)])
    else:
        drawn = sobol(defaults, space, search.trials or 1)
    count = min(search.trials or 1, OPTUNA_START) if search.method == "optuna" else search.trials
    points = (defaults | point for point in itertools.chain(known, drawn))
    return list(itertools.islice(untried(points, []), count))


def following(learner: LearnerConfig, search: Search, tried: Tried) -> list[Options]:
    """The next trials. They are a function of `tried`, so a resumed search repeats them."""
    left = (search.trials or 0) - len(tried)
    if left <= 0:
        return []
    if search.method == "climb":
        return climbed(learner, tried)[:left]
    return suggested(learner, tried, min(left, OPTUNA_BATCH))


def untried(points: Iterable[Options], tried: Tried) -> Iterator[Options]:
    seen = {frozenset(options.items()) for options, _ in tried}
    for point in points:
        if frozenset(point.items()) not in seen:
            seen.add(frozenset(point.items()))
            yield point


def climbed(learner: LearnerConfig, tried: Tried) -> list[Options]:
    """Compass search: the best trial with one option raised, and with it lowered.

    A few points spread over a whole space all lie far from its best, in one option or another.
    They are drawn only where there is no slope to climb.
    """
    defaults, space = learner.spec.options, learner.space
    best, score = max(tried, key=lambda trial: trial[1])
    least_varied = sorted(space, key=lambda name: len({options[name] for options, _ in tried}))
    count = max(2, len(tried) // 4)  # a long search keeps more workers busy
    found: list[Options] = []
    for stride, name in itertools.product(STRIDES if score > -math.inf else (), least_varied):
        seen = [options[name] for options, _ in tried if options | {name: best[name]} == best]
        seen += [options[name] for options in found if options | {name: best[name]} == best]
        values = neighbours(best[name], stride, space[name], defaults[name])
        found += [best | {name: x} for x in values if not any(same(x, each) for each in seen)]
        if len(found) >= count:
            return found
    anywhere = (defaults | point for point in sobol(defaults, space, len(tried) + count))
    return found or list(itertools.islice(untried(anywhere, tried), count))


def neighbours(value: Value, stride: float, bounds: Range, default: Value) -> list[Value]:
    if bounds.values:
        place = bounds.values.index(value)
        return [bounds.values[n] for n in (place + 1, place - 1) if 0 <= n < len(bounds.values)]
    assert bounds.low is not None and bounds.high is not None
    low, high, number = bounds.low, bounds.high, float(value)
    if bounds.log:
        moved = [number * (high / low) ** share for share in (stride, -stride)]
    else:
        moved = [number + (high - low) * share for share in (stride, -stride)]
    return [like(default, min(max(float(f"{x:.3g}"), low), high)) for x in moved]


def same(first: Value, second: Value) -> bool:
    """But for rounding, as after a step up and a step down."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=0.02)
    return first == second


def inside(options: Options, defaults: Options, space: dict[str, Range]) -> Options:
    """The nearest point of the space, so that narrowed bounds hold for every trial."""
    point: Options = {}
    for name, bounds in space.items():
        value = options[name]
        if bounds.values:
            point[name] = value if value in bounds.values else bounds.values[0]
        else:
            assert bounds.low is not None and bounds.high is not None
            point[name] = like(defaults[name], min(max(float(value), bounds.low), bounds.high))
    return point


def like(default: Value, number: float) -> Value:
    return round(number) if isinstance(default, int) else number


def at(share: float, bounds: Range, default: Value) -> Value:
    """The value `share` of the way through a range, to three digits so that it can be typed."""
    if bounds.values:
        return bounds.values[int(share * len(bounds.values))]
    assert bounds.low is not None and bounds.high is not None
    low, high = bounds.low, bounds.high
    exact = low * (high / low) ** share if bounds.log else low + (high - low) * share
    return like(default, min(max(float(f"{exact:.3g}"), low), high))


def sobol(defaults: Options, space: dict[str, Range], count: int) -> Iterator[Options]:
    if not space:
        return
    from scipy.stats import qmc

    # A fixed shift randomises the sequence; SciPy's scrambling may change between its versions.
    shifts = [int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) / 2**32 for name in space]
    spare = 3  # doublings, for points that coincide in a small discrete space
    for row in qmc.Sobol(len(space), scramble=False).random_base2(count.bit_length() + spare):
        yield {
            name: at((float(share) + shift) % 1, bounds, defaults[name])
            for (name, bounds), share, shift in zip(space.items(), row, shifts, strict=True)
        }


def grid(defaults: Options, space: dict[str, Range], search: Search) -> Iterator[Options]:
    shares = [n / (search.points - 1) for n in range(search.points)]
    axes = [
        bounds.values or [at(share, bounds, defaults[name]) for share in shares]
        for name, bounds in space.items()
    ]
    if search.trials is None and (size := math.prod(map(len, axes))) > MOST_TRIALS:
        raise Refusal(f"The grid has {size:,} points, and the limit is {MOST_TRIALS:,}.")
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))


def suggested(learner: LearnerConfig, tried: Tried, count: int) -> list[Options]:
    import optuna
    from optuna import distributions

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    defaults = learner.spec.options
    axes: dict[str, distributions.BaseDistribution] = {}
    for name, bounds in learner.space.items():
        if bounds.values:
            axes[name] = distributions.CategoricalDistribution(bounds.values)
        else:
            assert bounds.low is not None and bounds.high is not None
            whole = isinstance(defaults[name], int)  # rounding may have stepped outside the bounds
            low, high = (
                (round(bounds.low), round(bounds.high)) if whole else (bounds.low, bounds.high)
            )
            axes[name] = distributions.FloatDistribution(low, high, log=bounds.log and low > 0)
    sampler = optuna.samplers.TPESampler(seed=len(tried), n_startup_trials=0, constant_liar=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for options, score in tried:
        params = {name: options[name] for name in axes}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=axes, value=score))
    points = (study.ask(axes).params for _ in range(count))
    return [defaults | inside(point, defaults, learner.space) for point in points]
