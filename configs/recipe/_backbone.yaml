# @package _global_
# One adapter on a backbone's features. It takes the place of any other recipe.
data: {size: null}
network: {depth: 1}
when:
  kind=online:
    learner: {all: {beta3: 0.0005, beta4: 0.002, beta5: 0.0005}}
  kind=few_shot:  # the rates suit 512 features
    network: {width: 128}
    training: {steps: 800, validation_episodes: 100}
    learner:
      all: {alpha: 0.02, beta: 0.001, gamma: 0.002, sharpness: 0.025}
      finetune: {alpha: 0.003}
      proto_maml: {alpha: 0.003}
