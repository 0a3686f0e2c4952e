_target_: metatrail.algorithms.online.nt.NT
about: a new network for every task
kind: online
beta5: 0.005
support_only: false
paper: {beta5: 0.001}
space:
  beta5: {low: 5.0e-4, high: 3.0e-2}
variants:
  data=support: {support_only: true}
