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
with_modern_recipe:  # mirroring is left to experiments whose classes are known to survive it
  network: {unpooled: 1, jitter: 0.12, views: 4, optimiser: muon}
  learner:  # more features need a shorter inner step; more replay makes the times about equal
    all: {beta3: 0.005, beta4: 0.005, beta5: 0.003}
    ftml: {meta_steps: 30}
    dpm: {meta_steps: 30}
    osml_plus: {beta3: 0.004, beta5: 0.0025}
