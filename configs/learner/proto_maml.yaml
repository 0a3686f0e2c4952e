defaults: [_adapted, _self_]
_target_: metatrail.algorithms.episodic.proto_maml.ProtoMAML
about: maml with a head that starts from prototypes
needs_classes: true
alpha: 0.003
beta: 0.003
sharpness: 0.1
inner_steps: 1
second_order: true
space:
  alpha: {low: 2.0e-4, high: 5.0e-2}
  sharpness: {low: 3.0e-3, high: 1.0}
