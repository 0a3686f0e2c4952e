# @package _global_
defaults: [_few_shot, _self_]
about: CIFAR-100's photographs, 5-way with 1 and 5 shots
data: {source: cifar_fs, size: 32, ways: 5, queries: 15, test_ways: [5], test_shots: [1, 5]}
learner:
  all: {alpha: 0.005, sharpness: 0.02}
