_target_: metatrail.algorithms.episodic.protonet.ProtoNet
about: the nearest class mean in a learned feature space
kind: few_shot
needs_classes: true
beta: 0.003
sharpness: 0.1
annealed: [beta]
paper: {beta: 0.001, sharpness: 1.0}
space:
  beta: {low: 3.0e-4, high: 2.0e-2}
  sharpness: {low: 3.0e-3, high: 1.0}
