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
with_backbone:  # one adapter on its features, which are many and already good
  data: {size: null}
  network: {depth: 1}
  training: {steps: 400}
  learner:
    all: {alpha: 0.005, beta: 0.002, gamma: 0.002, sharpness: 0.005}
    finetune: {alpha: 0.001}
    proto_maml: {alpha: 0.001}
