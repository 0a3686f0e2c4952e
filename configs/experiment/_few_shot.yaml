# @package _global_
kind: few_shot
learners: [hml, maml, finetune]
network: {depth: 3}  # as in HML's paper
data: {shots: 1}
training:
  steps: 1500
  meta_batch: 4
  schedule: cosine
  validation_episodes: 20
  test_episodes: 600
  variant_episodes: 100
