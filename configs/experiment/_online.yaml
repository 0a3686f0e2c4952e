# @package _global_
kind: online
learners: [osml, ftml, nt, ft]
network: {smoothing: 0.1}
training:
  batch_size: 20
  finetune_steps: 150
  finetune_batch_size: 32
  sample_ladder: []
