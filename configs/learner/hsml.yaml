_target_: metatrail.algorithms.online.hsml.HSML
about: one initialisation, gated by a soft clustering of tasks
kind: online
replays: true
beta3: 0.002
beta4: 0.1
beta5: 0.004
meta_steps: 20
meta_batch: 4
inner_steps: 1
second_order: true
gate_rate: 0.0003
hidden: 128
paper: {beta3: 0.001, beta4: 0.01, beta5: 0.001, gate_rate: 0.001}
space:
  beta3: {low: 3.0e-4, high: 3.0e-2}
  beta4: {low: 1.0e-3, high: 0.3}
  beta5: {low: 5.0e-4, high: 3.0e-2}
  gate_rate: {low: 3.0e-5, high: 3.0e-3}
