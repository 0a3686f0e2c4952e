# @package _global_
defaults: [_few_shot, _self_]
about: photographs, trained 5-way and tested up to 10-way
data: {source: mini_imagenet, size: 32, ways: 5, queries: 5, test_ways: [5, 10]}
learner:
  all: {alpha: 0.005, sharpness: 0.02}
  maml: {paper: {alpha: 0.01}}
  hml: {paper: {alpha: 0.01}}
at_budget:
  paper: {data: {queries: 15}, learner: {all: {inner_steps: 5, test_steps: 5}}}
with_modern_recipe:
  data: {size: 48}
  network: {jitter: 0.2, mirror: true, views: 4, running_statistics: true}
  training: {steps: 4000, validation_episodes: 10}
  learner:
    hml_plus: {beta: 0.007, contrast: 7.0}
    all: {sharpness: 0.002}
