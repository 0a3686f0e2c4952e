# @package _global_
defaults: [_online, _self_]
about: a short Rainbow stream of scikit-learn's handwritten digits; needs no download
data: {source: rainbow_digits}
search: {trials: 4}
network: {width: 16, depth: 3}
training: {finetune_steps: 50, finetune_batch_size: 20}
learner:
  all: {meta_steps: 8, search_steps: 4, beta3: 0.005, beta5: 0.01}
  osml: {meta_batch: 1}  # for a demo of a minute
