# @package _global_
defaults: [mixed, _self_]
about: the domains of mixed in turn, with few images and no replay, where a block graph can pay
data: {in_turn: 5, tasks: 30, samples: 50}
training: {finetune_steps: 30}
learners: [osml, osml_fixed, osml_oracle]
learner:
  all: {buffer: 1, meta_steps: 10, meta_batch: 2}
