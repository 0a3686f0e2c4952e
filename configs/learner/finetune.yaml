defaults: [_adapted, _self_]
_target_: metatrail.algorithms.episodic.finetune.Finetune
about: ordinary training on all training classes, then a new head
alpha: 0.003
beta: 0.003
test_steps: 5  # one step from a zero head would give the same labels for any alpha
space:
  alpha: {low: 2.0e-4, high: 5.0e-2}
head: zero
variants:
  head=random: {head: random}
