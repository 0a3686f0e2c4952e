defaults: [_adapted, _self_]
_target_: metatrail.algorithms.episodic.meta_sgd.MetaSGD
about: maml with a learned step size for every weight
alpha: 0.03
beta: 0.003
gamma: 0.001
annealed: [beta, gamma]
space:
  gamma: {low: 1.0e-4, high: 1.0e-2}
initial_head: zero
head: zero
variants:
  head=random: {head: random}
  head=trained: {head: trained}
