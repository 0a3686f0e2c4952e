_target_: metatrail.algorithms.online.ft.FT
about: one network, trained on each task in turn
kind: online
beta5: 0.005
paper: {beta5: 0.001}
space:
  beta5: {low: 5.0e-4, high: 3.0e-2}
