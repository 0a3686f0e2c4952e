_target_: metatrail.algorithms.online.osml_plus.OSMLPlus
about: ours; a pathway for each group of like tasks, trained on all their classes at once
kind: online
replays: true
recipe: modern
beta3: 0.004
beta5: 0.0025
contrast: 10.0
meta_steps: 125
meta_batch: 8
task_images: 8
focus: 1.0
sharing: 0.6
most_blocks: 6
separation: 0.5
buffer: 100
finetune: true
space:
  beta3: {low: 3.0e-4, high: 2.0e-2}
  beta5: {low: 3.0e-4, high: 1.0e-2}
  contrast: {low: 4.0, high: 25.0}
