defaults: [_adapted, _self_]
_target_: metatrail.algorithms.episodic.hml.HML
about: maml across nested task sizes, for tasks wider than those it trained on
alpha: 0.03
beta: 0.003
gamma: 0.01
inner_steps: 1
omega: new_head
annealed: [beta, gamma]
paper: {alpha: 0.4, beta: 0.001, gamma: 0.001}  # MAML's, since the paper gives none
space:
  gamma: {low: 5.0e-4, high: 5.0e-2}
initial_head: zero
head: zero
variants:
  head=random: {head: random}
  head=trained: {head: trained}
