# @package _global_
defaults: [_few_shot, _self_]
about: photographs, trained 5-way and tested up to 10-way
data: {source: mini_imagenet, size: 32, ways: 5, queries: 5, test_ways: [5, 10]}
learner:
  all: {alpha: 0.005, sharpness: 0.02}
  maml: {paper: {alpha: 0.01}}
  hml: {paper: {alpha: 0.01}}
