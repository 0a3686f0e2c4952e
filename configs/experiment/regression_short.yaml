# @package _global_
defaults: [regression, _self_]
about: the regression at a length that suits the demo
search: {trials: 4}
training: {steps: 400, validation_episodes: 50, test_episodes: 100, variant_episodes: 100}
learner:
  all: {beta: 0.01}
  finetune: {beta: 0.0001}
