defaults: [_adapted, _self_]
_target_: metatrail.algorithms.episodic.maml_omega.MAMLOmega
about: maml with hml's transformation omega, a control for its hierarchy
alpha: 0.03
beta: 0.003
gamma: 0.01
inner_steps: 1
second_order: true
annealed: [beta, gamma]
paper: {alpha: 0.4, beta: 0.001, gamma: 0.001}
space:
  gamma: {low: 5.0e-4, high: 5.0e-2}
initial_head: zero
head: zero
variants:
  head=random: {head: random}
  head=trained: {head: trained}
