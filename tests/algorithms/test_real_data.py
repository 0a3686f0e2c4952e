"""Rounding differs between the engine and plain PyTorch; what they learn must not."""

import torch
from configured import configured
from reference import plain_meta_gradient

from metatrail.algorithms.core import Key
from metatrail.algorithms.episodic.maml import MAML
from metatrail.algorithms.networks import Network
from metatrail.datasets import catalog
from metatrail.datasets.sampling.episodes import sampler
from metatrail.datasets.specs import DataSpec, Shape
from metatrail.orchestrator.trial.scoring import score_episodes, score_of

KEY, WAYS = Key(("test",)), 5


def test_fast_and_plain_maml_reach_the_same_accuracy_on_omniglot(real_data, embedded_ray, tmp_path):
    spec = DataSpec(source="omniglot", ways=WAYS, shots=1)
    survey = catalog.survey(spec, "few_shot", real_data, None, tmp_path)
    episodes = sampler(catalog.load(survey, tmp_path), survey.spec, "cpu")
    maml = configured(
        MAML, Network((28, 28, 1), depth=3), WAYS, 0.03, 0.003, 1, initial_head="zero"
    )
    fast = start = maml.init(KEY)
    plain = {name: value.clone() for name, value in start["weights"].items()}
    adam = torch.optim.Adam(plain.values(), maml.beta)
    for step in range(200):
        drawn = episodes.training(KEY / step, 4)
        fast, _ = maml.learn(fast, drawn, KEY)
        _, slopes = plain_meta_gradient(maml.network, plain, drawn, maml.alpha * WAYS, 1, True)
        for name, value in plain.items():
            value.grad = slopes[name]
        adam.step()

    before, ours, theirs = (
        score_of(
            score_episodes(maml, state, episodes, "validation", Shape(WAYS, 1), 600, KEY, False)
        )
        for state in (start, fast, {"weights": plain})
    )
    print(f"untrained {before:.1f}, fast {ours:.1f}, plain {theirs:.1f}")
    assert theirs > before + 15
    assert abs(ours - theirs) < 2
