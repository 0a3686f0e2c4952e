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
with_backbone:  # one adapter on its features; the rates suit 512 of them
  data: {size: null}
  network: {depth: 1, width: 128}
  training: {steps: 800, validation_episodes: 100}
  learner:
    all: {alpha: 0.02, beta: 0.001, gamma: 0.002, sharpness: 0.025}
    finetune: {alpha: 0.003}
    proto_maml: {alpha: 0.003}
with_modern_recipe:  # mirroring is left to experiments whose classes are known to survive it
  network: {width: 64, depth: 4, unpooled: 1, jitter: 0.15, views: 3, optimiser: muon}
  learner:  # more features make distances longer
    all: {sharpness: 0.008}
    protonet: {beta: 0.005}
