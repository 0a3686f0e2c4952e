"""Successive halving whose decisions depend on scores alone, never on timing."""

import bisect
import math
from collections.abc import Callable, Iterator


class Halving:
    """At each rung, a trial goes on if it ranks in the top share of itself and the trials before.

    Judging against earlier trials only has two effects. The number of workers, interruptions and
    trials added later cannot change a decision; and the first trial, which has the defaults,
    always runs to the end, so a search cannot lose to its defaults on validation data.
    """

    def __init__(self, rungs: list[int], keep: float) -> None:
        """`rungs` are steps; the last is the end of a run."""
        self.rungs, self.keep = rungs, keep
        self.entrants: list[list[str]] = [[] for _ in rungs]
        self.scores: list[list[float]] = [[] for _ in rungs]  # of the entrants judged so far
        self._ranked: list[list[float]] = [[] for _ in rungs]

    def enter(self, trial: str) -> None:
        self.entrants[0].append(trial)

    def judge(
        self, score_at: Callable[[str, int], float | None]
    ) -> Iterator[tuple[str, int | None]]:
        """Each new decision: a trial and the step that it may run to, or None if it stops.

        `score_at` gives None for a score still to come, and minus infinity for one never to come.
        """
        for rung, step in enumerate(self.rungs):
            entrants, scores, ranked = self.entrants[rung], self.scores[rung], self._ranked[rung]
            while len(scores) < len(entrants):
                trial = entrants[len(scores)]
                if (score := score_at(trial, step)) is None:
                    break
                scores.append(score)
                ahead = len(ranked) - bisect.bisect_left(ranked, score)  # a tie goes to the earlier
                bisect.insort(ranked, score)
                if rung + 1 == len(self.rungs):
                    continue
                # Rounded down, the third trial would have to lead at its first, noisy score.
                places = max(1, int(len(ranked) * self.keep + 0.5))
                if score > -math.inf and ahead < places:
                    self.entrants[rung + 1].append(trial)
                    yield trial, self.rungs[rung + 1]
                else:
                    yield trial, None

    @property
    def settled(self) -> bool:
        return all(len(a) == len(b) for a, b in zip(self.entrants, self.scores, strict=True))

    @property
    def winner(self) -> str | None:
        best = max(self.scores[-1], default=-math.inf)
        return self.entrants[-1][self.scores[-1].index(best)] if best > -math.inf else None
