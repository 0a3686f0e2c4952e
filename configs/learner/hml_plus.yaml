_target_: metatrail.algorithms.episodic.hml_plus.HMLPlus
about: ours; a meta-batch pooled into one wide task, and prototypes by angle
kind: few_shot
needs_classes: true
recipe: modern
beta: 0.005
contrast: 10.0
against: classes
annealed: [beta]
space:
  beta: {low: 1.0e-3, high: 2.0e-2}
  contrast: {low: 4.0, high: 25.0}
