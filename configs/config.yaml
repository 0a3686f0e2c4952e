# Later entries win, and the user's settings come last. docs/configuration.md explains every key.
defaults:
  - _self_
  - search: climb
  - experiment: demo
  - recipe: null  # modern if a learner asks for it, and else plain
  - budget: quick

seeds: 3
network: {width: 32, depth: 4, smoothing: 0.0, transductive: false}
pretraining: null
