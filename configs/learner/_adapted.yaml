# What the few-shot learners that adapt by gradient steps have in common.
kind: few_shot
test_steps: 1
test_scale: 1.0
annealed: [beta]
test_grid:  # each test shape takes the entry that does best on validation classes
  - {test_steps: 1, test_scale: 1.0}
  - {test_steps: 5, test_scale: 0.1}
  - {test_steps: 5, test_scale: 0.3}
  - {test_steps: 5, test_scale: 1.0}
space:
  alpha: {low: 2.0e-3, high: 0.4}
  beta: {low: 3.0e-4, high: 2.0e-2}
