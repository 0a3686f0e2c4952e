# @package _global_
defaults: [_few_shot, _self_]
about: handwritten characters, trained 5-way and tested up to 50-way
data: {source: omniglot, ways: 5, test_ways: [5, 10, 20, 50]}
training: {steps: 3000, meta_batch: 8}
learner:
  all: {sharpness: 0.02}
  meta_sgd: {gamma: 0.003}
  finetune: {alpha: 0.01}
  hml_plus: {against: images}
