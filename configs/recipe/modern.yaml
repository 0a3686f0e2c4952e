# @package _global_
# Only experiments whose classes are known to survive it are mirrored.
defaults: [_resnet12, _self_]
network: {unpooled: 1, optimiser: muon}
when:
  kind=online:
    network: {jitter: 0.12, views: 4}
    learner:  # more features need a shorter inner step; more replay makes the times about equal
      all: {beta3: 0.005, beta4: 0.005, beta5: 0.003}
      ftml: {meta_steps: 30}
      dpm: {meta_steps: 30}
      osml_plus: {beta3: 0.004, beta5: 0.0025}
  experiment=rainbow_digits:
    learner: {osml_plus: {meta_steps: 100, focus: 5.0}}
  experiment=rainbow_mnist:  # its long replay is better with few samples too, thanks to jitter
    network: {unpooled: 2, views: 5}
    learner: {osml_plus: {beta3: 0.003}}
  experiment=filtered_mini_imagenet: {network: {mirror: true}}
  experiment=meta_dataset: {network: {mirror: true}}
  experiment=mixed:
    network: {mirror: true}
    training: {finetune_steps: 40}
    learner: {osml_plus: {meta_steps: 100}}
  kind=few_shot:  # more features make distances longer, so these replace the plain sharpness
    network: {width: 64, depth: 4, jitter: 0.15, views: 3}
    learner: {all: {sharpness: 0.008}, protonet: {beta: 0.005}}
  experiment=omniglot:
    network: {jitter: 0.25}
    training: {steps: 6000, meta_batch: 12}
  experiment=mini_imagenet:
    data: {size: 48}
    network: {jitter: 0.2, mirror: true, views: 4, running_statistics: true}
    training: {steps: 4000, validation_episodes: 10}
    learner: {all: {sharpness: 0.002}, hml_plus: {beta: 0.007, contrast: 7.0}}
  experiment=within_alphabet:
    network: {body: resnet12, width: 16, views: 5, running_statistics: true}
    training: {steps: 5500, meta_batch: 3}
  experiment=cifar_fs:  # few queries, so that a step's 100 images are of many classes
    data: {queries: 3}
    network:
      {body: resnet12, width: 24, unpooled: 0, mirror: true, colour: 0.4, views: 2, running_statistics: true}
    training: {steps: 4000, meta_batch: 5, test_episodes: 1000}
    learner: {hml_plus: {beta: 0.002, contrast: 7.0}}
