# Later entries win. docs/configuration.md explains every key.
defaults:
  - _self_
  - search: sobol
  - experiment: ???
  - budget: quick

seeds: 3
network:
  width: 32
  depth: 4
  smoothing: 0.0
  transductive: false
learner: {}
at_budget: {}
pretraining: null
