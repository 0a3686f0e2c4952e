# @package _global_
kind: online
learners: [osml, ftml, nt, ft]
network: {smoothing: 0.1}
training:
  batch_size: 20
  finetune_steps: 150
  finetune_batch_size: 32
  sample_ladder: []
with_backbone:  # one adapter on its features
  data: {size: null}
  network: {depth: 1}
  learner:
    all: {beta3: 0.0005, beta4: 0.002, beta5: 0.0005}
