# @package _global_
# Full length, for a GPU. The papers give no lengths; these follow FTML's and MAML's code.
budget:
  note: ""
  online:
    data: {size: null}
    training: {batch_size: 25, finetune_steps: 300, finetune_batch_size: 50}
    learner:
      all: {meta_steps: 100, search_steps: 50, margin: 0.5, inner_steps: 5, second_order: true}
      osml_plus: {meta_steps: 1000}
  few_shot:
    data: {size: null}
    training:
      steps: 60000
      validation_episodes: 200
      test_episodes: 2000
      variant_episodes: 600
