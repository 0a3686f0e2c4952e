# @package _global_
defaults: [_online, _self_]
about: 56 ten-way tasks of coloured, scaled and rotated MNIST digits
data: {source: rainbow_mnist}
learner:
  osml_plus:  # turned digits conflict, so replay keeps to the tasks most like the new one
    meta_steps: 150
    meta_batch: 1
    task_images: 64
    focus: 5.0
    sharing: 0.3
    most_blocks: 3
    finetune: false
    space: {beta5: null}
when:
  samples<=120:  # tuned at samples=60, where longer replay learns the buffer by heart
    training: {finetune_steps: 100}
    learner:
      all: {beta3: 0.015, beta5: 0.008, meta_steps: 8, meta_batch: 2}
      osml: {beta3: 0.006, beta4: 0.001, beta5: 0.006, meta_steps: 4}
      osml_plus: {beta3: 0.003, meta_steps: 150, meta_batch: 4, task_images: 16}
