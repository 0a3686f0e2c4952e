# @package _global_
note: "Budget smoke: a check that things run. These numbers are not comparable with any others."
search: {trials: 2}
seeds: 1
network: {width: 8}
learner: {all: {meta_steps: 2, search_steps: 2, inner_steps: 1, hidden: 8}}
when:
  kind=online:
    most_tasks: 4
    training: {finetune_steps: 5, batch_size: 10, finetune_batch_size: 10}
  kind=few_shot:
    training: {steps: 4, meta_batch: 2, validation_episodes: 1, test_episodes: 4, variant_episodes: 2}
