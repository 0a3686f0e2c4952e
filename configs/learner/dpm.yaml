_target_: metatrail.algorithms.online.dpm.DPM
about: a growing mixture of MAML initialisations
kind: online
replays: true
beta3: 0.002
beta4: 0.1
beta5: 0.004
meta_steps: 20
meta_batch: 4
inner_steps: 1
second_order: true
prior_weight: 1.0
temperature: 1.0
warm_up: 3
cool_down: 2
paper: {beta3: 0.001, beta4: 0.01, beta5: 0.001}
space:
  beta3: {low: 3.0e-4, high: 3.0e-2}
  beta4: {low: 1.0e-3, high: 0.3}
  beta5: {low: 5.0e-4, high: 3.0e-2}
