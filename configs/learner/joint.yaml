_target_: metatrail.algorithms.online.joint.Joint
about: plain training on the buffer, then a fine-tune
kind: online
replays: true
beta3: 0.002
beta4: 0.03
beta5: 0.004
meta_steps: 20
meta_batch: 4
space:
  beta3: {low: 3.0e-4, high: 3.0e-2}
  beta4: {low: 1.0e-3, high: 0.3}
  beta5: {low: 5.0e-4, high: 3.0e-2}
