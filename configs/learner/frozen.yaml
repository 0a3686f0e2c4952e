_target_: metatrail.algorithms.episodic.frozen.Frozen
about: a backbone's features and a closed-form head, with no gradient step
kind: any
needs_classes: true
transfer: 1.0
space:
  transfer: {low: 0.03, high: 10.0}
