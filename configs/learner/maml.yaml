defaults: [_adapted, _self_]
_target_: metatrail.algorithms.episodic.maml.MAML
about: an initialisation that adapts in a few steps
alpha: 0.03
beta: 0.003
inner_steps: 1
second_order: true
paper: {alpha: 0.4, beta: 0.001}
initial_head: zero
head: zero
variants:
  head=random: {head: random}
  head=trained: {head: trained}
