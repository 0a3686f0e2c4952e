# @package _global_
defaults: [_few_shot, _self_]
about: linear maps from 5 points, trained with 5 outputs and tested with up to 20
data: {source: regression, ways: 5, shots: 5, test_ways: [5, 10, 20]}
network: {width: 40, depth: 2}
training: {steps: 2000, meta_batch: 32, validation_episodes: 100, variant_episodes: 600}
learner:
  maml: {paper: {alpha: 0.01}}
  hml: {paper: {alpha: 0.01}}
  meta_sgd: {test_scale: 0.25}  # its learned steps are too long to repeat at half size
  finetune:  # one head for all tasks learns to predict zero, so little pre-training does best
    {alpha: 0.03, beta: 0.0001, space: {alpha: {high: 0.1}, beta: {low: 1.0e-5}}}
  all:
    alpha: 0.01
    beta: 0.005
    gamma: 0.001
    space: {alpha: {low: 0.001, high: 0.05}}
    test_steps: 5
    test_scale: 0.5
    test_grid:  # five full steps overflow now and then at 20 outputs
      - {test_steps: 1, test_scale: 1.0}
      - {test_steps: 5, test_scale: 0.25}
      - {test_steps: 5, test_scale: 0.5}
    variants: {steps=1: {test_steps: 1}, steps=5: {test_steps: 5}}
